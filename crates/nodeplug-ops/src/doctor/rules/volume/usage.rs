//! Checks a volume that a running pod has mounted, by what the kubelet and the driver report.
//!
//! Code: `volume-unusable`.

use super::mount;
use crate::doctor::facts::objects::Event;
use crate::doctor::facts::{NodeContext, PodFacts, Stage, VolumeFacts};
use crate::doctor::report::{Finding, Stall};
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link};
use crate::doctor::rules::known_errors;

const LINK: &str = "use";
pub(crate) const CODE: &str = "volume-unusable";

pub(super) fn check(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    volume: &VolumeFacts,
) -> ChainResult {
    let mention = format!("Volume {}:", volume.name);
    let of_pod = chain
        .events(&pod.events)
        .iter()
        .filter(|it| it.message.starts_with(&mention));
    let of_claim = volume
        .claim
        .as_ref()
        .map_or(&[][..], |claim| chain.events(&claim.events));
    if let Some(finding) = check_condition(context, volume.name_in_events(), of_pod.chain(of_claim))
    {
        return fail_link(LINK, finding);
    }
    check_remount(chain, context, pod, volume.name_in_events())
}

/// Returns a finding if the driver's last report about the volume's condition is abnormal.
pub(crate) fn check_condition<'e>(
    context: &NodeContext<'_>,
    volume: &str,
    events: impl Iterator<Item = &'e Event>,
) -> Option<Finding> {
    let reports =
        events.filter(|it| it.reason.starts_with("VolumeCondition") && it.is_recent(context.now));
    let event = reports
        .max_by_key(|it| it.time())
        .filter(|it| it.is_warning())?;
    let message = "the driver reports that the volume's condition is abnormal";
    let advice = "Fix the problem above on the storage system, and then restart the pods that use the volume.";
    let finding = Finding::error(CODE, format!("PersistentVolume {volume}"), message, advice);
    Some(
        finding
            .with_evidence([&event.message])
            .with_stall(Stall::new(Stage::Use, event.first_time(), context.now)),
    )
}

/// Warns if the kubelet has failed to mount the volume again since the pod's containers started. It
/// does so to update a Secret or a token, and after its own restart.
pub(super) fn check_remount(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    volume: &str,
) -> ChainResult {
    let started = pod
        .pod
        .container_statuses()
        .filter_map(|it| it.running_since())
        .min();
    let failure = mount::latest_failure_event(chain, pod, volume, &["FailedMount"]);
    let is_current = |event: &&Event| {
        started.is_some() && event.time() > started && event.is_recent(context.now)
    };
    if let Some(event) = failure
        .filter(is_current)
        .filter(|it| !known_errors::is_transient(&it.message))
    {
        let (subject, namespace) = (pod.pod.metadata.full_name(), &pod.pod.metadata.namespace);
        if known_errors::is_dead_mount(&event.message) {
            let finding = Finding::error(
                CODE,
                format!("volume {volume}"),
                format!("the pod {subject} cannot use the volume"),
                "",
            );
            let stall = Stall::new(Stage::Use, event.first_time(), context.now);
            return fail_link(
                LINK,
                known_errors::explain(finding, &event.message, namespace).with_stall(stall),
            );
        }
        let message = format!(
            "the pod is running, but its volume {volume} is no longer updated, and the pod may not start again: the kubelet cannot mount the volume"
        );
        let finding = Finding::warning(
            "mount-fails",
            subject,
            message,
            "Fix the error in the event above.",
        );
        chain.warn(
            LINK,
            known_errors::explain(finding, &event.message, namespace),
        );
    }
    Ok(())
}
