//! Plans the ordered sequence of writes that makes the Node and the CSINode match a target.

use std::collections::{BTreeMap, VecDeque};

use serde_json::{Value, json};

use super::ApiError;
use super::csinode::{self, LimitMutability};
use super::messages::{Mode, Request};
use super::node;
use super::objects::Objects;
use super::target::{DriverLabel, Target};
use crate::api::ErrorKind;

#[derive(Debug)]
enum Write {
    /// A merge patch for the Node.
    Node(Value),
    /// The complete new CSINode.
    CsiNode(Value),
    /// A dry run that checks whether this CSINode is valid. It is sent as a create, because an
    /// update that changes an immutable entry is always rejected. The API server validates a create
    /// before it notices that the object already exists.
    ValidateCsiNode(Value),
}

/// A sequence of writes or of dry runs. The first one in the queue is in flight.
#[derive(Debug)]
pub(super) struct Writes {
    mode: Mode,
    queue: VecDeque<Write>,
    /// The target, kept in case the writes must be planned again because volume limits turn out to
    /// be immutable.
    target: Option<Box<Target>>,
    added_labels: BTreeMap<String, String>,
}

impl Writes {
    /// Plans the writes that make `objects` match `target`. There are none if they already match.
    pub(super) fn to_reach(target: &Target, objects: &Objects, mode: Mode) -> Self {
        Self {
            mode,
            queue: plan_writes(target, objects, mode, LimitMutability::Mutable),
            target: Some(Box::new(target.clone())),
            added_labels: BTreeMap::new(),
        }
    }

    /// Plans dry runs that change nothing, to test whether the publisher may write at all.
    pub(super) fn access_check(objects: &Objects) -> Self {
        let mut queue = VecDeque::from([Write::Node(json!({}))]);
        if let Some(csinode) = &objects.csinode {
            queue.push_back(Write::CsiNode(csinode.clone()));
        }
        Self::dry_runs(queue)
    }

    /// Plans a dry run that tests whether the publisher may set one label.
    pub(super) fn label_check(label: &DriverLabel) -> Self {
        let patch = json!({"metadata": {"labels": {&label.key: label.value}}});
        Self::dry_runs(VecDeque::from([Write::Node(patch)]))
    }

    fn dry_runs(queue: VecDeque<Write>) -> Self {
        Self {
            mode: Mode::DryRun,
            queue,
            target: None,
            added_labels: BTreeMap::new(),
        }
    }

    pub(super) fn is_done(&self) -> bool {
        self.queue.is_empty()
    }

    /// Returns the request for the next write.
    pub(super) fn next_request(&self, objects: &Objects) -> Option<Request> {
        let request = match self.queue.front()? {
            Write::Node(patch) => Request::PatchNode(patch.clone(), self.mode),
            // An earlier write of this sequence may have changed the resource version.
            Write::CsiNode(csinode) => Request::PutCsiNode(
                csinode::with_resource_version(objects.csinode.as_ref(), csinode),
                self.mode,
            ),
            Write::ValidateCsiNode(csinode) => {
                Request::PutCsiNode(csinode::with_resource_version(None, csinode), Mode::DryRun)
            }
        };
        Some(request)
    }

    /// Handles the reply to [`next_request`](Self::next_request), and updates `objects` with the
    /// result.
    pub(super) fn handle_reply(
        &mut self,
        reply: Result<Value, ApiError>,
        objects: &mut Objects,
    ) -> Result<(), ApiError> {
        let Some(write) = self.queue.pop_front() else {
            return Ok(());
        };
        match (write, reply) {
            // An "already exists" conflict means that the object passed validation.
            (Write::ValidateCsiNode(_), Err(error)) if error.kind() == ErrorKind::Conflict => {}
            (Write::ValidateCsiNode(_), Ok(_)) => {}
            (Write::CsiNode(_), Err(error))
                if error.kind() == ErrorKind::Rejected && error.message().contains("immutable") =>
            {
                // The writes were planned on the assumption that a volume limit can be updated in
                // place. This rejection is the only way to learn that the API server does not allow
                // that. Plan them again, this time removing the entry and adding it back.
                let Some(target) = self.target.take() else {
                    return Err(error);
                };
                self.queue = plan_writes(&target, objects, self.mode, LimitMutability::Immutable);
            }
            (_, Err(error)) => return Err(error),
            (_, Ok(_)) if self.mode == Mode::DryRun => {}
            (Write::Node(patch), Ok(written)) => {
                self.added_labels.extend(node::labels_set_by(&patch));
                objects.set_node(&written)?;
            }
            (Write::CsiNode(_), Ok(written)) => objects.csinode = Some(written),
        }
        Ok(())
    }

    /// Returns the labels that the writes have added since the last call.
    pub(super) fn take_added_labels(&mut self) -> BTreeMap<String, String> {
        std::mem::take(&mut self.added_labels)
    }
}

/// Orders the writes as the kubelet does: a driver is added to the Node first, and removed from the
/// CSINode first. A reader that finds a driver in the CSINode therefore also finds its labels and
/// its node ID on the Node.
fn plan_writes(
    target: &Target,
    objects: &Objects,
    mode: Mode,
    limits: LimitMutability,
) -> VecDeque<Write> {
    let mut queue = plan_csinode_writes(target, objects, mode, limits);
    if let Some(patch) = node::compute_patch(&objects.node, objects.csinode.as_ref(), target) {
        if node::needs_label_or_node_id_write(&objects.node, target) {
            queue.push_front(Write::Node(patch));
        } else {
            queue.push_back(Write::Node(patch));
        }
    }
    queue
}

fn plan_csinode_writes(
    target: &Target,
    objects: &Objects,
    mode: Mode,
    limits: LimitMutability,
) -> VecDeque<Write> {
    let current = objects.csinode.as_ref();
    let Some(desired) = csinode::compute_update(&objects.node, current, target) else {
        return VecDeque::new();
    };
    let Some(without_changed_entries) = csinode::without_changed_entries(current, &desired, limits)
    else {
        return VecDeque::from([Write::CsiNode(desired)]);
    };
    // An entry is immutable, so it must be removed and then added again. Validate the new entry
    // first, so that the old one is not removed for a replacement that would be rejected. A dry run
    // stops after the validation.
    let mut queue = VecDeque::from([Write::ValidateCsiNode(desired.clone())]);
    if mode == Mode::Write {
        queue.push_back(Write::CsiNode(without_changed_entries));
        queue.push_back(Write::CsiNode(desired));
    }
    queue
}
