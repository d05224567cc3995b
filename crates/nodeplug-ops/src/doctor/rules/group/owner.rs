//! Checks that a workload can create its pods. A StatefulSet first creates each pod's claims.
//!
//! Code: `pods-not-created`.

use crate::doctor::facts::group::OwnerFacts;
use crate::doctor::facts::objects::{Event, POD_START_SECONDS, seconds_since};
use crate::doctor::facts::{NodeContext, Stage};
use crate::doctor::report::{Finding, Fix, Stall};
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link};
use crate::doctor::rules::{known_errors, kubectl};

const LINK: &str = "pods";
const CODE: &str = "pods-not-created";

pub(super) fn check(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    facts: &OwnerFacts,
) -> ChainResult {
    let OwnerFacts {
        kind,
        owner,
        events,
        ..
    } = facts;
    let condition = owner.replica_failure();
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

    // A Deployment repeats its ReplicaSet's error, and is the object that the user manages.
    let subject = match owner
        .metadata
        .controller()
        .filter(|it| it.kind == "Deployment")
    {
        Some(deployment) => format!(
            "Deployment {}/{}",
            owner.metadata.namespace, deployment.name
        ),
        None => format!("{kind} {}", owner.metadata.full_name()),
    };
    let failure = condition.map(|it| (&it.message, it.last_transition_time));
    let Some((error, since)) = failure.or(event.map(|it| (&it.message, it.first_time()))) else {
        let changes = owner
            .status
            .conditions
            .iter()
            .filter_map(|it| it.last_transition_time);
        let changed = changes
            .max()
            .max(owner.metadata.creation_timestamp)
            .max(last_success);
        if facts.is_creation_due {
            if seconds_since(changed, context.now) <= POD_START_SECONDS {
                return chain.stop_as_inconclusive(LINK, "its next pod has not been created yet");
            }
            let fix = Fix::with_command(
                "Check that kube-controller-manager is running, and read the workload's events:",
                kubectl::command("describe", &kind.lower_case(), &owner.metadata),
            );
            let finding = Finding::error(
                CODE,
                subject,
                "the workload is not creating its missing pods, and reports no error",
                fix,
            );
            return fail_link(
                LINK,
                finding.with_stall(Stall::new(Stage::PodCreation, None, context.now)),
            );
        }
        chain.pass_link(LINK, "the API server has accepted its pods");
        return Ok(());
    };
    let advice = if error.contains("quota") {
        "Raise the ResourceQuota that the error names, or request less. The controller retries on its own."
    } else {
        "Fix the error above. The controller retries on its own."
    };

    let finding = Finding::error(
        CODE,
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
