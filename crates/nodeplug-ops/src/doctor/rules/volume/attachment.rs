//! Checks the volume's VolumeAttachment, and the node's limit on attached volumes.
//!
//! Codes: `volume-limit-reached`, `attachment-not-served`, `attach-fails`.

use std::collections::BTreeSet;

use super::controller::Awaited;
use super::csidriver::{self, AttachRequirement};
use super::{mount, other_node};
use crate::doctor::facts::objects::{Event, RETRY_SECONDS, VolumeAttachment, seconds_since};
use crate::doctor::facts::{
    CsiVolume, NodeContext, PodFacts, PodStage, Sidecar, Stage, VolumeFacts,
};
use crate::doctor::report::{Finding, Fix, Stall};
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link, format_age};
use crate::doctor::rules::{known_errors, kubectl};
use crate::survey::Source;

const LINK: &str = "attachment";
/// The seconds allowed for an attacher to notice a VolumeAttachment.
const PICK_UP_SECONDS: i64 = 10;
/// The seconds allowed for a cloud to attach a disk.
const ATTACH_DELAY_SECONDS: i64 = 120;

/// Returns the stall of a pod that is waiting for an attachment.
pub(super) fn stall(context: &NodeContext<'_>, pod: &PodFacts) -> Stall {
    let since = PodStage::of(&pod.pod, context.now).and_then(|it| it.since);
    Stall::new(Stage::Attach, since, context.now)
}

/// Fails if the pod's volumes that use `driver` would exceed the node's volume limit.
pub(crate) fn check_limit(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    driver: &str,
) -> ChainResult {
    let entry = context.node.listed_driver(driver);
    let Some(limit) = entry.and_then(|entry| entry.allocatable.as_ref()?.count) else {
        return Ok(());
    };

    let pod_name = pod.pod.metadata.full_name();
    let mut other_pods_volumes = BTreeSet::new();
    for used in chain.require("attach limit", &context.node.volume_uses)? {
        let used_driver = match &used.source {
            Source::Csi(name) => name,
            Source::InTree(plugin) | Source::Untranslatable(plugin) => plugin.driver(),
            Source::Removed(_) => continue,
        };
        // An inline CSI volume does not count towards the limit. Its name has the form
        // `namespace/pod:volume`, so the colon identifies it.
        let is_inline_csi = used.source.migratable_plugin().is_none() && used.volume.contains(':');
        if used_driver == driver && used.pod != pod_name && !is_inline_csi {
            other_pods_volumes.insert(used.volume.as_str());
        }
    }
    // The scheduler also counts the volumes that are still attached, although no pod uses them.
    let is_own = |name: &str| {
        pod.volumes
            .iter()
            .any(|volume| volume.name_in_events() == name)
    };
    let attached = context
        .node
        .attachments
        .iter()
        .filter(|it| it.spec.attacher == driver);
    let leftovers = Vec::from_iter(attached.filter(|it| {
        let name = it.spec.source.persistent_volume_name.as_str();
        !name.is_empty() && !other_pods_volumes.contains(name) && !is_own(name)
    }));
    let own_volumes = pod
        .volumes
        .iter()
        .filter_map(VolumeFacts::csi)
        .filter(|volume| volume.driver == driver && volume.handle.is_some());
    // A PersistentVolumeClaim that waits for the pod to be scheduled has no volume yet, but will
    // need one.
    let unbound_claims = pod
        .volumes
        .iter()
        .filter(|volume| volume.backend.is_none() && volume.will_be_provisioned_by(driver))
        .count();
    let added = own_volumes
        .filter(|volume| !other_pods_volumes.contains(volume.name.as_str()))
        .count()
        + unbound_claims;
    if added == 0
        || other_pods_volumes.len() + leftovers.len() + added <= usize::try_from(limit).unwrap_or(0)
    {
        return Ok(());
    }

    let node = &context.node.name;
    let mut message = format!(
        "the driver's attach limit on {node} is {limit}. Other pods there use {}, and this pod needs {added} more",
        other_pods_volumes.len()
    );
    let mut fix = Fix::with_command(
        "Add a node, raise the driver's limit, or move one of the node's pods:",
        kubectl::list_pods_on_node(node),
    );
    if let Some(first) = leftovers.first() {
        message += &format!(
            ". The VolumeAttachments that no pod uses count too, and the node has {}",
            leftovers.len()
        );
        fix = Fix::with_command(
            "Find out why those volumes are not detached:",
            kubectl::command("describe", "volumeattachment", &first.metadata),
        );
    }
    let evidence = leftovers.iter().map(|it| {
        let error = it
            .status
            .detach_error
            .as_ref()
            .map_or("no pod uses it", |error| &error.message);
        format!("{}: {error}", it.spec.source.persistent_volume_name)
    });
    let finding = Finding::error("volume-limit-reached", driver, message, fix);
    fail_link(
        "attach limit",
        finding.with_evidence(evidence).with_plugin(driver),
    )
}

/// Checks the attachment of one volume, for a pod that is waiting for its volumes.
pub(crate) fn check(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    facts: &VolumeFacts,
    volume: &CsiVolume,
    requirement: AttachRequirement,
) -> ChainResult {
    if requirement == AttachRequirement::NotNeeded || volume.handle.is_none() {
        return Ok(());
    }
    let attachment = chain.require(LINK, &facts.attachment)?;
    match attachment {
        Some(attachment) if attachment.metadata.is_being_deleted() => {
            return other_node::diagnose_detach(chain, context, attachment, &facts.controller);
        }
        Some(attachment) if attachment.status.attached => {
            chain.pass_link(
                LINK,
                format!("the volume is attached to {}", context.node.name),
            );
            return Ok(());
        }
        None if requirement == AttachRequirement::Unknown => return Ok(()),
        _ => {}
    }

    other_node::check(chain, context, pod, facts)?;
    // A pod that sets `nodeName` bypasses the scheduler, so nothing has enforced the limit.
    check_limit(chain, context, pod, &volume.driver)?;
    match attachment {
        Some(attachment) => {
            diagnose_pending_attachment(chain, context, pod, facts, attachment, requirement)
        }
        None => diagnose_missing_attachment(chain, context, pod, volume),
    }
}

