//! Checks a PersistentVolumeClaim: whether it is bound, and if not, what should have provided its
//! volume.
//!
//! Code: `claim-not-bound`.

use nodeplug_util::spelling;

use crate::doctor::facts::objects::{Claim, Event, Pod, StorageClass, seconds_between};
use crate::doctor::facts::{ClaimFacts, NodeContext};
use crate::doctor::report::Finding;
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link};
use crate::doctor::rules::kubectl;
use crate::doctor::shell::quote;

const LINK: &str = "claim";
/// The seconds allowed for a new claim to be bound. The PersistentVolume controller resyncs every
/// claim every 15 seconds, and may need two rounds.
const BIND_DELAY_SECONDS: i64 = 30;

/// The states in which a claim is not the problem.
pub(crate) enum ClaimState<'a> {
    Bound,
    /// The claim is not bound yet. `provisioner` will create its volume once the pod is scheduled.
    WaitsForFirstConsumer {
        provisioner: &'a str,
    },
}

pub(crate) fn check<'f>(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &Pod,
    facts: &'f ClaimFacts,
) -> ChainResult<ClaimState<'f>> {
    let name = &facts.name;
    let namespace = &pod.metadata.namespace;
    let Some(claim) = chain.require(LINK, &facts.claim)? else {
        let finding = Finding::error(
            "claim-not-bound",
            format!("{namespace}/{name}"),
            "the PersistentVolumeClaim does not exist",
            "Create the claim, or change the pod to use an existing one:",
        );
        return fail_link(
            LINK,
            finding.with_command(format!("kubectl get pvc -n {}", quote(namespace))),
        );
    };

    let volume = &claim.spec.volume_name;
    if claim.status.phase == "Bound" {
        chain.pass_link(LINK, format!("{name} is bound to {volume}"));
        return Ok(ClaimState::Bound);
    }

    let events = chain
        .ok_or_record_skipped(&facts.events)
        .map(Vec::as_slice)
        .unwrap_or_default();
    if !volume.is_empty() {
        let mismatch = Event::latest(events, Event::is_warning).map(|event| &event.message);
        let created = claim.metadata.creation_timestamp;
        let is_new =
            created.is_some_and(|time| seconds_between(time, context.now) < BIND_DELAY_SECONDS);
        if is_new && mismatch.is_none() && matches!(facts.volume, Ok(Some(_))) {
            return chain.stop_as_inconclusive(
                LINK,
                format!("{name} is new, and is not bound to {volume} yet"),
            );
        }

        let why = match &facts.volume {
            Ok(None) => "does not exist",
            _ => "does not match the claim, or is bound to another claim",
        };
        let finding = not_bound_finding(
            claim,
            format!("the claim refers to the PersistentVolume {volume}, which {why}"),
            "Create or correct that PersistentVolume:",
        );
        return fail_link(
            LINK,
            finding
                .with_command(format!("kubectl describe pv {}", quote(volume)))
                .with_evidence(mismatch),
        );
    }

    let class = find_class(chain, claim, facts)?;
    let is_provisioning = events
        .iter()
        .any(|event| event.reason.contains("Provisioning"));
    let has_no_volume_to_bind = pod
        .scheduler_message()
        .is_some_and(|message| message.contains("available persistent volumes"));
    if class.waits_for_first_consumer()
        && !is_provisioning
        && !pod.is_scheduled()
        && !has_no_volume_to_bind
    {
        chain.pass_link(
            LINK,
            format!("{name} will be bound once the pod is scheduled"),
        );
        return Ok(ClaimState::WaitsForFirstConsumer {
            provisioner: &class.provisioner,
        });
    }
    fail_link(
        LINK,
        not_provisioned_finding(context, pod, claim, class, events),
    )
}

/// Returns the claim's StorageClass. Fails if the claim names none, or if the class does not exist
/// or cannot be read.
fn find_class<'f>(
    chain: &mut Chain<'_>,
    claim: &Claim,
    facts: &'f ClaimFacts,
) -> ChainResult<&'f StorageClass> {
    let name = &claim.spec.storage_class_name;
    let fail_without_class = |message: String| {
        let advice = "Create a matching PersistentVolume, or recreate the claim with an existing \
                      StorageClass:";
        fail_link(
            LINK,
            not_bound_finding(claim, message, advice)
                .with_command("kubectl get storageclasses".into()),
        )
    };
    if name.is_empty() {
        return fail_without_class(
            "the claim has no StorageClass, and no PersistentVolume matches it".into(),
        );
    }
    let Some(classes) = chain.ok_or_record_skipped(&facts.classes) else {
        return fail_without_class(format!(
            "the StorageClass {name} has not provided a volume for the claim"
        ));
    };

    match classes.iter().find(|class| class.metadata.name == *name) {
        Some(class) => Ok(class),
        None => {
            let nearest = spelling::closest_match(
                name,
                classes.iter().map(|class| class.metadata.name.as_str()),
            );
            fail_without_class(format!(
                "the StorageClass {name} does not exist, and no PersistentVolume matches the \
                 claim{}",
                spelling::did_you_mean(nearest)
            ))
        }
    }
}

fn not_provisioned_finding(
    context: &NodeContext<'_>,
    pod: &Pod,
    claim: &Claim,
    class: &StorageClass,
    events: &[Event],
) -> Finding {
    let (class_name, provisioner) = (&class.metadata.name, &class.provisioner);
    let describe_command = kubectl::command("describe", "pvc", &claim.metadata);

    if let Some(failure) = Event::latest(events, Event::is_warning) {
        let finding = not_bound_finding(
            claim,
            format!("{provisioner} failed to provision the claim's volume"),
            "Fix the error that the provisioner reports above. The provisioner retries on its own.",
        );
        return finding.with_evidence([&failure.message]);
    }
    if class.waits_for_first_consumer() && pod.is_scheduled() {
        let message = format!(
            "the StorageClass {class_name} uses WaitForFirstConsumer, which needs the scheduler, \
             but the pod sets nodeName and bypasses it"
        );
        return not_bound_finding(
            claim,
            message,
            "Recreate the pod with a nodeSelector instead of nodeName.",
        );
    }
    if provisioner == "kubernetes.io/no-provisioner" {
        let message = format!(
            "the StorageClass {class_name} has no provisioner, and no PersistentVolume matches \
             the claim"
        );
        return not_bound_finding(
            claim,
            message,
            "Create a PersistentVolume with the claim's class, size and access mode. To list the \
             existing ones:",
        )
        .with_command("kubectl get pv".into());
    }
    if events.iter().any(|event| event.reason == "Provisioning") {
        let message = format!(
            "{provisioner} has started to provision the claim's volume, but has not finished"
        );
        return not_bound_finding(
            claim,
            message,
            "If the claim stays Pending, check the log of the driver's controller.",
        )
        .with_command(describe_command);
    }

    let known_drivers = context.csi_drivers();
    let nearest = spelling::closest_match(provisioner, known_drivers.iter().copied())
        .filter(|_| !known_drivers.contains(provisioner.as_str()));
    let message = format!(
        "the StorageClass {class_name} uses the provisioner {provisioner}, but no provisioner of \
         that name has picked up the claim{}",
        spelling::did_you_mean(nearest)
    );
    not_bound_finding(
        claim,
        message,
        "Check the provisioner's name, and that the driver's controller is running with its \
         csi-provisioner sidecar:",
    )
    .with_command(describe_command)
}

fn not_bound_finding(claim: &Claim, message: String, advice: &str) -> Finding {
    Finding::error(
        "claim-not-bound",
        claim.metadata.full_name(),
        message,
        advice,
    )
}
