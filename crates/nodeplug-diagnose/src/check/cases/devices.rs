//! The cases about the calls with which the kubelet gives a container its devices.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use nodeplug_wire::client::{self, Client};
use nodeplug_wire::proto::device::{ContainerAllocateResponse, DevicePluginOptions};
use nodeplug_wire::text::with_causes;

use crate::check::kubelet::Plugin;
use crate::check::observation::{Definition, Observation};

const NO_DEVICE: &str = "it has no healthy device to ask for";
/// A plugin may weigh every subset of what it is offered.
const MAX_OFFERED: usize = 8;

async fn connect(
    plugin: &Plugin,
    timeout: Duration,
) -> Result<(Client, DevicePluginOptions), client::Error> {
    let client = plugin.connect(timeout).await?;
    let options = client.get_device_plugin_options().await?;
    Ok((client, options))
}

fn failed(error: client::Error) -> Observation {
    Observation::fail(with_causes(&error))
}

pub(super) const PREFERENCE: Definition = Definition {
    name: "preference",
    why: "An error of GetPreferredAllocation fails the pod, and the kubelet ignores an answer that \
          it cannot use.",
};

/// `None` for a plugin that does not offer the call.
pub(super) async fn preference(plugin: &Plugin, timeout: Duration) -> Option<Observation> {
    let (client, options) = match connect(plugin, timeout).await {
        Ok(connected) => connected,
        Err(error) => return Some(failed(error)),
    };
    if !options.get_preferred_allocation_available {
        return None;
    }

    let available: Vec<_> = plugin.healthy_ids().take(MAX_OFFERED).collect();
    // A plugin that takes the first ones and forgets the rest of the request does not give this.
    let Some(required) = available.last() else {
        return Some(Observation::skip(NO_DEVICE));
    };
    let count = available.len().min(2);
    let answer = client.get_preferred_allocation(available.clone(), vec![required.clone()], count);
    Some(match answer.await {
        Ok(chosen) => judge_preference(&chosen, &available, required, count),
        Err(error) => failed(error),
    })
}

fn judge_preference(
    chosen: &[String],
    available: &[String],
    required: &String,
    count: usize,
) -> Observation {
    let distinct = BTreeSet::from_iter(chosen).len();
    if chosen.is_empty() {
        Observation::pass("leaves the choice to the kubelet")
    } else if let Some(id) = chosen.iter().find(|id| !available.contains(id)) {
        Observation::warn(format!("it prefers {id:?}, which was not offered"))
    } else if !chosen.contains(required) {
        Observation::warn(format!(
            "it leaves out {required:?}, which it had to include"
        ))
    } else if distinct != count {
        Observation::warn(format!(
            "it prefers {distinct} devices, where {count} were asked for"
        ))
    } else {
        Observation::pass(format!("chooses {count} of {}", available.len()))
    }
}

pub(super) const ALLOCATE: Definition = Definition {
    name: "allocate",
    why: "A container is made from the answer to Allocate, and an error fails its pod for good.",
};

pub(super) async fn allocate(plugin: &Plugin, timeout: Duration) -> Observation {
    let Some(id) = plugin.healthy_ids().next() else {
        return Observation::skip(NO_DEVICE);
    };
    let calls = async {
        let (client, options) = connect(plugin, timeout).await?;
        let answer = client.allocate(vec![id.clone()]).await?;
        if options.pre_start_required {
            client.pre_start_container(vec![id.clone()]).await?;
        }
        Ok(answer)
    };
    match calls.await {
        Ok(answer) => judge_allocation(&answer),
        Err(error) => failed(error),
    }
}

