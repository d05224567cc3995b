//! Checks the volume's VolumeAttachment, and the node's limit on attached volumes.
//!
//! Codes: `volume-limit-reached`, `attachment-not-served`, `attach-fails`.

use std::collections::BTreeSet;

use super::csidriver::{self, AttachRequirement};
use super::mount;
use crate::doctor::facts::objects::{VolumeAttachment, seconds_between};
use crate::doctor::facts::{CsiVolume, NodeContext, PodFacts, VolumeFacts};
use crate::doctor::report::Finding;
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link, format_age};
use crate::doctor::rules::kubectl;
use crate::doctor::shell::quote;
use crate::survey::Source;

const LINK: &str = "attachment";
/// The seconds allowed for the controller manager to create a VolumeAttachment.
const CONTROLLER_DELAY_SECONDS: i64 = 5;
/// The seconds allowed for a cloud to attach a disk.
const ATTACH_DELAY_SECONDS: i64 = 120;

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
    for used in chain.require("volume limit", &context.node.volume_uses)? {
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
    if added == 0 || other_pods_volumes.len() + added <= usize::try_from(limit).unwrap_or(0) {
        return Ok(());
    }

    let node = &context.node.name;
    let message = format!(
        "the driver's volume limit on {node} is {limit}. Other pods there use {}, and this pod \
         needs {added} more",
        other_pods_volumes.len()
    );
    let advice = "Add a node, raise the driver's limit, or move one of the node's pods:";
    let command = kubectl::list_pods_on_node(node);
    fail_link(
        "volume limit",
        Finding::error("volume-limit-reached", driver, message, advice)
            .with_command(command)
            .with_plugin(driver),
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

    // A pod that sets `nodeName` bypasses the scheduler, so nothing has enforced the limit.
    check_limit(chain, context, pod, &volume.driver)?;
    match attachment {
        Some(attachment) => {
            diagnose_pending_attachment(chain, context, attachment, &volume.driver, requirement)
        }
        None => diagnose_missing_attachment(chain, context, pod, volume),
    }
}

/// Explains why a VolumeAttachment exists but its volume is not attached.
fn diagnose_pending_attachment(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    attachment: &VolumeAttachment,
    driver: &str,
    requirement: AttachRequirement,
) -> ChainResult {
    let describe_command = format!(
        "kubectl describe volumeattachment {}",
        quote(&attachment.metadata.name)
    );
    if let Some(error) = &attachment.status.attach_error {
        let finding = Finding::error(
            "attach-fails",
            driver,
            "the driver's controller failed to attach the volume",
            "Fix the error that the attacher reports above. The attacher retries on its own.",
        );
        return fail_link(
            LINK,
            finding.with_evidence([&error.message]).with_plugin(driver),
        );
    }

    // An attacher adds its finalizer to the VolumeAttachment before it calls the driver, so a
    // finalizer shows that an attacher has started work.
    let has_attacher = !attachment.metadata.finalizers.is_empty();
    let waited = seconds_between(
        attachment
            .metadata
            .creation_timestamp
            .unwrap_or(context.now),
        context.now,
    );
    if has_attacher && waited < ATTACH_DELAY_SECONDS {
        return chain.stop_as_inconclusive(
            LINK,
            format!(
                "the driver has been attaching the volume for {}",
                format_age(waited)
            ),
        );
    }
    if requirement == AttachRequirement::Assumed && !has_attacher {
        let consequence =
            "the pod is therefore waiting for a VolumeAttachment that no attacher handles";
        return fail_link(
            csidriver::LINK,
            csidriver::missing_finding(
                driver,
                consequence,
                "the driver does not attach volumes",
                &["attachRequired: false"],
            ),
        );
    }

    let state = if has_attacher {
        "the driver's controller has not completed"
    } else {
        "no attacher has picked up"
    };
    let message = format!(
        "{state} the volume's VolumeAttachment after {}",
        format_age(waited)
    );
    let advice = "Check that the driver's controller is running with its csi-attacher sidecar. If \
                  the driver does not attach volumes, its CSIDriver needs attachRequired: false.";
    fail_link(
        LINK,
        Finding::error("attachment-not-served", driver, message, advice)
            .with_command(describe_command)
            .with_plugin(driver),
    )
}

/// Explains why the volume has no VolumeAttachment.
fn diagnose_missing_attachment(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    volume: &CsiVolume,
) -> ChainResult {
    let driver = &volume.driver;
    if let Some(event) =
        mount::latest_failure_event(chain, pod, &volume.name, &["FailedAttachVolume"])
    {
        let advice = "If the volume is attached to another node, stop the pod that uses it there:";
        let finding = Finding::error(
            "attach-fails",
            driver,
            "Kubernetes has not created a VolumeAttachment for the volume",
            advice,
        );
        return fail_link(
            LINK,
            finding
                .with_command("kubectl get volumeattachments".into())
                .with_evidence([&event.message])
                .with_plugin(driver),
        );
    }

    let waited = seconds_between(
        pod.pod.metadata.creation_timestamp.unwrap_or(context.now),
        context.now,
    );
    if waited < CONTROLLER_DELAY_SECONDS {
        return chain.stop_as_inconclusive(
            LINK,
            "the pod is new, and its volume has no VolumeAttachment yet",
        );
    }
    let message = format!(
        "the volume still has no VolumeAttachment after {}",
        format_age(waited)
    );
    let finding = Finding::error(
        "attachment-not-served",
        driver,
        message,
        "Check that kube-controller-manager is running, and check the pod's events:",
    );
    fail_link(
        LINK,
        finding
            .with_command(kubectl::command("describe", "pod", &pod.pod.metadata))
            .with_plugin(driver),
    )
}
