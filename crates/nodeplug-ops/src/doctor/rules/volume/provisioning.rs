//! Explains why a claim has no volume yet: its class, its data source, its node or its provisioner.

use nodeplug_kube::migration::RemovedPlugin;
use nodeplug_util::spelling;

use super::binding;
use super::claim::{ClaimState, LINK, NOT_BOUND};
use super::controller::Awaited;
use crate::doctor::facts::objects::{Claim, Event, RETRY_SECONDS, StorageClass, seconds_since};
use crate::doctor::facts::{
    ClaimFacts, ClaimSource, ClaimUser, ControllerFacts, NO_PROVISIONER, NodeContext, Sidecar,
    Stage, migrated_plugin,
};
use crate::doctor::report::{Finding, Fix, Stall};
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link};
use crate::doctor::rules::{known_errors, kubectl};

/// The seconds allowed for a storage system to create a volume.
const PROVISIONING_SECONDS: i64 = 120;

pub(super) fn check<'f>(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    claim: &Claim,
    facts: &'f ClaimFacts,
    user: Option<&ClaimUser>,
) -> ChainResult<ClaimState<'f>> {
    let created = claim.metadata.creation_timestamp;
    // Without its class, a claim that waits for its first pod cannot be told from one that is stuck.
    if user.is_none() && !claim.class_name().is_empty() {
        chain.require(LINK, &facts.classes)?;
    }
    let Some((class, provisioner)) = facts.class().zip(facts.provisioner()) else {
        return diagnose_without_provisioner(
            chain,
            context,
            claim,
            facts,
            without_class_finding(claim, facts),
        );
    };

    let events = chain.events(&facts.events);
    let has_started = claim.selected_node().is_some()
        || events.iter().any(|it| it.reason.contains("Provisioning"));
    let mut since = created;
    if class.waits_for_first_consumer() {
        let attempts = events
            .iter()
            .filter(|it| it.reason.contains("Provisioning"));
        since = since
            .max(user.and_then(|user| user.created_at))
            .max(attempts.filter_map(Event::first_time).min());
        if !has_started && user.is_some_and(ClaimUser::is_active) {
            return fail_link(
                LINK,
                bypassed_scheduler_finding(facts, class).with_stall(
                    Stall::new(Stage::Binding, since, context.now).waiting_for("the scheduler"),
                ),
            );
        }
        let scheduler_message = user
            .and_then(|user| user.scheduler_message.as_deref())
            .unwrap_or_default();
        let lacks_volume = provisioner == NO_PROVISIONER
            && user.is_some()
            && scheduler_message.contains("available persistent volumes");
        if !has_started && !lacks_volume {
            let consumer = if user.is_some() {
                "the pod"
            } else {
                "a pod that uses it"
            };
            chain.pass_link(
                LINK,
                format!("{} will be bound once {consumer} is scheduled", facts.name),
            );
            return Ok(ClaimState::WaitsForFirstConsumer { provisioner });
        }
    }
    if provisioner == NO_PROVISIONER {
        return diagnose_without_provisioner(
            chain,
            context,
            claim,
            facts,
            no_volume_finding(claim, facts, class),
        );
    }

    let stall = Stall::new(Stage::Provisioning, since, context.now);
    let waited = seconds_since(since, context.now);
    let failure = Event::latest(events, Event::is_warning);
    let is_working = events.iter().any(|it| it.reason == "Provisioning");
    let allowed = if is_working {
        PROVISIONING_SECONDS
    } else {
        RETRY_SECONDS
    };
    let awaited = Awaited {
        facts: &facts.controller,
        driver: provisioner,
        sidecar: Sidecar::Provisioner,
        object: &facts.full_name(),
    };
    let is_broken = awaited.is_broken(context);
    if !is_broken
        && failure.is_none_or(|it| known_errors::is_transient(&it.message))
        && waited < allowed
    {
        return chain.stop_as_inconclusive(
            LINK,
            format!(
                "{} is new, and {provisioner} has not created its volume yet",
                facts.name
            ),
        );
    }

    let blocked = check_selected_node(claim, facts)
        .or_else(|| check_source(claim, facts))
        .or_else(|| {
            binding::find_near_miss(claim, facts, true).filter(|_| claim.spec.selector.is_some())
        });
    let finding = if let Some(finding) = blocked {
        finding
            .with_evidence(failure.map(|it| &it.message))
            .with_stall(stall)
    } else if let Some(failure) = failure.filter(|_| !is_broken) {
        let finding = Finding::error(
            NOT_BOUND,
            provisioner,
            format!(
                "{provisioner} failed to provision the volume of the claim {}",
                facts.full_name()
            ),
            "Fix the error that the provisioner reports above. The provisioner retries on its own.",
        );
        let finding = match removed_provisioner_advice(context, provisioner) {
            Some(advice) => Finding::error(
                NOT_BOUND,
                format!("StorageClass {}", class.metadata.name),
                finding.message,
                advice,
            )
            .with_evidence([&failure.message]),
            None => known_errors::explain(finding, &failure.message, &facts.namespace),
        };
        finding.with_stall(stall)
    } else {
        let symptom =
            unserved_finding(context, facts, class, provisioner, is_working).with_stall(stall);
        awaited
            .explain(chain, context, symptom)
            .with_evidence(failure.map(|it| &it.message))
    };
    fail_link(LINK, finding)
}

