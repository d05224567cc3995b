//! Checks that a workload can create its pods. A StatefulSet first creates each pod's claims.
//!
//! Code: `pods-not-created`.

use crate::doctor::facts::group::OwnerFacts;
use crate::doctor::facts::objects::{Condition, Event};
use crate::doctor::facts::{NodeContext, Stage};
use crate::doctor::report::{Finding, Stall};
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link};
use crate::doctor::rules::known_errors;

const LINK: &str = "pods";

pub(super) fn check(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    facts: &OwnerFacts,
) -> ChainResult {
    let OwnerFacts {
        kind,
        owner,
        events,
    } = facts;
    let condition =
        Condition::find(&owner.status.conditions, "ReplicaFailure").filter(|it| it.is_true());
    let events = chain.events(events);
    let last_success = Event::latest_of(events, &["SuccessfulCreate"]).and_then(Event::time);
    let is_failure = |it: &&Event| {
        it.reason == "FailedCreate" && it.is_recent(context.now) && it.time() >= last_success
    };
    let event = events
        .iter()
        .filter(is_failure)
        .max_by_key(|it| it.time())
        .filter(|_| owner.lacks_pods(*kind));

    let failure = condition.map(|it| (&it.message, it.last_transition_time));
    let Some((error, since)) = failure.or(event.map(|it| (&it.message, it.first_time()))) else {
        chain.pass_link(LINK, "it has not failed to create a pod");
        return Ok(());
    };
    let advice = if error.contains("quota") {
        "Raise the ResourceQuota that the error names, or request less. The controller retries on its own."
    } else {
        "Fix what the error above refuses. The controller retries on its own."
    };
    let subject = format!("{kind} {}", owner.metadata.full_name());
    let finding = Finding::error(
        "pods-not-created",
        subject,
        "the API server refuses the workload's new pods or their claims",
        advice,
    );
    let finding = finding
        .with_evidence([error])
        .with_group_key(&known_errors::without_names(error));
    fail_link(
        LINK,
        finding.with_stall(Stall::new(Stage::PodCreation, since, context.now)),
    )
}
