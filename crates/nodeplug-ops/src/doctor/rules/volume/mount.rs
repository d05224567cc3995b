//! Checks the last link of a volume: the result of the kubelet's attempt to mount it.
//!
//! Codes: `mount-fails`, `mounts-not-shared`.

use crate::doctor::facts::PodFacts;
use crate::doctor::facts::objects::{Event, seconds};
use crate::doctor::report::Finding;
use crate::doctor::rules::chain::{Chain, Outcome, broken};
use crate::doctor::rules::kubectl;
use crate::doctor::rules::plugin::driver_pod::DriverPod;
use crate::doctor::rules::plugin::registration;

const LINK: &str = "mount";
const NOT_REGISTERED: &str = "not found in the list of registered CSI drivers";
const NO_CONNECTION: &str = "dial unix";
pub(crate) const NOT_RETRIED_YET: &str =
    "the kubelet has not retried since the plugin started, and will retry within 2 minutes";

/// Returns the pod's latest event that has one of these `reasons` and names `volume`.
pub(crate) fn failure<'p>(
    chain: &mut Chain<'_>,
    pod: &'p PodFacts,
    volume: &str,
    reasons: &[&str],
) -> Option<&'p Event> {
    let named = format!("for volume \"{volume}\"");
    let events = chain.optional(&pod.events)?;
    let failure = Event::latest(events, |event| {
        reasons.contains(&event.reason.as_str()) && event.message.contains(&named)
    });
    failure.filter(|event| !event.is_before_sandbox(events))
}

/// Whether `event` last occurred before the plugin could have registered.
pub(crate) fn is_older_than(event: &Event, plugin: Option<&DriverPod<'_, '_>>) -> bool {
    /// How many seconds a plugin takes from its start until it is registered.
    const REGISTRATION_SECONDS: i64 = 3;
    match (event.time(), plugin) {
        (Some(time), Some(plugin)) => {
            seconds(time, plugin.context.now) + REGISTRATION_SECONDS > plugin.uptime()
        }
        _ => false,
    }
}

/// Checks the mount of one volume, for a pod that is waiting for its volumes. `volume` is the name
/// that events use for it.
pub(crate) fn check(
    chain: &mut Chain<'_>,
    pod: &PodFacts,
    volume: &str,
    driver: &str,
    driver_pod: Option<&DriverPod<'_, '_>>,
) -> Outcome {
    let Some(event) = failure(chain, pod, volume, &["FailedMount", "FailedMapVolume"]) else {
        return Ok(());
    };

    // Starting the driver resolves only these two failures. An error that the driver itself
    // returned still applies after a restart.
    let is_unknown_to_kubelet = event.message.contains(NOT_REGISTERED);
    let found_no_driver = is_unknown_to_kubelet || event.message.contains(NO_CONNECTION);
    if found_no_driver && is_older_than(event, driver_pod) {
        return chain.inconclusive(LINK, NOT_RETRIED_YET);
    }

    let finding = match driver_pod {
        Some(driver_pod) if is_unknown_to_kubelet => registration::lost(
            driver_pod,
            "the driver is no longer registered with the kubelet",
        ),
        _ => mount_fails(event, volume, driver, driver_pod),
    };
    broken(
        LINK,
        finding.with_evidence([&event.message]).with_plugin(driver),
    )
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
    let fix_event_error = "Fix the error in the event above. The kubelet retries within 2 minutes.";

    match driver_pod {
        Some(pod) if event.message.contains(NO_CONNECTION) => error(
            ", because nothing responds on the driver's socket",
            "Restart the driver:",
        )
        .with_command(pod.restart_command()),
        Some(pod) if event.message.contains("rpc error") => {
            error(", because its call to the driver fails", fix_event_error).with_command(
                kubectl::on("logs --all-containers", "pod", &pod.pod.metadata),
            )
        }
        _ => error("", fix_event_error),
    }
}

/// Finds a driver whose mounts do not propagate out of its container. Pods that use it start, but
/// with empty directories.
pub(crate) fn check_propagation(chain: &mut Chain<'_>, driver: &DriverPod<'_, '_>) {
    let node = driver.context.node.object();
    let system = node.and_then(|node| node.metadata.labels.get("kubernetes.io/os"));
    if driver.workload.spec.shares_mounts() || system.is_some_and(|name| name == "windows") {
        return;
    }

    let message = format!(
        "the driver's pod {} has no volumeMount with mountPropagation: Bidirectional. The \
         driver's mounts cannot reach other pods, which then write to the node's own disk",
        driver.name()
    );
    let advice = "Unless the driver only writes files, set mountPropagation: Bidirectional on its \
                  mount of the kubelet's directory:";
    let finding = Finding::warning("mounts-not-shared", driver.plugin, message, advice);
    let command = kubectl::edit(driver.workload);
    chain
        .report
        .add_once(finding.with_command(command).with_plugin(driver.plugin));
}
