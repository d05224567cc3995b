//! Checks a PersistentVolume after its claim has been deleted, or its own deletion was requested.
//!
//! Code: `volume-not-deleted`.

use crate::doctor::facts::group::PersistentVolumeFacts;
use crate::doctor::facts::objects::{Event, RETRY_SECONDS, seconds_since};
use crate::doctor::facts::{ControllerFacts, NodeContext, Sidecar, Stage, driver_of};
use crate::doctor::report::{Finding, Fix, Stall};
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link};
use crate::doctor::rules::volume::controller::Awaited;
use crate::doctor::rules::volume::other_node;
use crate::doctor::rules::{known_errors, kubectl};
use crate::doctor::shell::quote;

const LINK: &str = "phase";
const CODE: &str = "volume-not-deleted";
/// The seconds allowed for a storage system to detach and delete a volume.
const DELETION_SECONDS: i64 = 120;

pub(super) fn check(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    facts: &PersistentVolumeFacts,
) -> ChainResult {
    let volume = &facts.volume;
    let (name, phase) = (&volume.metadata.name, volume.status.phase.as_str());
    if !volume.should_be_deleted() {
        chain.pass_link(LINK, match phase {
            "Released" => "Released, and retained. No new claim can be bound to it until its claimRef is removed",
            _ => phase,
        });
        return Ok(());
    }

    let since = volume
        .metadata
        .deletion_timestamp
        .or(volume.status.last_phase_transition_time);
    let waited = since.map_or(i64::MAX, |_| seconds_since(since, context.now));
    let stall = Stall::new(Stage::Deletion, since, context.now);
    let state = if volume.metadata.is_being_deleted() {
        "stuck Terminating"
    } else {
        phase
    };
    let subject = format!("PersistentVolume {name}");
    let allowed = if volume.status.is_bound() {
        RETRY_SECONDS
    } else {
        DELETION_SECONDS
    };
    let event = Event::latest(chain.events(&facts.events), Event::is_warning).map(|it| &it.message);
    // The provisioner fails at first, until the volume has been detached.
    let has_lasting_error = facts.attachments.is_empty()
        && waited >= RETRY_SECONDS
        && event.is_some_and(|it| !it.contains("attached") && !known_errors::is_transient(it));
    if waited < allowed && !has_lasting_error {
        return chain.stop_as_inconclusive(LINK, "the volume is being deleted");
    }

    if let Some(claim) = facts.bound_claim().filter(|_| volume.status.is_bound()) {
        let message = format!(
            "the volume is {state}, because it is still bound to the claim {}",
            claim.metadata.full_name()
        );
        let advice = match volume.spec.persistent_volume_reclaim_policy.as_str() {
            "Retain" => {
                "The volume keeps working until the claim is deleted. To finish the deletion, which retains the data, delete the claim and its pods."
            }
            _ => {
                "The volume keeps working until the claim is deleted. Deleting the claim then deletes the data, unless you first set the volume's reclaim policy to Retain."
            }
        };
        return fail_link(
            LINK,
            Finding::error(CODE, subject, message, advice).with_stall(stall),
        );
    }
    if let Some(attachment) = facts.attachments.first() {
        if attachment.metadata.is_being_deleted() {
            return other_node::diagnose_detach(
                chain,
                context,
                attachment,
                &ControllerFacts::NotRead,
            );
        }
        let node = &attachment.spec.node_name;
        let message = format!("the volume is {state}, because it is still attached to {node}");
        let fix = Fix::with_command(
            "A volume is detached once the kubelet has unmounted it. Examine that node:",
            format!("nodeplug doctor --node {}", quote(node)),
        );
        return fail_link(
            LINK,
            Finding::error(CODE, subject, message, fix).with_stall(stall),
        );
    }

    let driver = driver_of(volume).unwrap_or("its volume plugin");
    let stall = stall.waiting_for("the provisioner");
    if let Some(error) = event.or(Some(&volume.status.message).filter(|it| !it.is_empty())) {
        let advice = "Fix the error above. Or delete the data on the storage system yourself, and then delete the PersistentVolume.";
        let finding = Finding::error(
            CODE,
            driver,
            format!("the volume {name} is {state}: {driver} fails to delete its data"),
            advice,
        );
        return fail_link(
            LINK,
            known_errors::explain(finding, error, "default").with_stall(stall),
        );
    }

    if !volume.metadata.is_being_deleted()
        && !volume
            .metadata
            .annotations
            .contains_key("pv.kubernetes.io/provisioned-by")
    {
        let message = "the volume is Released and has the reclaim policy Delete, but no provisioner deletes a volume that it has not created";
        let fix = Fix::with_command(
            "If you no longer need the data, delete it on the storage system. Then delete the object:",
            kubectl::command("delete", "pv", &volume.metadata),
        );
        return fail_link(
            LINK,
            Finding::error(CODE, subject, message, fix).with_stall(stall),
        );
    }
    let message = format!("the volume {name} is {state}, and {driver} has not deleted it");
    let advice = "Check that the driver's controller is running. If you remove the volume's finalizers yourself, its data stays on the storage system.";
    let finalizers = volume
        .metadata
        .finalizers
        .iter()
        .map(|it| format!("it has the finalizer {it}"));
    let symptom = Finding::error(CODE, driver, message, advice)
        .with_evidence(finalizers)
        .with_stall(stall);
    let awaited = Awaited {
        facts: &facts.controller,
        driver,
        sidecar: Sidecar::Provisioner,
        object: name,
    };
    fail_link(LINK, awaited.explain(chain, context, symptom))
}