/// Explains a claim that can only get an existing volume. `fallback` applies if no volume comes close.
fn diagnose_without_provisioner<T>(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    claim: &Claim,
    facts: &ClaimFacts,
    fallback: Finding,
) -> ChainResult<T> {
    let created = claim.metadata.creation_timestamp;
    chain.ok_or_record_skipped(&facts.classes);
    chain.ok_or_record_skipped(&facts.unbound_volumes);
    let may_have_volume =
        facts.unbound_volumes.is_err() || !binding::matching_volumes(claim, facts).is_empty();
    if may_have_volume && seconds_since(created, context.now) < RETRY_SECONDS {
        return chain
            .stop_as_inconclusive(LINK, format!("{} is new, and is not bound yet", facts.name));
    }
    // If the claim's class is missing, that explains more than a volume of another class does.
    let lacks_class = !claim.class_name().is_empty() && facts.class().is_none();
    let has_volume_of_class = facts
        .unbound_volumes
        .iter()
        .flat_map(|it| it.iter())
        .any(|it| it.class_name() == claim.class_name());
    let finding = match binding::find_near_miss(claim, facts, false) {
        Some(near_miss) if has_volume_of_class || (!lacks_class && facts.class().is_some()) => {
            near_miss
        }
        Some(near_miss) => fallback.with_evidence([near_miss.message]),
        None => fallback,
    };
    fail_link(
        LINK,
        finding.with_stall(Stall::new(Stage::Binding, created, context.now)),
    )
}

fn without_class_finding(claim: &Claim, facts: &ClaimFacts) -> Finding {
    let (name, claim_name) = (claim.class_name(), facts.full_name());
    let classes = facts.classes.as_deref().unwrap_or_default();
    let list = "kubectl get storageclasses";
    if name.is_empty() {
        let (why, advice) = match classes.iter().find(|class| class.is_default()) {
            Some(class) => (
                format!(
                    "its storageClassName is \"\", which turns off the default class {}",
                    class.metadata.name
                ),
                "Create a matching PersistentVolume, or recreate the claim without storageClassName:",
            ),
            None if facts.classes.is_ok() => (
                "the cluster has no default StorageClass".into(),
                "Mark a StorageClass as the default, recreate the claim with a storageClassName, or create a matching PersistentVolume:",
            ),
            None => (
                "no default class was applied".into(),
                "Create a matching PersistentVolume, or recreate the claim with a storageClassName:",
            ),
        };
        let message =
            format!("the claim has no StorageClass, and no PersistentVolume matches it: {why}");
        return Finding::error(
            NOT_BOUND,
            claim_name,
            message,
            Fix::with_command(advice, list),
        );
    }

    let message = if facts.classes.is_ok() {
        let nearest = spelling::closest_match(
            name,
            classes.iter().map(|class| class.metadata.name.as_str()),
        );
        format!(
            "the StorageClass {name} does not exist, and no PersistentVolume matches the claim {claim_name}{}",
            spelling::did_you_mean(nearest)
        )
    } else {
        format!("the StorageClass {name} has not provided a volume for the claim {claim_name}")
    };
    let advice = "Create the StorageClass or a matching PersistentVolume, or recreate the claim with an existing class:";
    Finding::error(
        NOT_BOUND,
        format!("StorageClass {name}"),
        message,
        Fix::with_command(advice, list),
    )
}