fn judge_allocation(answer: &ContainerAllocateResponse) -> Observation {
    if let Err(reason) = check_usable(answer) {
        return Observation::fail(reason);
    }
    // Some runtimes make an empty directory there, and others fail.
    if let Some(mount) = answer
        .mounts
        .iter()
        .find(|mount| is_missing(&mount.host_path))
    {
        let path = &mount.host_path;
        return Observation::warn(format!("it mounts {path:?}, which this host does not have"));
    }

    let counts = [
        ("device files", answer.devices.len()),
        ("mounts", answer.mounts.len()),
        ("variables", answer.envs.len()),
        ("annotations", answer.annotations.len()),
        ("CDI devices", answer.cdi_devices.len()),
    ];
    let given = counts.iter().filter(|(_, count)| *count > 0);
    let given: Vec<_> = given
        .map(|(what, count)| format!("{what}: {count}"))
        .collect();
    if given.is_empty() {
        return Observation::pass("gives a container nothing but the count");
    }
    Observation::pass(given.join(", "))
}

/// Fails for what keeps a container runtime from starting the container.
fn check_usable(answer: &ContainerAllocateResponse) -> Result<(), String> {
    for device in &answer.devices {
        let (host_path, permissions) = (&device.host_path, &device.permissions);
        check_absolute("a device's host path", host_path)?;
        check_absolute("a device's container path", &device.container_path)?;
        if is_missing(host_path) {
            return Err(format!(
                "it gives the device {host_path:?}, which this host does not have"
            ));
        }
        if permissions.is_empty() || !permissions.chars().all(|letter| "rwm".contains(letter)) {
            return Err(format!(
                "a device's permissions are {permissions:?}; give letters from rwm"
            ));
        }
    }
    for mount in &answer.mounts {
        check_absolute("a mount's host path", &mount.host_path)?;
        check_absolute("a mount's container path", &mount.container_path)?;
    }
    for device in &answer.cdi_devices {
        let kind = device.name.split_once('=').map(|(kind, _)| kind);
        if !kind.is_some_and(|kind| kind.contains('/')) {
            return Err(format!(
                "the CDI device {:?} is not named VENDOR/CLASS=NAME",
                device.name
            ));
        }
    }
    if answer.envs.contains_key("") {
        return Err("it sets a variable that has no name".into());
    }
    Ok(())
}

fn check_absolute(what: &str, path: &str) -> Result<(), String> {
    if path.starts_with('/') {
        return Ok(());
    }
    Err(format!("{what} is {path:?}, which is not absolute"))
}

/// A path that we may not look at may well be there.
fn is_missing(path: &str) -> bool {
    matches!(Path::new(path).try_exists(), Ok(false))
}

#[cfg(test)]
mod tests {
    use nodeplug_wire::proto::device::{CdiDevice, DeviceSpec, Mount};

    use super::*;
    use crate::check::report::Verdict;

    #[test]
    fn a_preference_has_to_fit_the_request() {
        let ids = |letters: &str| Vec::from_iter(letters.chars().map(String::from));
        let verdict = |chosen| judge_preference(&ids(chosen), &ids("abc"), &"c".into(), 2).verdict;

        assert_eq!(["", "ac"].map(verdict), [Verdict::Pass; 2]);
        assert_eq!(["xc", "ab", "cc", "abc"].map(verdict), [Verdict::Warn; 4]);
    }

    #[test]
    fn an_allocation_has_to_make_a_container() {
        let verdict = |edit: fn(&mut ContainerAllocateResponse)| {
            let mut answer = ContainerAllocateResponse {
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
            edit(&mut answer);
            judge_allocation(&answer).verdict
        };

        assert_eq!(verdict(|_| {}), Verdict::Pass);
        assert_eq!(
            verdict(|answer| answer.mounts[0].host_path = "/no/such".into()),
            Verdict::Warn
        );
        let failures: [fn(&mut ContainerAllocateResponse); 5] = [
            |answer| answer.devices[0].host_path = "/no/such".into(),
            |answer| answer.devices[0].container_path.clear(),
            |answer| answer.devices[0].permissions = "rwx".into(),
            |answer| answer.mounts[0].container_path = "a".into(),
            |answer| answer.cdi_devices[0].name = "a=0".into(),
        ];
        assert_eq!(failures.map(verdict), [Verdict::Fail; 5]);
    }
}
