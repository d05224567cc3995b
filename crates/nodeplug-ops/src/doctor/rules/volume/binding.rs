//! Explains why a claim is not bound to an existing PersistentVolume, by the rules of Kubernetes'
//! PersistentVolume controller.

use super::claim::{LINK, NOT_BOUND};
use crate::doctor::facts::objects::{Claim, Event, PersistentVolume, RETRY_SECONDS, seconds_since};
use crate::doctor::facts::{ClaimFacts, NodeContext, Stage};
use crate::doctor::report::{Finding, Fix, Stall};
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link};
use crate::doctor::rules::kubectl;

/// A reason why a volume cannot be bound to a claim.
struct Mismatch {
    /// Continues a sentence that starts with the volume's name.
    text: String,
    /// `None` if the claim or the volume has to be recreated.
    fix: Option<Fix>,
}

/// Explains a claim that names its volume in `spec.volumeName`, but is not bound.
pub(super) fn diagnose_named_volume<T>(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    claim: &Claim,
    facts: &ClaimFacts,
) -> ChainResult<T> {
    let name = &claim.spec.volume_name;
    let warning =
        Event::latest(chain.events(&facts.events), Event::is_warning).map(|it| &it.message);
    let mismatch = facts
        .known_volume()
        .and_then(|volume| mismatches(claim, volume).into_iter().next());
    let is_new = seconds_since(claim.metadata.creation_timestamp, context.now) < RETRY_SECONDS;
    let describe = kubectl::command_by_name("describe", "pv", "", name);

    let finding = match (&facts.volume, mismatch) {
        (_, Some(mismatch)) => mismatch_finding(facts, name, mismatch),
        (Ok(None), _) => Finding::error(
            NOT_BOUND,
            facts.full_name(),
            format!("the claim refers to the PersistentVolume {name}, which does not exist"),
            Fix::with_command(
                "Create that PersistentVolume, or recreate the claim without volumeName. To list the existing ones:",
                "kubectl get pv",
            ),
        ),
        // The controller resyncs every claim every 15 seconds, and may need two rounds.
        _ if is_new && warning.is_none() => {
            return chain.stop_as_inconclusive(
                LINK,
                format!("{} is new, and is not bound to {name} yet", facts.name),
            );
        }
        _ => Finding::error(
            NOT_BOUND,
            facts.full_name(),
            format!("the claim refers to the PersistentVolume {name}, but is not bound to it"),
            Fix::with_command(
                "Check that kube-controller-manager is running, and compare the volume with the claim:",
                describe,
            ),
        ),
    };
    let stall = Stall::new(
        Stage::Binding,
        claim.metadata.creation_timestamp,
        context.now,
    );
    fail_link(LINK, finding.with_evidence(warning).with_stall(stall))
}

/// Returns the finding for the unbound volume that was most probably meant for the claim, but does
/// not match it. With `needs_reference`, the volume must name the claim or have its labels.
pub(super) fn find_near_miss(
    claim: &Claim,
    facts: &ClaimFacts,
    needs_reference: bool,
) -> Option<Finding> {
    let is_meant_for_claim = |volume: &PersistentVolume| {
        volume
            .spec
            .claim_ref
            .as_ref()
            .is_some_and(|it| it.name == facts.name && it.namespace == facts.namespace)
            || claim
                .spec
                .selector
                .as_ref()
                .is_some_and(|it| it.matches(&volume.metadata.labels))
    };
    let volumes = facts
        .unbound_volumes
        .iter()
        .flat_map(|volumes| volumes.iter());
    let (volume, mut mismatches) = volumes
        .filter(|volume| !needs_reference || is_meant_for_claim(volume))
        .map(|volume| (volume, mismatches(claim, volume)))
        .min_by_key(|(volume, mismatches)| {
            (
                !mismatches.is_empty(),
                !is_meant_for_claim(volume),
                mismatches.len(),
            )
        })?;
    if mismatches.is_empty() || (mismatches.len() > 2 && !is_meant_for_claim(volume)) {
        return None;
    }
    let first = mismatches.remove(0);
    let others = mismatches.iter().map(|it| format!("it also {}", it.text));
    Some(mismatch_finding(facts, &volume.metadata.name, first).with_evidence(others))
}

/// Returns the volumes that the claim could be bound to, if their node affinity allows it.
pub(super) fn matching_volumes<'f>(
    claim: &Claim,
    facts: &'f ClaimFacts,
) -> Vec<&'f PersistentVolume> {
    let volumes = facts
        .unbound_volumes
        .iter()
        .flat_map(|volumes| volumes.iter());
    volumes
        .filter(|volume| mismatches(claim, volume).is_empty())
        .collect()
}

