//! Explains why a claim is stuck Terminating.
//!
//! Code: `claim-terminating`.

use crate::doctor::facts::objects::{Claim, seconds_since};
use crate::doctor::facts::{ClaimFacts, NodeContext, Stage};
use crate::doctor::report::{Finding, Fix, Stall, format_age};
use crate::doctor::rules::chain::Chain;
use crate::doctor::rules::kubectl;

const CLAIM_PROTECTION: &str = "kubernetes.io/pvc-protection";

/// Returns the finding for a claim that is being deleted. `waiting_pod` is a pod that cannot start
/// because of that.
pub(crate) fn claim_finding(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    claim: &Claim,
    facts: &ClaimFacts,
    waiting_pod: Option<&str>,
) -> Finding {
    let since = claim.metadata.deletion_timestamp;
    let mut message = format!(
        "the claim {} is being deleted, and has been Terminating for {}",
        facts.name,
        format_age(seconds_since(since, context.now))
    );
    if waiting_pod.is_some() {
        message += ", so no new pod can use it";
    }
    let loses_data = match facts.known_volume() {
        Some(volume) if volume.spec.persistent_volume_reclaim_policy == "Retain" => {
            "The volume's data is retained.".to_owned()
        }
        _ => format!(
            "That deletes the claim's data, unless you first set the reclaim policy of {} to Retain.",
            claim.spec.volume_name
        ),
    };

    // Even a pod that has finished protects its claims, until the pod itself is deleted.
    let users = chain
        .ok_or_record_skipped(&facts.users)
        .map_or(&[][..], Vec::as_slice);
    let mut holders = Vec::from_iter(users.iter().filter(|user| !user.node.is_empty()));
    holders.sort_by_key(|user| Some(user.name.as_str()) == waiting_pod);
    let other_finalizer = claim
        .metadata
        .finalizers
        .iter()
        .find(|it| *it != CLAIM_PROTECTION);

    let mut stall = Stall::new(Stage::Deletion, since, context.now);
    let finding = if let Some(holder) = holders.first() {
        let state = if holder.has_terminated {
            ", although that pod has finished"
        } else {
            ""
        };
        message += &format!(
            ". The pod {} keeps the claim from being deleted{state}",
            holder.name
        );
        let fix = match holder.deletion_deadline {
            Some(_) => Fix::with_command(
                "That pod is Terminating too. Find out why:",
                kubectl::examine_pod(&facts.namespace, &holder.name),
            ),
            None => Fix::with_command(
                format!(
                    "A deletion cannot be undone. To let it finish, delete the pod. {loses_data} Then create the claim again if you need it:"
                ),
                kubectl::command_by_name("delete", "pod", &facts.namespace, &holder.name),
            ),
        };
        let others = holders[1..]
            .iter()
            .map(|it| format!("the pod {} also uses the claim", it.name));
        Finding::error("claim-terminating", facts.full_name(), message, fix).with_evidence(others)
    } else if let Some(snapshot) = facts.unready_snapshots.first() {
        stall = stall.waiting_for("the snapshot controller");
        message += &format!(
            ". Its VolumeSnapshot {} is not ready, and keeps the claim from being deleted",
            snapshot.metadata.name
        );
        let fix = Fix::with_command(
            format!(
                "Let the snapshot finish. Or delete it, so that the claim's deletion continues with no snapshot. {loses_data}"
            ),
            kubectl::command("delete", "volumesnapshot", &snapshot.metadata),
        );
        let error = snapshot
            .status
            .iter()
            .filter_map(|it| Some(&it.error.as_ref()?.message));
        Finding::error(
            "claim-terminating",
            format!("VolumeSnapshot {}", snapshot.metadata.full_name()),
            message,
            fix,
        )
        .with_evidence(error)
    } else if let Some(finalizer) = other_finalizer {
        stall = stall.waiting_for("the finalizer's controller");
        message += &format!(". It has the finalizer {finalizer}");
        let advice = if finalizer.contains("snapshot") {
            "A snapshot of the claim is not ready yet. Wait for that VolumeSnapshot, or delete it."
        } else if finalizer.contains("cloning") {
            "A clone of the claim is still Pending. Wait for that claim, or delete it."
        } else {
            "Start the controller that owns this finalizer. Removing it yourself skips that controller's cleanup."
        };
        Finding::error("claim-terminating", facts.full_name(), message, advice)
    } else {
        let fix = Fix::with_command(
            "Check that kube-controller-manager is running, and see which pods use the claim:",
            kubectl::command("describe", "pvc", &claim.metadata),
        );
        Finding::error("claim-terminating", facts.full_name(), message, fix)
    };
    finding.with_stall(stall)
}
