//! Explains why a volume stays attached to a node: a pod uses it there, the node is down, or the
//! detach fails.
//!
//! Codes: `multi-attach`, `detach-fails`.

use super::controller::Awaited;
use crate::doctor::facts::objects::{RETRY_SECONDS, VolumeAttachment, seconds_since};
use crate::doctor::facts::{
    AttachmentFacts, ClaimUser, ControllerFacts, NodeContext, PodFacts, Sidecar, Stage, VolumeFacts,
};
use crate::doctor::report::{Finding, Fix, Stall};
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link};
use crate::doctor::rules::node::readiness;
use crate::doctor::rules::{known_errors, kubectl};

const LINK: &str = "attachment";
/// The seconds allowed for a cloud to detach a disk.
const DETACH_SECONDS: i64 = 120;

/// Ends the chain if the volume can be attached to only one node, and another node has it.
pub(super) fn check(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    volume: &VolumeFacts,
) -> ChainResult {
    let modes = volume
        .persistent_volume()
        .map_or(&[][..], |it| &it.spec.access_modes);
    let Some(other) = volume
        .other_nodes
        .first()
        .filter(|_| !modes.iter().any(|mode| mode.ends_with("Many")))
    else {
        return Ok(());
    };
    let (name, node) = (volume.name_in_events(), &other.node_name);
    let users = volume
        .claim
        .iter()
        .flat_map(|claim| claim.users.iter().flatten());
    let user = users
        .filter(|user| user.is_active() && user.node == *node)
        .min_by_key(|user| user.deletion_deadline);

    let stall = super::attachment::stall(context, pod).waiting_for("kube-controller-manager");
    let finding = |subject: String, why: String, fix: Fix| {
        let message = format!(
            "Multi-Attach: the volume {name} can be attached to only one node, and is attached to {node}, {why}"
        );
        fail_link(
            LINK,
            Finding::error("multi-attach", subject, message, fix).with_stall(stall.clone()),
        )
    };
    if let Some(attachment) = other
        .attachment
        .as_ref()
        .filter(|it| it.metadata.is_being_deleted())
    {
        return diagnose_detach(chain, context, attachment, &other.controller);
    }
    if let Some(state) = describe_if_down(other) {
        let holder = user
            .map(|it| format!(". The pod {} cannot release the volume there", it.name))
            .unwrap_or_default();
        let fix = match (&other.node, &other.attachment) {
            (Ok(None), Some(attachment)) => Fix::with_command(
                "Make sure that the machine no longer exists, because detaching a volume that is in use can corrupt its data. Then delete the attachment:",
                kubectl::command("delete", "volumeattachment", &attachment.metadata),
            ),
            _ => readiness::fix_for_down_node(node),
        };
        return finding(
            format!("node {node}"),
            format!("which {state}{holder}"),
            fix,
        );
    }

    let namespace = &pod.pod.metadata.namespace;
    let Some(user) = user else {
        if stall.stuck_seconds < Some(2 * RETRY_SECONDS) {
            return chain.stop_as_inconclusive(LINK, format!("{node} is releasing the volume"));
        }
        let fix = Fix::with_command(
            format!(
                "A volume is detached once the kubelet has unmounted it. On {node}, look for unmount errors in the kubelet's log. If there are none, check kube-controller-manager:"
            ),
            "journalctl -u kubelet -g Unmount",
        );
        return finding(
            format!("node {node}"),
            "although no pod there uses it".into(),
            fix,
        );
    };
    let subject = format!("{namespace}/{}", user.name);
    if user.deletion_deadline.is_some() {
        if seconds_since(user.deletion_deadline, context.now) < RETRY_SECONDS {
            return chain.stop_as_inconclusive(
                LINK,
                format!("the pod {} on {node} is stopping", user.name),
            );
        }
        let fix = Fix::with_command(
            "Find out why that pod does not stop:",
            kubectl::examine_pod(namespace, &user.name),
        );
        return finding(
            subject,
            format!("where the pod {} is stuck Terminating", user.name),
            fix,
        );
    }
    let (subject, why, fix) = explain_sibling(pod, user).unwrap_or_else(|| {
        let advice =
            "Run both pods on the same node, stop the other pod, or use a ReadWriteMany volume.";
        (subject, String::new(), advice.into())
    });
    finding(
        subject,
        format!("where the pod {} uses it{why}", user.name),
        fix,
    )
}

