//! Reads from a claim's status whether this node has to expand the volume, and builds the patches that
//! report the result. This module does no I/O.

use serde_json::{Value, json};

use crate::objects::{Condition, PersistentVolumeClaim, StorageSize};

const PENDING: &str = "NodeResizePending";
const IN_PROGRESS: &str = "NodeResizeInProgress";
const INFEASIBLE: &str = "NodeResizeInfeasible";
const ERROR_CONDITION: &str = "NodeResizeError";
const RESIZE_CONDITIONS: [&str; 4] = [
    "Resizing",
    "FileSystemResizePending",
    "ControllerResizeError",
    ERROR_CONDITION,
];
const NOT_REQUIRED_ANNOTATION: &str = "volume.kubernetes.io/node-expansion-not-required";

/// An expansion that this node has to perform.
#[derive(Debug, PartialEq)]
pub(super) struct Expansion {
    pub(super) size: StorageSize,
    pub(super) reporting: Reporting,
}

/// What the node writes to the claim's status.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Reporting {
    /// Its progress, its errors and the new capacity.
    Full,
    /// Only the new capacity. The claim has an older resizer, which does not know the other fields.
    Capacity,
    /// Nothing, because another node has already completed the resize of this shared volume.
    Nothing,
}

fn state(claim: &PersistentVolumeClaim) -> Option<&str> {
    claim
        .status
        .allocated_resource_statuses
        .get("storage")
        .map(String::as_str)
}

/// Returns whether the claim alone suggests an expansion, so that its volume is worth reading.
pub(super) fn may_be_due(claim: &PersistentVolumeClaim, size_on_node: Option<u64>) -> bool {
    find_expansion(claim, &claim.spec.resources.requests, size_on_node).is_some()
}

/// `volume_size` is the capacity of the claim's PersistentVolume.
pub(super) fn find_expansion(
    claim: &PersistentVolumeClaim,
    volume_size: &StorageSize,
    size_on_node: Option<u64>,
) -> Option<Expansion> {
    let status = &claim.status;
    let capacity = status.capacity.bytes()?;
    let allocated = Some(&status.allocated_resources).filter(|it| it.bytes().is_some());
    let is_shared = claim
        .spec
        .access_modes
        .iter()
        .any(|mode| mode == "ReadWriteMany")
        && !claim
            .metadata
            .annotations
            .contains_key(NOT_REQUIRED_ANNOTATION);
    let (size, reporting) = match (state(claim), allocated) {
        (Some(PENDING | IN_PROGRESS), _) => (allocated.unwrap_or(volume_size), Reporting::Full),
        (Some(_), _) => return None,
        (None, None) if volume_size.bytes() > Some(capacity) => (volume_size, Reporting::Capacity),
        (None, _) if is_shared && size_on_node.is_some_and(|size| size < capacity) => {
            (&status.capacity, Reporting::Nothing)
        }
        (None, _) => return None,
    };
    Some(Expansion {
        size: size.clone(),
        reporting,
    })
}

/// Returns the patch that marks the expansion as started. It is empty if that has been done.
pub(super) fn started(claim: &PersistentVolumeClaim) -> Vec<Value> {
    Vec::from_iter((state(claim) != Some(IN_PROGRESS)).then(|| set_state(IN_PROGRESS)))
}

pub(super) fn finished(claim: &PersistentVolumeClaim, size: &StorageSize) -> Vec<Value> {
    let mut patch =
        vec![json!({"op": "add", "path": "/status/capacity/storage", "value": size.storage})];
    if state(claim).is_some() {
        patch.push(json!({"op": "remove", "path": "/status/allocatedResourceStatuses/storage"}));
    }
    // Remove from the end, so that the other positions stay valid.
    for (index, condition) in claim.status.conditions.iter().enumerate().rev() {
        if RESIZE_CONDITIONS.contains(&condition.kind.as_str()) {
            patch.push(json!({"op": "remove", "path": format!("/status/conditions/{index}")}));
        }
    }
    patch
}

/// Returns the patch that reports an error. It is empty if the status already shows one.
pub(super) fn failed(
    claim: &PersistentVolumeClaim,
    size: &StorageSize,
    error: &str,
    is_infeasible: bool,
    now: &str,
) -> Vec<Value> {
    let conditions = &claim.status.conditions;
    let has_failed_before = Condition::find(conditions, ERROR_CONDITION).is_some();
    // The resizer starts on a changed request only after this size has been given up.
    let is_superseded = has_failed_before && claim.spec.resources.requests.bytes() != size.bytes();
    let mut patch = Vec::from_iter((is_infeasible || is_superseded).then(|| set_state(INFEASIBLE)));
    if !has_failed_before {
        if conditions.is_empty() {
            patch.push(json!({"op": "add", "path": "/status/conditions", "value": []}));
        }
        let message = format!("failed to expand pvc with {error}");
        let condition = json!({"type": ERROR_CONDITION, "status": "True", "lastTransitionTime": now, "message": message});
        patch.push(json!({"op": "add", "path": "/status/conditions/-", "value": condition}));
    }
    patch
}

fn set_state(state: &str) -> Value {
    json!({"op": "add", "path": "/status/allocatedResourceStatuses/storage", "value": state})
}
