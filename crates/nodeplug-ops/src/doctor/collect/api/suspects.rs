//! Sorts the objects that may be stuck by their symptom, and chooses which of them to examine.

use std::collections::{BTreeMap, HashSet};

use k8s_openapi::jiff::Timestamp;

use crate::doctor::facts::group::{MemberKind, MemberName, Symptom};
use crate::doctor::facts::objects::{
    Claim, Condition, Event, Metadata, OwnerKind, PersistentVolume, Pod, PodOwner, RETRY_SECONDS,
    StorageClass, VolumeAttachment, seconds_since,
};
use crate::doctor::facts::{ClaimUser, PodStage, Stage};
use crate::doctor::rules::known_errors;

/// How many objects with one symptom are examined, if there are too many to examine them all.
const SAMPLE_SIZE: usize = 10;
/// The reasons of the events that [`warned_object`] uses.
pub(crate) const SUSPICIOUS_EVENTS: [&str; 3] =
    ["FailedMount", "VolumeConditionAbnormal", "FailedCreate"];

#[derive(Default)]
pub(super) struct Suspects(BTreeMap<Symptom, Objects>);

#[derive(Default)]
struct Objects {
    since: Option<Timestamp>,
    names: Vec<MemberName>,
}

/// The objects that have one symptom.
pub(super) struct Selection {
    pub(super) symptom: Symptom,
    pub(super) since: Option<Timestamp>,
    pub(super) chosen: Vec<MemberName>,
    pub(super) others: Vec<MemberName>,
}

impl Suspects {
    fn add(
        &mut self,
        name: MemberName,
        stage: Option<Stage>,
        details: &str,
        since: Option<Timestamp>,
    ) {
        let details = format!("{} {} {details}", name.kubectl_kind(), name.namespace);
        let objects = self.0.entry(Symptom { stage, details }).or_default();
        objects.since = [objects.since, since].into_iter().flatten().min();
        objects.names.push(name);
    }

    /// Adds an object that shows no symptom, but that the user has asked about.
    pub(super) fn add_unsuspected(&mut self, name: MemberName) {
        self.add(name, None, "", None);
    }

