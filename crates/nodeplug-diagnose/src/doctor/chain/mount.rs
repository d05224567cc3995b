//! The last link of a volume: what the kubelet got when it asked the driver to mount it.
//!
//! Codes: `mount-fails`, `mounts-not-shared`, `registration-lost`.

use super::driver_pod::DriverPod;
use super::{Chain, Outcome, broken, kubectl, registration};
use crate::doctor::facts::objects::{Event, seconds};
use crate::doctor::facts::remote::PodFacts;
use crate::doctor::report::Finding;

const LINK: &str = "mount";
const NOT_REGISTERED: &str = "not found in the list of registered CSI drivers";
const NO_CONNECTION: &str = "dial unix";
pub(super) const NOT_TRIED_AGAIN: &str =
    "the kubelet has not tried since the plugin's start, and does within 2 minutes";

/// The pod's latest event with one of these `reasons` that names `volume`.
pub(super) fn failure<'p>(
    chain: &mut Chain<'_>,
    pod: &'p PodFacts,
    volume: &str,
    reasons: &[&str],
) -> Option<&'p Event> {
    let named = format!("for volume \"{volume}\"");
    let events = chain.want(&pod.events)?;
    let failure = Event::latest(events, |event| {
        reasons.contains(&event.reason.as_str()) && event.message.contains(&named)
    });
    failure.filter(|event| !event.is_before_sandbox(events))
}

/// Whether the plugin's pod was not there yet when `event` last happened.
pub(super) fn is_older_than(event: &Event, plugin: Option<&DriverPod<'_, '_>>) -> bool {
    /// How many seconds a plugin takes from its start until it is registered.
    const REGISTERS_WITHIN: i64 = 3;
    match (event.time(), plugin) {
        (Some(time), Some(plugin)) => {
            seconds(time, plugin.scene.now) + REGISTERS_WITHIN > plugin.uptime()
        }
        _ => false,
    }
}

/// For a pod that waits for its volumes. `volume` is the name that events have for it.
pub(super) fn check(
    chain: &mut Chain<'_>,
    pod: &PodFacts,
    volume: &str,
    driver: &str,
    driver_pod: Option<&DriverPod<'_, '_>>,
) -> Outcome {
    let Some(event) = failure(chain, pod, volume, &["FailedMount", "FailedMapVolume"]) else {
        return Ok(());
    };

    // Only these failures end with a driver's start. Its own refusal stands until it is mended.
    let is_unknown_to_kubelet = event.message.contains(NOT_REGISTERED);
    let found_no_driver = is_unknown_to_kubelet || event.message.contains(NO_CONNECTION);
    if found_no_driver && is_older_than(event, driver_pod) {
        return chain.open(LINK, NOT_TRIED_AGAIN);
    }

    let finding = match driver_pod {
        Some(driver_pod) if is_unknown_to_kubelet => {
            registration::lost(driver_pod, "the kubelet does not know it")
        }
        _ => mount_fails(event, volume, driver, driver_pod),
    };
    broken(LINK, finding.quoting([&event.message]).about(driver))
}

fn mount_fails(
    event: &Event,
    volume: &str,
    driver: &str,
    driver_pod: Option<&DriverPod<'_, '_>>,
) -> Finding {
    let error = |why: &str, advice: &str| {
        let message = format!("the kubelet cannot mount the volume {volume}{why}");
        Finding::error("mount-fails", driver, message, advice)
    };
    let mend = "Mend what is named. The kubelet tries again within 2 minutes.";

    match driver_pod {
        Some(pod) if event.message.contains(NO_CONNECTION) => error(
            ", since nothing answers at the driver's socket",
            "Restart the driver:",
        )
        .with_command(pod.restart()),
        Some(pod) if event.message.contains("rpc error") => {
            error(", since its call to the driver fails", mend).with_command(kubectl::on(
                "logs --all-containers",
                "pod",
                &pod.pod.metadata,
            ))
        }
        _ => error("", mend),
    }
}

/// Finds a driver whose mounts stay inside its container. Its pods start, with empty directories.
pub(super) fn check_propagation(chain: &mut Chain<'_>, driver: &DriverPod<'_, '_>) {
    let node = driver.scene.node.object();
    let system = node.and_then(|node| node.metadata.labels.get("kubernetes.io/os"));
    if driver.workload.spec.shares_mounts() || system.is_some_and(|name| name == "windows") {
        return;
    }

    let message = format!(
        "its pod {} has no mount with mountPropagation Bidirectional. What it mounts cannot reach \
         a pod, which then writes to the node's own disk",
        driver.name()
    );
    let advice = "Set that on its mount of the kubelet's directory, unless it only writes files:";
    let finding = Finding::warning("mounts-not-shared", driver.plugin, message, advice);
    let command = kubectl::edit(driver.workload);
    chain
        .report
        .add_once(finding.with_command(command).about(driver.plugin));
}
