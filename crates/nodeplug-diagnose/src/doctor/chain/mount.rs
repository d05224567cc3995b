//! The last link of a volume: what the kubelet got when it asked the driver to mount it.
//!
//! Codes: `mount-fails`, `registration-lost`.

use super::driver_pod::DriverPod;
use super::{Chain, Outcome, broken, kubectl, registration};
use crate::doctor::facts::objects::{Event, seconds};
use crate::doctor::facts::remote::PodFacts;
use crate::doctor::report::Finding;

const LINK: &str = "mount";
const NOT_REGISTERED: &str = "not found in the list of registered CSI drivers";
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
    let found_no_driver = is_unknown_to_kubelet || event.message.contains("dial unix");
    if found_no_driver && is_older_than(event, driver_pod) {
        return chain.open(LINK, NOT_TRIED_AGAIN);
    }

    let finding = match driver_pod {
        Some(driver_pod) if is_unknown_to_kubelet => {
            registration::lost(driver_pod, "the kubelet does not know it")
        }
        _ => {
            let message = format!("the kubelet cannot mount the volume {volume}");
            let finding = Finding::error(
                "mount-fails",
                driver,
                message,
                "Mend what the driver names. The kubelet tries again within 2 minutes.",
            );
            match driver_pod {
                Some(driver_pod) => finding.with_command(kubectl::on(
                    "logs --all-containers",
                    "pod",
                    &driver_pod.pod.metadata,
                )),
                None => finding,
            }
        }
    };
    broken(LINK, finding.quoting([&event.message]).about(driver))
}