    /// Adds a pod that the user has asked about through its claim.
    pub(super) fn add_user(&mut self, namespace: &str, user: &ClaimUser) {
        let name = MemberName::new(MemberKind::Pod, namespace, &user.name);
        self.add(
            name,
            user.overdue.map(|it| it.stage),
            "",
            user.overdue.and_then(|it| it.since),
        );
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Adds the pod if it may be stuck, and returns whether it has.
    pub(super) fn add_pod(&mut self, pod: &Pod, now: Timestamp) -> bool {
        let (stage, since) = match PodStage::of(pod, now).filter(|it| it.is_overdue(pod, now)) {
            Some(current) => (current.stage, current.since),
            None if !pod.has_terminated() && pod.unhealthy_devices().next().is_some() => {
                (Stage::Use, None)
            }
            // The node controller marks the pods of a node that is down as not ready, while their
            // containers keep their last status.
            None if is_unready_with_ready_containers(pod) => {
                let name = name_of(MemberKind::Pod, &pod.metadata);
                self.add(name, Some(Stage::Use), &pod.spec.node_name, None);
                return true;
            }
            None => return false,
        };
        let owner = pod.metadata.controller().map_or("", |owner| &owner.name);
        let reason = pod
            .container_statuses()
            .find_map(|it| it.waiting_reason())
            .or(pod.scheduler_message());
        let details = format!(
            "{owner} {}",
            known_errors::without_names(reason.unwrap_or_default())
        );
        self.add(
            name_of(MemberKind::Pod, &pod.metadata),
            Some(stage),
            &details,
            since,
        );
        true
    }

    pub(super) fn add_claim(&mut self, claim: &Claim, classes: &[StorageClass], now: Timestamp) {
        let metadata = &claim.metadata;
        let class = classes
            .iter()
            .find(|class| class.metadata.name == claim.class_name());
        // Until the scheduler has chosen a node, such a claim is stuck only if its pod is.
        let waits_for_pod = class.is_some_and(StorageClass::waits_for_first_consumer)
            && claim.selected_node().is_none()
            && claim.spec.volume_name.is_empty();
        let (stage, since) = if metadata.is_being_deleted() {
            (Stage::Deletion, metadata.deletion_timestamp)
        } else if claim.is_being_resized() || claim.is_being_modified() {
            (Stage::Resize, None)
        } else if !claim.status.is_bound() && !waits_for_pod {
            (Stage::Binding, metadata.creation_timestamp)
        } else {
            return;
        };
        let conditions = claim.status.conditions.iter().map(|it| it.kind.as_str());
        let details = Vec::from_iter(conditions.chain([claim.class_name()])).join(" ");
        if since.is_none() || seconds_since(since, now) > RETRY_SECONDS {
            self.add(
                name_of(MemberKind::Claim, metadata),
                Some(stage),
                &details,
                since,
            );
        }
    }

    pub(super) fn add_volume(&mut self, volume: &PersistentVolume, now: Timestamp) {
        let since = volume
            .metadata
            .deletion_timestamp
            .or(volume.status.last_phase_transition_time);
        if volume.should_be_deleted()
            && (since.is_none() || seconds_since(since, now) > RETRY_SECONDS)
        {
            let details = format!("{} {}", volume.class_name(), volume.status.phase);
            self.add(
                name_of(MemberKind::Volume, &volume.metadata),
                Some(Stage::Deletion),
                &details,
                since,
            );
        }
    }

    pub(super) fn add_attachment(&mut self, attachment: &VolumeAttachment, now: Timestamp) {
        let since = attachment.metadata.deletion_timestamp;
        if seconds_since(since, now) > RETRY_SECONDS {
            let name = name_of(MemberKind::Attachment, &attachment.metadata);
            self.add(name, Some(Stage::Detach), &attachment.spec.attacher, since);
        }
    }

    pub(super) fn add_claim_without_volume(&mut self, claim: MemberName) {
        self.add(claim, Some(Stage::Binding), "lost", None);
    }

    pub(super) fn add_owner(&mut self, kind: OwnerKind, owner: &PodOwner) {
        if owner.replica_failure().is_some() || owner.pod_count_if_creation_is_due(kind).is_some() {
            let name = name_of(MemberKind::Owner(kind), &owner.metadata);
            self.add(name, Some(Stage::PodCreation), "", None);
        }
    }

    /// Adds the [`warned_object`] of an event.
    pub(super) fn add_warned(&mut self, name: MemberName, event: &Event) {
        self.add(name, None, &event.reason, None);
    }

    /// Chooses at most `budget` objects. Each symptom gets one before any gets a second, and the
    /// symptoms that have lasted longest come first.
    pub(super) fn select(self, mut budget: usize) -> Vec<Selection> {
        let mut symptoms = Vec::from_iter(self.0);
        symptoms.sort_by_key(|(symptom, objects)| (symptom.stage.is_none(), objects.since));
        // An object that is stuck may also have an event.
        let mut seen = HashSet::new();
        let mut selections = Vec::from_iter(symptoms.into_iter().map(|(symptom, mut objects)| {
            objects.names.retain(|name| seen.insert(name.clone()));
            objects.names.sort_by(|a, b| b.cmp(a));
            Selection {
                symptom,
                since: objects.since,
                chosen: Vec::new(),
                others: objects.names,
            }
        }));

        let total: usize = selections.iter().map(|it| it.others.len()).sum();
        let rounds = if total > budget { SAMPLE_SIZE } else { total };
        for _ in 0..rounds {
            for selection in selections
                .iter_mut()
                .filter(|it| !it.others.is_empty())
                .take(budget)
            {
                selection.chosen.extend(selection.others.pop());
                budget -= 1;
            }
        }
        for selection in &mut selections {
            selection.others.reverse();
        }
        selections
    }
}

/// Returns the object of a recent warning that the object's own status does not show.
pub(super) fn warned_object(event: &Event, now: Timestamp) -> Option<MemberName> {
    let object = &event.involved_object;
    let kind = match (object.kind.as_str(), event.reason.as_str()) {
        _ if !event.is_recent(now) || known_errors::is_transient(&event.message) => return None,
        ("Pod", "FailedMount" | "VolumeConditionAbnormal") => MemberKind::Pod,
        ("PersistentVolumeClaim", "VolumeConditionAbnormal") => MemberKind::Claim,
        (kind, "FailedCreate") => MemberKind::Owner(OwnerKind::from_name(kind)?),
        _ => return None,
    };
    Some(MemberName::new(kind, &object.namespace, &object.name))
}

pub(super) fn name_of(kind: MemberKind, object: &Metadata) -> MemberName {
    MemberName::new(kind, &object.namespace, &object.name)
}

fn is_unready_with_ready_containers(pod: &Pod) -> bool {
    let is_unready =
        Condition::find(&pod.status.conditions, "Ready").is_some_and(|it| !it.is_true());
    let statuses = &pod.status.container_statuses;
    pod.status.phase == "Running" && is_unready && statuses.iter().all(|it| it.ready)
}
