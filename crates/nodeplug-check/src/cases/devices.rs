//! The cases for the calls that the kubelet uses to allocate devices to a container.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use nodeplug_util::text::with_causes;
use nodeplug_wire::client::{self, Client};
use nodeplug_wire::proto::device::{ContainerAllocateResponse, DevicePluginOptions};

use crate::kubelet::Plugin;
use crate::observation::{CaseDefinition, Observation};

const NO_DEVICE_MESSAGE: &str = "the plugin has no healthy device to request";
/// The maximum number of devices to offer in `GetPreferredAllocation`. The number is small because
/// a plugin may evaluate every subset of the devices.
const MAX_OFFERED_DEVICES: usize = 8;

async fn connect_and_get_options(
    plugin: &Plugin,
    timeout: Duration,
) -> Result<(Client, DevicePluginOptions), client::Error> {
    let client = plugin.connect(timeout).await?;
    let options = client.get_device_plugin_options().await?;
    Ok((client, options))
}

fn to_failure(error: client::Error) -> Observation {
    Observation::fail(with_causes(&error))
}

pub(super) const PREFERENCE: CaseDefinition = CaseDefinition {
    name: "preference",
    why: "An error from GetPreferredAllocation fails the pod, and the kubelet ignores a response \
          that does not match its request.",
};

/// Runs the case. Returns `None` if the plugin does not offer `GetPreferredAllocation`.
pub(super) async fn check_preference(plugin: &Plugin, timeout: Duration) -> Option<Observation> {
    let (client, options) = match connect_and_get_options(plugin, timeout).await {
        Ok(connected) => connected,
        Err(error) => return Some(to_failure(error)),
    };
    if !options.get_preferred_allocation_available {
        return None;
    }

    let available: Vec<_> = plugin
        .healthy_device_ids()
        .take(MAX_OFFERED_DEVICES)
        .collect();
    // Pass the last offered device as the one that the response must include, to catch a plugin
    // that returns the first devices and ignores the rest of the request.
    let Some(required) = available.last() else {
        return Some(Observation::skip(NO_DEVICE_MESSAGE));
    };
    let count = available.len().min(2);
    let response =
        client.get_preferred_allocation(available.clone(), vec![required.clone()], count);
    Some(match response.await {
        Ok(chosen) => evaluate_preference(&chosen, &available, required, count),
        Err(error) => to_failure(error),
    })
}

fn evaluate_preference(
    chosen: &[String],
    available: &[String],
    required: &String,
    count: usize,
) -> Observation {
    let distinct = BTreeSet::from_iter(chosen).len();
    if chosen.is_empty() {
        Observation::pass("leaves the choice to the kubelet")
    } else if let Some(id) = chosen.iter().find(|id| !available.contains(id)) {
        Observation::warn(format!("the plugin prefers {id:?}, which was not offered"))
    } else if !chosen.contains(required) {
        Observation::warn(format!(
            "the plugin omits {required:?}, which the request required"
        ))
    } else if distinct != count {
        Observation::warn(format!(
            "the plugin prefers {distinct} devices, but {count} were requested"
        ))
    } else {
        Observation::pass(format!("chooses {count} of {}", available.len()))
    }
}

pub(super) const ALLOCATE: CaseDefinition = CaseDefinition {
    name: "allocate",
    why: "The container is created from the Allocate response, and an error fails the pod \
          permanently.",
};

pub(super) async fn check_allocate(plugin: &Plugin, timeout: Duration) -> Observation {
    let Some(id) = plugin.healthy_device_ids().next() else {
        return Observation::skip(NO_DEVICE_MESSAGE);
    };
    let calls = async {
        let (client, options) = connect_and_get_options(plugin, timeout).await?;
        let response = client.allocate(vec![id.clone()]).await?;
        if options.pre_start_required {
            client.pre_start_container(vec![id.clone()]).await?;
        }
        Ok(response)
    };
    match calls.await {
        Ok(response) => evaluate_allocation(&response),
        Err(error) => to_failure(error),
    }
}