fn no_volume_finding(claim: &Claim, facts: &ClaimFacts, class: &StorageClass) -> Finding {
    let name = &class.metadata.name;
    if let Some(volume) = binding::matching_volumes(claim, facts).first() {
        let affinity = volume
            .spec
            .required_affinity()
            .and_then(|it| it.first_unmet_requirement("", &Default::default()));
        let message = match affinity {
            Some(requirement) => format!(
                "the volume matches the claim {}, but needs a node with {requirement}, and the pod can run on no such node",
                facts.full_name()
            ),
            None => format!(
                "the volume matches the claim {}, but has not been bound to it",
                facts.full_name()
            ),
        };
        let fix = Fix::with_command(
            "Compare the volume's node affinity with the nodes' labels and taints. Each claim of a pod needs its own volume on the same node:",
            "kubectl get nodes --show-labels",
        );
        return Finding::error(
            NOT_BOUND,
            format!("PersistentVolume {}", volume.metadata.name),
            message,
            fix,
        );
    }
    Finding::error(
        NOT_BOUND,
        format!("StorageClass {name}"),
        format!(
            "the StorageClass {name} has no provisioner, and no free PersistentVolume matches the claim {}",
            facts.full_name()
        ),
        Fix::with_command(
            "Create a PersistentVolume with the claim's class, size and access mode. To list the existing ones:",
            "kubectl get pv",
        ),
    )
}

fn bypassed_scheduler_finding(facts: &ClaimFacts, class: &StorageClass) -> Finding {
    let message = format!(
        "the StorageClass {} uses WaitForFirstConsumer, which needs the scheduler, but the pod sets nodeName and bypasses it",
        class.metadata.name
    );
    Finding::error(
        NOT_BOUND,
        facts.full_name(),
        message,
        "Replace nodeName with a nodeSelector, in the pod or in its workload's template.",
    )
}

fn check_selected_node(claim: &Claim, facts: &ClaimFacts) -> Option<Finding> {
    let node = claim
        .selected_node()
        .filter(|_| matches!(facts.selected_node, Ok(None)))?;
    let message =
        format!("the claim's volume is to be created for the node {node}, which no longer exists");
    let command = kubectl::command("annotate", "pvc", &claim.metadata)
        + " volume.kubernetes.io/selected-node-";
    let fix = Fix::with_command(
        "Remove the annotation, so that the scheduler chooses another node:",
        command,
    );
    Some(Finding::error(NOT_BOUND, facts.full_name(), message, fix))
}