fn describe_if_down(other: &AttachmentFacts) -> Option<&'static str> {
    match other.node.as_ref().ok()? {
        None => Some("has been deleted"),
        Some(node) => node
            .is_known_not_ready()
            .then_some("is NotReady and may be down"),
    }
}

/// Explains the conflict if both pods have the same owner. Returns a subject, a sentence and a fix.
fn explain_sibling(pod: &PodFacts, other: &ClaimUser) -> Option<(String, String, Fix)> {
    let (metadata, other_owner) = (&pod.pod.metadata, other.owner.as_ref()?);
    let owner = metadata.controller()?;
    let deployment = pod.deployment.as_ref();
    if owner.name == *other_owner {
        let subject = match deployment {
            Some(it) => format!("Deployment {}", it.metadata.full_name()),
            None => format!("{} {}/{}", owner.kind, metadata.namespace, owner.name),
        };
        let advice = "Run one replica, use a StatefulSet with volumeClaimTemplates, or use a ReadWriteMany volume.";
        return Some((
            subject,
            ". Both pods are replicas that share one claim".into(),
            advice.into(),
        ));
    }
    let deployment = deployment.filter(|it| {
        it.has_rolling_update()
            && other_owner
                .rsplit_once('-')
                .is_some_and(|(name, _)| name == it.metadata.name)
    })?;
    let fix = Fix::with_command(
        "Use the strategy Recreate, which stops the old pod first. Each update then has a short outage:",
        kubectl::command("patch", "deployment", &deployment.metadata)
            + r#" -p '{"spec": {"strategy": {"type": "Recreate", "rollingUpdate": null}}}'"#,
    );
    let why = ". The Deployment's strategy is RollingUpdate, which keeps that old pod until the new one is ready";
    Some((
        format!("Deployment {}", deployment.metadata.full_name()),
        why.into(),
        fix,
    ))
}

/// Explains a VolumeAttachment that is being deleted.
pub(crate) fn diagnose_detach<T>(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    attachment: &VolumeAttachment,
    controller: &ControllerFacts,
) -> ChainResult<T> {
    let (spec, since) = (&attachment.spec, attachment.metadata.deletion_timestamp);
    let (driver, node, volume) = (
        &spec.attacher,
        &spec.node_name,
        &spec.source.persistent_volume_name,
    );
    let stall = Stall::new(Stage::Detach, since, context.now);
    let error = attachment
        .status
        .detach_error
        .as_ref()
        .map(|it| &it.message);
    if error.is_none_or(|it| known_errors::is_transient(it))
        && seconds_since(since, context.now) < DETACH_SECONDS
    {
        return chain
            .stop_as_inconclusive(LINK, format!("the volume is being detached from {node}"));
    }

    let Some(error) = error else {
        let message = format!("no attacher has detached the volume {volume} from the node {node}");
        let fix = Fix::with_command(
            "Check that the driver's controller is running with its csi-attacher sidecar:",
            kubectl::command("describe", "volumeattachment", &attachment.metadata),
        );
        let symptom = Finding::error("detach-fails", driver, message, fix).with_stall(stall);
        let awaited = Awaited {
            facts: controller,
            driver,
            sidecar: Sidecar::Attacher,
            object: &attachment.metadata.name,
        };
        return fail_link(LINK, awaited.explain(chain, context, symptom));
    };
    let advice = "Fix the error above. The attacher retries on its own. Remove the VolumeAttachment's finalizer only if the storage system shows the volume as detached, because two attachments can corrupt its data.";
    let finding = Finding::error(
        "detach-fails",
        driver,
        format!("the driver's controller fails to detach the volume {volume} from the node {node}"),
        advice,
    );
    fail_link(
        LINK,
        finding
            .with_evidence([error])
            .with_group_key(&known_errors::without_names(error))
            .with_stall(stall),
    )
}
