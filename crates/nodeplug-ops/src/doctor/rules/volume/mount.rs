//! Checks the last step in preparing a volume: the result of the kubelet's attempt to mount it.
//!
//! Codes: `mount-fails`, `mounts-not-shared`.

use crate::doctor::facts::PodFacts;
use crate::doctor::facts::objects::{Event, seconds_between};
use crate::doctor::report::Finding;
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link};
use crate::doctor::rules::kubectl;
use crate::doctor::rules::plugin::driver_pod::DriverPod;
use crate::doctor::rules::plugin::registration;

const LINK: &str = "mount";
/// Text in the kubelet's event when the driver is not registered.
const NOT_REGISTERED: &str = "not found in the list of registered CSI drivers";
/// Text in the kubelet's event when it cannot connect to the driver's socket.
const NO_CONNECTION: &str = "dial unix";
pub(crate) const NOT_RETRIED_YET: &str =
    "the kubelet has not retried since the plugin started, and will retry within 2 minutes";

/// Returns the pod's latest event that has one of the given `reasons` and names `volume`. Returns
/// `None` if that event is obsolete, because the pod has since reached a later startup step.
pub(crate) fn latest_failure_event<'p>(
    chain: &mut Chain<'_>,
    pod: &'p PodFacts,
    volume: &str,
    reasons: &[&str],
) -> Option<&'p Event> {
    let volume_mention = format!("for volume \"{volume}\"");
    let events = chain.ok_or_record_skipped(&pod.events)?;
    let failure = Event::latest(events, |event| {
        reasons.contains(&event.reason.as_str()) && event.message.contains(&volume_mention)
    });
    failure.filter(|event| !event.is_superseded_by_later_startup_step(events))
}

/// Whether `event` last occurred before the plugin could have registered.
pub(crate) fn predates_registration(event: &Event, plugin: Option<&DriverPod<'_, '_>>) -> bool {
    /// How many seconds a plugin takes from its start until it is registered.
    const REGISTRATION_SECONDS: i64 = 3;
    match (event.time(), plugin) {
        (Some(time), Some(plugin)) => {
            seconds_between(time, plugin.context.now) + REGISTRATION_SECONDS > plugin.uptime()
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
) -> ChainResult {
    let Some(event) = latest_failure_event(chain, pod, volume, &["FailedMount", "FailedMapVolume"])
    else {
        return Ok(());
    };

    // Starting the driver resolves only two failures: that the driver was not registered, and that
    // the kubelet could not connect to it. An error that the driver itself returned still applies
    // after a restart.
    let is_unknown_to_kubelet = event.message.contains(NOT_REGISTERED);
    let found_no_driver = is_unknown_to_kubelet || event.message.contains(NO_CONNECTION);
    if found_no_driver && predates_registration(event, driver_pod) {
        return chain.stop_as_inconclusive(LINK, NOT_RETRIED_YET);
    }

    let finding = match driver_pod {
        Some(driver_pod) if is_unknown_to_kubelet => registration::lost_finding(
            driver_pod,
            "the driver is no longer registered with the kubelet",
        ),
        _ => mount_failure_finding(event, volume, driver, driver_pod),
    };
    fail_link(
        LINK,
        finding.with_evidence([&event.message]).with_plugin(driver),
    )
}

fn mount_failure_finding(
    event: &Event,
    volume: &str,
    driver: &str,
    driver_pod: Option<&DriverPod<'_, '_>>,
) -> Finding {
    let finding = |why: &str, advice: &str| {
        let message = format!("the kubelet cannot mount the volume {volume}{why}");
        Finding::error("mount-fails", driver, message, advice)
    };
    let default_advice = "Fix the error in the event above. The kubelet retries within 2 minutes.";

    match driver_pod {
        Some(pod) if event.message.contains(NO_CONNECTION) => finding(
            ", because nothing responds on the driver's socket",
            "Restart the driver:",
        )
        .with_command(pod.restart_command()),
        Some(pod) if event.message.contains("rpc error") => {
            finding(", because its call to the driver fails", default_advice).with_command(
                kubectl::command("logs --all-containers", "pod", &pod.pod.metadata),
            )
        }
        _ => finding("", default_advice),
    }
}

/// Warns about a driver whose mounts do not propagate out of its container. Pods that use the
/// driver start, but their volumes are empty directories.
pub(crate) fn check_propagation(chain: &mut Chain<'_>, driver: &DriverPod<'_, '_>) {
    let node = driver.context.node.known_node();
    let os = node.and_then(|node| node.metadata.labels.get("kubernetes.io/os"));
    if driver.workload.spec.propagates_mounts() || os.is_some_and(|name| name == "windows") {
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