/// Checks the attachment of a volume that an in-tree plugin or a Flexvolume driver attaches.
pub(super) fn check_by_events(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    facts: &VolumeFacts,
) -> ChainResult {
    let name = facts.name_in_events();
    let event = mount::latest_failure_event(
        chain,
        pod,
        name,
        &["FailedAttachVolume", "SuccessfulAttachVolume"],
    );
    let Some(event) = event.filter(|it| Event::is_warning(it)) else {
        return Ok(());
    };
    other_node::check(chain, context, pod, facts)?;
    let advice = "Fix the error above. kube-controller-manager retries on its own.";
    let finding = Finding::error(
        "attach-fails",
        format!("volume {name}"),
        format!("the volume {name} cannot be attached"),
        advice,
    );
    let finding = known_errors::explain(finding, &event.message, &pod.pod.metadata.namespace);
    fail_link(
        LINK,
        finding.with_stall(stall(context, pod).waiting_for("kube-controller-manager")),
    )
}

/// Explains why a VolumeAttachment exists but its volume is not attached.
fn diagnose_pending_attachment(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    facts: &VolumeFacts,
    attachment: &VolumeAttachment,
    requirement: AttachRequirement,
) -> ChainResult {
    let (driver, volume) = (&attachment.spec.attacher, facts.name_in_events());
    let since = attachment.metadata.creation_timestamp;
    let (stall, waited) = (
        Stall::new(Stage::Attach, since, context.now),
        seconds_since(since, context.now),
    );
    let error = attachment
        .status
        .attach_error
        .as_ref()
        .map(|it| &it.message);
    if let Some(error) =
        error.filter(|it| !known_errors::is_transient(it) || waited >= ATTACH_DELAY_SECONDS)
    {
        let finding = Finding::error(
            "attach-fails",
            driver,
            format!("the driver's controller failed to attach the volume {volume}"),
            "Fix the error that the attacher reports above. The attacher retries on its own.",
        );
        let finding = known_errors::explain(finding, error, &pod.pod.metadata.namespace);
        return fail_link(LINK, finding.with_plugin(driver).with_stall(stall));
    }

    // An attacher adds its finalizer to the VolumeAttachment before it calls the driver, so a
    // finalizer shows that an attacher has started work.
    let has_attacher = !attachment.metadata.finalizers.is_empty();
    let awaited = Awaited {
        facts: &facts.controller,
        driver,
        sidecar: Sidecar::Attacher,
        object: &attachment.metadata.name,
    };
    let allowed = if has_attacher && !awaited.is_broken(context) {
        ATTACH_DELAY_SECONDS
    } else {
        PICK_UP_SECONDS
    };
    if waited < allowed {
        return chain.stop_as_inconclusive(
            LINK,
            format!("the volume has been attaching for {}", format_age(waited)),
        );
    }
    if requirement == AttachRequirement::Assumed && !has_attacher {
        let finding = csidriver::missing_finding(
            driver,
            "the pod is therefore waiting for a VolumeAttachment that no attacher handles",
            "the driver does not attach volumes",
            &["attachRequired: false"],
        );
        return fail_link(csidriver::LINK, finding.with_stall(stall));
    }

    let (state, advice) = if has_attacher {
        (
            "the driver's controller has not completed",
            "Read the logs of the driver's controller and its csi-attacher sidecar. To see the attachment:",
        )
    } else {
        (
            "no attacher has picked up",
            "Check that the driver's controller is running with its csi-attacher sidecar. If the driver does not attach volumes, its CSIDriver needs attachRequired: false.",
        )
    };
    let symptom = Finding::error(
        "attachment-not-served",
        driver,
        format!("{state} the VolumeAttachment of {volume}"),
        advice,
    )
    .with_command(kubectl::command(
        "describe",
        "volumeattachment",
        &attachment.metadata,
    ))
    .with_plugin(driver)
    .with_stall(stall);

    fail_link(LINK, awaited.explain(chain, context, symptom))
}

/// Explains why the volume has no VolumeAttachment.
fn diagnose_missing_attachment(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    volume: &CsiVolume,
) -> ChainResult {
    let (driver, stall) = (
        &volume.driver,
        stall(context, pod).waiting_for("kube-controller-manager"),
    );
    if stall.stuck_seconds < Some(RETRY_SECONDS) {
        return chain.stop_as_inconclusive(
            LINK,
            "the pod is new, and its volume has no VolumeAttachment yet",
        );
    }
    let finding =
        match mount::latest_failure_event(chain, pod, &volume.name, &["FailedAttachVolume"]) {
            Some(event) => Finding::error(
                "attach-fails",
                driver,
                format!(
                    "Kubernetes has not created a VolumeAttachment for the volume {}",
                    volume.name
                ),
                Fix::with_command(
                    "If the volume is attached to another node, stop the pod that uses it there:",
                    "kubectl get volumeattachments",
                ),
            )
            .with_evidence([&event.message]),
            None => Finding::error(
                "attachment-not-served",
                driver,
                format!("the volume {} still has no VolumeAttachment", volume.name),
                Fix::with_command(
                    "Check that kube-controller-manager is running, and check the pod's events:",
                    kubectl::command("describe", "pod", &pod.pod.metadata),
                ),
            ),
        };
    fail_link(LINK, finding.with_plugin(driver).with_stall(stall))
}
