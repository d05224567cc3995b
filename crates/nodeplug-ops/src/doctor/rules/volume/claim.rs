//! Checks a PersistentVolumeClaim: whether it exists, whether its pod may use it, and whether it is
//! bound.
//!
//! Codes: `claim-not-bound`, which `binding` and `provisioning` report too, and `claim-in-use`.

use super::{binding, deletion, provisioning};
use crate::doctor::facts::objects::{Claim, Pod, RETRY_SECONDS, seconds_since};
use crate::doctor::facts::{ClaimFacts, ClaimUser, NodeContext, Stage};
use crate::doctor::report::{Finding, Fix, Stall};
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link, fail_link_if_some};
use crate::doctor::rules::kubectl;
use crate::doctor::shell::quote;

pub(super) const LINK: &str = "claim";
pub(super) const NOT_BOUND: &str = "claim-not-bound";

/// The states in which a claim is not the problem.
pub(crate) enum ClaimState<'a> {
    Bound,
    /// The claim is not bound yet. `provisioner` will create its volume once a pod is scheduled.
    WaitsForFirstConsumer {
        provisioner: &'a str,
    },
}

/// Checks the claim of a pod's volume.
pub(crate) fn check_for_pod<'f>(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &Pod,
    facts: &'f ClaimFacts,
) -> ChainResult<ClaimState<'f>> {
    let is_ephemeral = pod.spec.volumes.iter().any(|it| {
        it.is_ephemeral() && it.claim_name(&pod.metadata.name).as_ref() == Some(&facts.name)
    });
    let Some(claim) = chain.require(LINK, &facts.claim)? else {
        if is_ephemeral
            && seconds_since(pod.metadata.creation_timestamp, context.now) < RETRY_SECONDS
        {
            return chain.stop_as_inconclusive(
                LINK,
                "the claim has not been created from its template yet",
            );
        }
        return fail_link(LINK, missing_finding(facts, is_ephemeral));
    };

    if !pod.is_scheduled() || pod.is_being_prepared() {
        if claim.metadata.is_being_deleted() {
            let finding =
                deletion::claim_finding(chain, context, claim, facts, Some(&pod.metadata.name));
            return fail_link(LINK, finding);
        }
        if is_ephemeral && !claim.metadata.is_controlled_by(&pod.metadata.uid) {
            let message = "the pod's ephemeral volume needs a claim of this name, but this claim was not created for the pod";
            let advice =
                "Rename the pod or its volume. Or delete the claim, which may delete its data.";
            return fail_link(
                LINK,
                Finding::error("claim-in-use", facts.full_name(), message, advice),
            );
        }
        fail_link_if_some(LINK, check_single_pod_access(pod, claim, facts))?;
    }
    check_bound(
        chain,
        context,
        claim,
        facts,
        ClaimUser::from_pod(pod, context.now).as_ref(),
    )
}

/// Checks that the claim is bound. `user` is the pod that waits for it, if there is one.
pub(crate) fn check_bound<'f>(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    claim: &Claim,
    facts: &'f ClaimFacts,
    user: Option<&ClaimUser>,
) -> ChainResult<ClaimState<'f>> {
    let volume = &claim.spec.volume_name;
    if volume.is_empty() {
        return provisioning::check(chain, context, claim, facts, user);
    }
    let is_lost = claim.status.phase == "Lost"
        || (claim.status.is_bound() && matches!(facts.volume, Ok(None)));
    if is_lost {
        let message = format!(
            "the claim is Lost, or soon will be: its PersistentVolume {volume} has been deleted, or now belongs to another claim"
        );
        let advice = format!(
            "If the data still exists on the storage system, recreate the PersistentVolume {volume} with the same source and with this claim in its claimRef. Otherwise recreate the claim, which gets an empty volume."
        );
        let finding = Finding::error(NOT_BOUND, facts.full_name(), message, advice);
        return fail_link(
            LINK,
            finding.with_stall(Stall::new(Stage::Binding, None, context.now)),
        );
    }
    if !claim.status.is_bound() {
        return binding::diagnose_named_volume(chain, context, claim, facts);
    }
    chain.pass_link(LINK, format!("{} is bound to {volume}", facts.name));
    Ok(ClaimState::Bound)
}

fn missing_finding(facts: &ClaimFacts, is_ephemeral: bool) -> Finding {
    let namespace = quote(&facts.namespace);
    let fix = if is_ephemeral {
        Fix::with_command(
            "kube-controller-manager creates the claim of an ephemeral volume. To see why it has not:",
            format!("kubectl get events -n {namespace} --field-selector reason=FailedBinding"),
        )
    } else {
        Fix::with_command(
            "Create the claim in the pod's namespace, or change the pod to use an existing one:",
            format!("kubectl get pvc -n {namespace}"),
        )
    };
    Finding::error(
        NOT_BOUND,
        facts.full_name(),
        "the PersistentVolumeClaim does not exist",
        fix,
    )
}

fn check_single_pod_access(pod: &Pod, claim: &Claim, facts: &ClaimFacts) -> Option<Finding> {
    if claim.spec.access_modes != ["ReadWriteOncePod"] {
        return None;
    }
    let mut users = facts.users.iter().flatten();
    let holder = users.find(|user| user.is_active() && user.name != pod.metadata.name)?;
    // If both pods have bypassed the scheduler, the older one has the claim.
    if pod.is_scheduled() && holder.created_at > pod.metadata.creation_timestamp {
        return None;
    }
    let message = format!(
        "the claim {} is ReadWriteOncePod, and the pod {} on {} already uses it",
        facts.name, holder.name, holder.node
    );
    let fix = Fix::with_command(
        "Stop that pod, or give each pod its own claim. A Deployment with such a claim needs the strategy Recreate. To see the pod:",
        kubectl::command_by_name("get", "pod", &facts.namespace, &holder.name),
    );
    Some(Finding::error(
        "claim-in-use",
        format!("{}/{}", facts.namespace, holder.name),
        message,
        fix,
    ))
}