fn evaluate_allocation(response: &ContainerAllocateResponse) -> Observation {
    if let Err(reason) = check_usable(response) {
        return Observation::fail(reason);
    }
    // If a mount's host path is missing, some runtimes create an empty directory and others fail,
    // so this is only a warning.
    if let Some(mount) = response
        .mounts
        .iter()
        .find(|mount| is_missing(&mount.host_path))
    {
        let path = &mount.host_path;
        return Observation::warn(format!(
            "the response mounts {path:?}, which does not exist on this host"
        ));
    }

    let counts = [
        ("device files", response.devices.len()),
        ("mounts", response.mounts.len()),
        ("variables", response.envs.len()),
        ("annotations", response.annotations.len()),
        ("CDI devices", response.cdi_devices.len()),
    ];
    let contents = counts.iter().filter(|(_, count)| *count > 0);
    let contents: Vec<_> = contents
        .map(|(what, count)| format!("{what}: {count}"))
        .collect();
    if contents.is_empty() {
        return Observation::pass(
            "returns an empty allocation, so the kubelet only counts the devices",
        );
    }
    Observation::pass(contents.join(", "))
}

/// Returns an error if a container runtime could not start a container from this response.
fn check_usable(response: &ContainerAllocateResponse) -> Result<(), String> {
    for device in &response.devices {
        let (host_path, permissions) = (&device.host_path, &device.permissions);
        check_absolute("a device's host path", host_path)?;
        check_absolute("a device's container path", &device.container_path)?;
        if is_missing(host_path) {
            return Err(format!(
                "the response has the device {host_path:?}, which does not exist on this host"
            ));
        }
        if permissions.is_empty() || !permissions.chars().all(|letter| "rwm".contains(letter)) {
            return Err(format!(
                "a device's permissions are {permissions:?}; use one or more of r, w and m"
            ));
        }
    }
    for mount in &response.mounts {
        check_absolute("a mount's host path", &mount.host_path)?;
        check_absolute("a mount's container path", &mount.container_path)?;
    }
    for device in &response.cdi_devices {
        let kind = device.name.split_once('=').map(|(kind, _)| kind);
        if !kind.is_some_and(|kind| kind.contains('/')) {
            return Err(format!(
                "the CDI device {:?} is not named VENDOR/CLASS=NAME",
                device.name
            ));
        }
    }
    if response.envs.contains_key("") {
        return Err("the response sets an environment variable with an empty name".into());
    }
    Ok(())
}

fn check_absolute(what: &str, path: &str) -> Result<(), String> {
    if path.starts_with('/') {
        return Ok(());
    }
    Err(format!("{what} is {path:?}, which is not absolute"))
}

/// Returns true only if the path is known not to exist. A path that we lack permission to `stat`
/// may still exist.
fn is_missing(path: &str) -> bool {
    matches!(Path::new(path).try_exists(), Ok(false))
}

#[cfg(test)]
mod tests {
    use nodeplug_wire::proto::device::{CdiDevice, DeviceSpec, Mount};

    use super::*;
    use crate::report::Verdict;

    #[test]
    fn a_preference_that_does_not_match_the_request_warns() {
        let ids = |letters: &str| Vec::from_iter(letters.chars().map(String::from));
        let verdict =
            |chosen| evaluate_preference(&ids(chosen), &ids("abc"), &"c".into(), 2).verdict;

        assert_eq!(["", "ac"].map(verdict), [Verdict::Pass; 2]);
        assert_eq!(["xc", "ab", "cc", "abc"].map(verdict), [Verdict::Warn; 4]);
    }

    #[test]
    fn an_allocation_must_be_usable_by_a_container_runtime() {
        let verdict = |edit: fn(&mut ContainerAllocateResponse)| {
            let mut response = ContainerAllocateResponse {
                devices: vec![DeviceSpec {
                    container_path: "/dev/a".into(),
                    host_path: "/dev/null".into(),
                    permissions: "rw".into(),
                }],
                mounts: vec![Mount {
                    container_path: "/a".into(),
                    host_path: "/".into(),
                    read_only: true,
                }],
                cdi_devices: vec![CdiDevice {
                    name: "example.com/a=0".into(),
                }],
                ..Default::default()
            };
            edit(&mut response);
            evaluate_allocation(&response).verdict
        };

        assert_eq!(verdict(|_| {}), Verdict::Pass);
        assert_eq!(
            verdict(|response| response.mounts[0].host_path = "/no/such".into()),
            Verdict::Warn
        );
        let failures: [fn(&mut ContainerAllocateResponse); 5] = [
            |response| response.devices[0].host_path = "/no/such".into(),
            |response| response.devices[0].container_path.clear(),
            |response| response.devices[0].permissions = "rwx".into(),
            |response| response.mounts[0].container_path = "a".into(),
            |response| response.cdi_devices[0].name = "a=0".into(),
        ];
        assert_eq!(failures.map(verdict), [Verdict::Fail; 5]);
    }
}
