//! Checks the last step in preparing a volume: the result of the kubelet's attempt to mount it.
//!
//! Codes: `mount-fails`, `fs-group-slow`, `mounts-not-shared`.

use crate::doctor::facts::objects::{Event, POD_START_SECONDS, seconds_between, seconds_since};
use crate::doctor::facts::{NodeContext, PodFacts, PodStage, Stage};
use crate::doctor::report::{Finding, Stall};
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link};
use crate::doctor::rules::plugin::driver_pod::DriverPod;
use crate::doctor::rules::plugin::registration;
use crate::doctor::rules::{known_errors, kubectl};

const LINK: &str = "mount";
/// Text in the event when the driver is not registered, from the kubelet and from nodeplug.
const NOT_REGISTERED: [&str; 2] = [
    "not found in the list of registered CSI drivers",
    "is not registered on this node",
];
/// Text in the event when nothing listens on the driver's socket.
const NO_CONNECTION: [&str; 2] = ["dial unix", "the driver is unreachable"];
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
    let mentions = [
        format!("for volume \"{volume}\""),
        format!("volume {volume} has volumeMode"),
    ];
    let events = chain.ok_or_record_skipped(&pod.events)?;
    let failure = Event::latest(events, |event| {
        reasons.contains(&event.reason.as_str())
            && mentions.iter().any(|it| event.message.contains(it))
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
/// that events use for it. `driver` is `None` if the kubelet mounts the volume itself.
pub(crate) fn check(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    volume: &str,
    driver: Option<&str>,
    driver_pod: Option<&DriverPod<'_, '_>>,
) -> ChainResult {
    let Some(event) = latest_failure_event(chain, pod, volume, &["FailedMount", "FailedMapVolume"])
    else {
        return check_fs_group(chain, context, pod, volume);
    };
    let since = PodStage::of(&pod.pod, context.now).and_then(|it| it.since);
    if known_errors::is_transient(&event.message)
        && seconds_since(since, context.now) < POD_START_SECONDS
    {
        return chain.stop_as_inconclusive(
            LINK,
            "the first attempt has failed, and the kubelet is retrying",
        );
    }

    // Starting the driver resolves only two failures: that the driver was not registered, and that
    // the kubelet could not connect to it. An error that the driver itself returned still applies
    // after a restart.
    let has_any = |signs: [&str; 2]| signs.iter().any(|sign| event.message.contains(sign));
    let is_unknown_to_kubelet = has_any(NOT_REGISTERED);
    let found_no_driver = is_unknown_to_kubelet || has_any(NO_CONNECTION);
    if found_no_driver && predates_registration(event, driver_pod) {
        return chain.stop_as_inconclusive(LINK, NOT_RETRIED_YET);
    }

    let subject = driver.map_or_else(|| format!("volume {volume}"), String::from);
    let advice = "Fix the error in the event above. The kubelet retries within 2 minutes.";
    let message = format!("the kubelet cannot mount the volume {volume}");
    let mut finding = Finding::error("mount-fails", subject, message, advice);
    finding = match driver_pod {
        Some(pod) if is_unknown_to_kubelet => {
            registration::lost_finding(pod, "the driver is no longer registered with the kubelet")
                .with_evidence([&event.message])
        }
        Some(pod) if found_no_driver => {
            finding.fix = "Restart the driver:".into();
            finding
                .with_cause_text("nothing responds on the driver's socket")
                .with_command(pod.restart_command())
                .with_evidence([&event.message])
        }
        _ => {
            if let Some(pod) = driver_pod.filter(|_| known_errors::is_from_driver(&event.message)) {
                finding.message += ": its call to the driver fails";
                finding = finding.with_command(kubectl::command(
                    "logs --all-containers",
                    "pod",
                    &pod.pod.metadata,
                ));
            }
            known_errors::explain(finding, &event.message, &pod.pod.metadata.namespace)
        }
    };
    if let Some(driver) = driver {
        finding = finding.with_plugin(driver);
    }
    fail_link(LINK, finding)
}

/// Since 1.33, the kubelet reports a change of ownership that has taken 30 s.
fn check_fs_group(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    volume: &str,
) -> ChainResult {
    let events = chain.events(&pod.events);
    let is_about_volume = |event: &&Event| {
        event.reason == "VolumePermissionChangeInProgress"
            && (event.message.contains(&format!("/{volume}/"))
                || event.message.contains(&format!("/{volume} ")))
            && !event.is_superseded_by_later_startup_step(events)
    };
    let reports = events.iter().filter(is_about_volume);
    let Some(latest) = reports.clone().max_by_key(|it| it.time()) else {
        return Ok(());
    };
    let message = format!(
        "the volume {volume} is mounted, but the kubelet is still changing the group of its files to the pod's fsGroup"
    );
    let advice = "Wait, because a restart begins that work again. For later starts, set fsGroupChangePolicy: OnRootMismatch in the pod's securityContext.";
    let finding = Finding::error(
        "fs-group-slow",
        pod.pod.metadata.full_name(),
        message,
        advice,
    );
    let stall = Stall::new(
        Stage::FsGroup,
        reports.filter_map(Event::first_time).min(),
        context.now,
    );
    fail_link(
        "fsGroup",
        finding.with_evidence([&latest.message]).with_stall(stall),
    )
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