fn mismatch_finding(facts: &ClaimFacts, volume: &str, mismatch: Mismatch) -> Finding {
    let message = format!(
        "the claim {} cannot be bound to the PersistentVolume {volume}, which {}",
        facts.full_name(),
        mismatch.text
    );
    let fix = mismatch.fix.unwrap_or_else(|| {
        Fix::with_command(
            "Recreate the claim so that it matches the volume, or create another PersistentVolume. To see the volume:",
            kubectl::command_by_name("describe", "pv", "", volume),
        )
    });
    Finding::error(
        NOT_BOUND,
        format!("PersistentVolume {volume}"),
        message,
        fix,
    )
}

fn mismatches(claim: &Claim, volume: &PersistentVolume) -> Vec<Mismatch> {
    let (wanted, spec) = (&claim.spec, &volume.spec);
    let mut texts = Vec::new();
    if volume.metadata.is_being_deleted() {
        texts.push("is being deleted".to_owned());
    }
    let is_reserved_for_claim = spec.claim_ref.as_ref().is_some_and(|it| {
        it.name == claim.metadata.name && it.namespace == claim.metadata.namespace
    });
    // The controller ignores the class and the selector for a volume that is reserved for the claim.
    if !is_reserved_for_claim && volume.class_name() != claim.class_name() {
        texts.push(format!(
            "has the class {:?}, while the claim has {:?}",
            volume.class_name(),
            claim.class_name()
        ));
    }
    if spec
        .capacity
        .bytes()
        .zip(wanted.resources.requests.bytes())
        .is_some_and(|(has, needs)| has < needs)
    {
        texts.push(format!(
            "has {}, while the claim requests {}",
            spec.capacity, wanted.resources.requests
        ));
    }
    if let Some(mode) = wanted
        .access_modes
        .iter()
        .find(|mode| !spec.access_modes.contains(mode))
    {
        texts.push(format!("does not have the access mode {mode}"));
    }
    if spec.is_block() != (wanted.volume_mode == "Block") {
        texts.push(format!(
            "has the volumeMode {}, while the claim has {}",
            spec.volume_mode, wanted.volume_mode
        ));
    }
    if spec.volume_attributes_class_name != wanted.volume_attributes_class_name {
        texts.push(format!(
            "has the VolumeAttributesClass {:?}, while the claim has {:?}",
            spec.volume_attributes_class_name, wanted.volume_attributes_class_name
        ));
    }
    let uses_selector = !is_reserved_for_claim && wanted.volume_name.is_empty();
    if uses_selector
        && wanted
            .selector
            .as_ref()
            .is_some_and(|it| !it.matches(&volume.metadata.labels))
    {
        texts.push("does not have the labels in the claim's selector".to_owned());
    }
    let others = texts.into_iter().map(|text| Mismatch { text, fix: None });
    other_claim(claim, volume)
        .into_iter()
        .chain(others)
        .collect()
}

/// Returns a mismatch if the volume belongs to another claim, which may have had the same name.
fn other_claim(claim: &Claim, volume: &PersistentVolume) -> Option<Mismatch> {
    let (owner, metadata) = (volume.spec.claim_ref.as_ref()?, &claim.metadata);
    let has_same_name = owner.name == metadata.name && owner.namespace == metadata.namespace;
    if has_same_name && (owner.uid.is_empty() || owner.uid == metadata.uid) {
        return None;
    }
    let owner = format!("{}/{}", owner.namespace, owner.name);
    if volume.status.is_bound() || volume.status.phase == "Available" {
        let text = format!("belongs to the claim {owner}");
        let advice = "A PersistentVolume has only one claim. Use that claim, or create a second PersistentVolume.";
        return Some(Mismatch {
            text,
            fix: Some(advice.into()),
        });
    }
    let fix = Fix::with_command(
        "If this claim should get the deleted claim's data, first make sure that the volume's reclaim policy is Retain. Then remove its claimRef:",
        kubectl::command_by_name("patch", "pv", "", &volume.metadata.name)
            + r#" -p '{"spec": {"claimRef": null}}'"#,
    );
    let text = format!(
        "is {}, and still refers to the deleted claim {owner}",
        volume.status.phase
    );
    Some(Mismatch {
        text,
        fix: Some(fix),
    })
}
