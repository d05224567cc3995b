//! The case for the kubelet's first calls to a plugin's endpoint. The name of the case depends on
//! the plugin type: `node-info`, `device-list` or `endpoint`.

use std::collections::HashSet;
use std::time::Duration;

use nodeplug_wire::proto::csi::NodeGetInfoResponse;
use nodeplug_wire::proto::device::{Device, HEALTHY};
use nodeplug_wire::proto::registration::CSI_PLUGIN;
use nodeplug_wire::{MAX_SOCKET_PATH, rules};

use crate::kubelet::Plugin;
use crate::observation::{CaseDefinition, Observation};
use nodeplug_wire::handshake::{CallFailure, CallFailureKind};

/// How long a `ListAndWatch` stream must stay open after its first device list. This can be short,
/// because a plugin that wrongly returns from `ListAndWatch` does so immediately.
const STREAM_MIN_LIFETIME: Duration = Duration::from_millis(100);

pub(super) const NODE_INFO: CaseDefinition = CaseDefinition {
    name: "node-info",
    why: "The kubelet calls NodeGetInfo once, and drops the driver if the call fails or the \
          response is invalid.",
};

pub(super) const DEVICE_LIST: CaseDefinition = CaseDefinition {
    name: "device-list",
    why: "Pods get only the devices that an open ListAndWatch reports as healthy.",
};

pub(super) const ENDPOINT: CaseDefinition = CaseDefinition {
    name: "endpoint",
    why: "The kubelet sends its calls to the plugin's endpoint.",
};

/// Makes the kubelet's first calls to the endpoint. For a device plugin, the `ListAndWatch` stream
/// stays open afterwards.
pub(super) async fn check_first_calls(plugin: &mut Plugin, timeout: Duration) -> Observation {
    for path in [&plugin.socket, plugin.endpoint()] {
        if !path.is_absolute() || path.as_os_str().len() > MAX_SOCKET_PATH {
            return Observation::fail(format!(
                "the kubelet cannot dial {path:?}, which must be an absolute path of at most \
                 {MAX_SOCKET_PATH} bytes"
            ));
        }
    }

    // The kubelet waits for the endpoint of a device plugin or a DRA driver to appear, but not for
    // that of a CSI driver.
    let wait = if plugin.info.r#type == CSI_PLUGIN {
        Duration::ZERO
    } else {
        timeout
    };
    let is_absent = |failure: &CallFailure| failure.kind == CallFailureKind::Absent;

    match plugin.wait_for_endpoint(wait, timeout, is_absent).await {
        Err(failure) => Observation::fail(failure),
        Ok(Some(node_info)) => evaluate_node_info(&node_info),
        Ok(None) if plugin.is_device_plugin() => check_device_list(plugin, timeout).await,
        Ok(None) => Observation::pass("serving"),
    }
}

fn evaluate_node_info(node_info: &NodeGetInfoResponse) -> Observation {
    match rules::check_node_info(node_info) {
        Ok(()) => Observation::pass(format!("node ID {}", node_info.node_id)),
        Err(reason) => Observation::fail(reason),
    }
}

async fn check_device_list(plugin: &mut Plugin, timeout: Duration) -> Observation {
    match plugin.open_stream(timeout).await {
        Ok(()) => {}
        // Only warn: some plugins send no list when they find no device, which is common on a test
        // machine.
        Err(failure) if failure.kind == CallFailureKind::TimedOut => {
            return Observation::warn(failure);
        }
        Err(failure) => return Observation::fail(failure),
    }
    if plugin.stream_ends_within(STREAM_MIN_LIFETIME).await {
        return Observation::fail("the ListAndWatch stream ended after the first device list");
    }
    evaluate_devices(&plugin.devices)
}

fn evaluate_devices(devices: &[Device]) -> Observation {
    for device in devices {
        // The kubelet's comparison is case-sensitive, so any value other than `Healthy` counts as
        // unhealthy.
        let health = &device.health;
        if health != HEALTHY && health.eq_ignore_ascii_case(HEALTHY) {
            let seen = format!("the health {health:?} counts as unhealthy; write {HEALTHY:?}");
            return Observation::fail(seen);
        }
    }

    let mut ids = HashSet::new();
    for device in devices {
        let is_repeated = !ids.insert(&device.id);
        if device.id.is_empty() || is_repeated {
            return Observation::warn(format!(
                "the device ID {:?} is empty or duplicated",
                device.id
            ));
        }
    }

    let healthy = devices
        .iter()
        .filter(|device| device.health == HEALTHY)
        .count();
    let seen = format!("{healthy} of {} devices healthy", devices.len());
    if healthy == 0 {
        Observation::warn(seen)
    } else {
        Observation::pass(seen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Verdict;

    fn device(id: &str, health: &str) -> Device {
        Device {
            id: id.into(),
            health: health.into(),
            topology: None,
        }
    }

    #[test]
    fn one_healthy_device_is_enough() {
        let devices = [device("a", "Healthy"), device("b", "Unhealthy")];
        assert_eq!(
            evaluate_devices(&devices),
            Observation::pass("1 of 2 devices healthy")
        );
    }

    #[test]
    fn a_list_with_no_healthy_device_warns() {
        assert_eq!(evaluate_devices(&[]).verdict, Verdict::Warn);
        assert_eq!(
            evaluate_devices(&[device("a", "Unhealthy")]).verdict,
            Verdict::Warn
        );
    }

    #[test]
    fn an_empty_or_repeated_id_warns() {
        assert_eq!(
            evaluate_devices(&[device("", "Healthy")]).verdict,
            Verdict::Warn
        );

        let duplicates = [device("a", "Healthy"), device("a", "Healthy")];
        assert_eq!(evaluate_devices(&duplicates).verdict, Verdict::Warn);
    }

    #[test]
    fn a_misspelt_health_fails_even_after_a_bad_id() {
        let devices = [device("", "Healthy"), device("b", "healthy")];
        assert_eq!(evaluate_devices(&devices).verdict, Verdict::Fail);
    }
}