fn check_source(claim: &Claim, facts: &ClaimFacts) -> Option<Finding> {
    let source = claim.spec.data_source_ref.as_ref()?;
    let mut evidence = None;
    let (state, advice) = match &facts.source {
        Some(ClaimSource::Snapshot(snapshot)) => match snapshot
            .as_ref()
            .as_ref()
            .ok()?
            .as_ref()
            .map(|it| it.status.as_ref())
        {
            None => (
                "does not exist",
                "Create the snapshot in the claim's namespace, or recreate the claim with another source.",
            ),
            Some(None) => (
                "has not been picked up by any snapshot controller",
                "Install or start snapshot-controller, and the driver's csi-snapshotter sidecar.",
            ),
            Some(Some(status)) if status.ready_to_use => return None,
            Some(Some(status)) => {
                evidence = status.error.as_ref().map(|it| &it.message);
                (
                    "is not ready to use",
                    "Wait for the snapshot, or fix its error. The driver's csi-snapshotter sidecar takes it.",
                )
            }
        },
        Some(ClaimSource::Claim(source)) => match source.as_ref().as_ref().ok()? {
            None => (
                "does not exist",
                "Create the source in the claim's namespace, or recreate the claim with another source.",
            ),
            Some(source) if source.status.is_bound() => return None,
            Some(_) => (
                "is not bound",
                "Only a bound claim can be cloned. Start a pod that uses the source, or examine the source.",
            ),
        },
        None => (
            "is a kind of source that only a volume populator can copy",
            "Check that the populator for that kind is installed and running, and read its log.",
        ),
    };
    let namespace = source.namespace.as_ref().unwrap_or(&facts.namespace);
    let subject = format!("{} {namespace}/{}", source.kind, source.name);
    let message = format!(
        "the claim {} copies its data from the {subject}, which {state}",
        facts.full_name()
    );
    Some(Finding::error(NOT_BOUND, subject, message, advice).with_evidence(evidence))
}

fn removed_provisioner_advice(context: &NodeContext<'_>, provisioner: &str) -> Option<String> {
    let controller = context.installed.controller.as_ref().ok()?;
    let plugin = RemovedPlugin::ALL
        .iter()
        .find(|it| it.name() == provisioner && controller.has_removed(**it))?;
    Some(format!(
        "Kubernetes 1.{} removed this provisioner, so {}.",
        plugin.removed_in(),
        plugin.advice()
    ))
}

/// Returns the finding for a claim whose provisioner has reported no error.
fn unserved_finding(
    context: &NodeContext<'_>,
    facts: &ClaimFacts,
    class: &StorageClass,
    provisioner: &str,
    is_working: bool,
) -> Finding {
    let (class_name, claim) = (&class.metadata.name, facts.full_name());
    let describe = kubectl::command_by_name("describe", "pvc", &facts.namespace, &facts.name);
    if is_working {
        let message = format!(
            "{provisioner} has started to provision the volume of the claim {claim}, but has not finished"
        );
        let fix = Fix::with_command(
            "Check the log of the driver's controller, and the claim's events:",
            describe,
        );
        return Finding::error(NOT_BOUND, provisioner, message, fix).with_group_key("unfinished");
    }

    let known_drivers = context.csi_drivers();
    let is_unknown = !known_drivers.contains(provisioner)
        && !matches!(facts.controller, ControllerFacts::Found(_));
    if is_unknown && migrated_plugin(&class.provisioner).is_some() {
        let message = format!(
            "the StorageClass {class_name} has the provisioner {}, which is migrated to CSI, but {provisioner} is not installed, so the claim {claim} gets no volume",
            class.provisioner
        );
        return Finding::error(
            "migrated-without-driver",
            provisioner,
            message,
            format!("Install {provisioner}."),
        )
        .with_plugin(provisioner);
    }
    let nearest =
        spelling::closest_match(provisioner, known_drivers.iter().copied()).filter(|_| is_unknown);
    let hint = nearest
        .map(|name| format!(" (did you mean {name}?)"))
        .unwrap_or_default();
    let message = format!(
        "the StorageClass {class_name} uses the provisioner {provisioner}{hint}, but no provisioner of that name has reported on the claim {claim}"
    );
    let advice = "Check the provisioner's name, and that the driver's controller is running with its csi-provisioner sidecar:";
    Finding::error(
        NOT_BOUND,
        provisioner,
        message,
        Fix::with_command(advice, describe),
    )
}
