//! The writes that take both objects to a target, in the order in which they must be made.

use std::collections::{BTreeMap, VecDeque};

use serde_json::{Value, json};

use super::ApiError;
use super::csinode::{self, VolumeLimits};
use super::messages::{Mode, Request};
use super::node;
use super::objects::Objects;
use super::target::{DriverLabel, Target};

#[derive(Debug)]
enum Write {
    /// A merge patch.
    Node(Value),
    /// The whole object.
    CsiNode(Value),
    /// Asks whether this CSINode would be valid. While an old entry is in the way, only a create
    /// can ask that: the API server validates it before it finds that the object exists.
    ValidateCsiNode(Value),
}

/// A sequence of writes, or of dry runs. The first in the queue is the one in flight.
#[derive(Debug)]
pub(super) struct Writes {
    mode: Mode,
    queue: VecDeque<Write>,
    /// The target, for as long as the writes may have to be planned again for immutable limits.
    target: Option<Box<Target>>,
    added_labels: BTreeMap<String, String>,
}

impl Writes {
    /// What it takes to reach `target`. That is nothing if the objects show it already.
    pub(super) fn towards(target: &Target, objects: &Objects, mode: Mode) -> Self {
        Self {
            mode,
            queue: plan_writes(target, objects, mode, VolumeLimits::Mutable),
            target: Some(Box::new(target.clone())),
            added_labels: BTreeMap::new(),
        }
    }

    /// Dry runs that change nothing, and so show whether we may write at all.
    pub(super) fn try_access(objects: &Objects) -> Self {
        let mut queue = VecDeque::from([Write::Node(json!({}))]);
        if let Some(csinode) = &objects.csinode {
            queue.push_back(Write::CsiNode(csinode.clone()));
        }
        Self::dry_runs(queue)
    }

    /// A dry run that shows whether we may set one label.
    pub(super) fn try_label(label: &DriverLabel) -> Self {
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

    /// The request for the next write.
    pub(super) fn request(&self, objects: &Objects) -> Option<Request> {
        let request = match self.queue.front()? {
            Write::Node(patch) => Request::PatchNode(patch.clone(), self.mode),
            // An earlier write of this sequence may have changed the resource version.
            Write::CsiNode(csinode) => Request::PutCsiNode(
                csinode::replacing(objects.csinode.as_ref(), csinode),
                self.mode,
            ),
            Write::ValidateCsiNode(csinode) => {
                Request::PutCsiNode(csinode::replacing(None, csinode), Mode::DryRun)
            }
        };
        Some(request)
    }

    /// Takes the reply to [`request`](Self::request), and keeps `objects` in step with it.
    pub(super) fn handle_reply(
        &mut self,
        reply: Result<Value, ApiError>,
        objects: &mut Objects,
    ) -> Result<(), ApiError> {
        let Some(write) = self.queue.pop_front() else {
            return Ok(());
        };
        match (write, reply) {
            // "It exists already" means that it is valid.
            (Write::ValidateCsiNode(_), Ok(_) | Err(ApiError::Conflict)) => {}
            (Write::CsiNode(_), Err(ApiError::Rejected(reason)))
                if reason.contains("immutable") =>
            {
                // Nothing but this rejection tells whether the API server lets limits change.
                let Some(target) = self.target.take() else {
                    return Err(ApiError::Rejected(reason));
                };
                self.queue = plan_writes(&target, objects, self.mode, VolumeLimits::Immutable);
            }
            (_, Err(error)) => return Err(error),
            (_, Ok(_)) if self.mode == Mode::DryRun => {}
            (Write::Node(patch), Ok(written)) => {
                self.added_labels.extend(node::labels_set_by(&patch));
                objects.node = written;
            }
            (Write::CsiNode(_), Ok(written)) => objects.csinode = Some(written),
        }
        Ok(())
    }

    /// The labels that the writes have added since the last call.
    pub(super) fn take_added_labels(&mut self) -> BTreeMap<String, String> {
        std::mem::take(&mut self.added_labels)
    }
}

/// As with the kubelet, a driver reaches the Node first and leaves the CSINode first. So whoever
/// finds it in the CSINode finds its labels and its node ID too.
fn plan_writes(
    target: &Target,
    objects: &Objects,
    mode: Mode,
    limits: VolumeLimits,
) -> VecDeque<Write> {
    let mut queue = plan_csinode_writes(target, objects, mode, limits);
    if let Some(patch) = node::patch(&objects.node, objects.csinode.as_ref(), target) {
        if node::gains_driver_data(&objects.node, target) {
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
    limits: VolumeLimits,
) -> VecDeque<Write> {
    let present = objects.csinode.as_ref();
    let Some(wanted) = csinode::update(&objects.node, present, target) else {
        return VecDeque::new();
    };
    let Some(without_changed) = csinode::without_changed_entries(present, &wanted, limits) else {
        return VecDeque::from([Write::CsiNode(wanted)]);
    };
    // An entry is immutable, so it is removed and then added. The old one is not given up for one
    // that would be rejected. A dry run can go no further than that check.
    let mut queue = VecDeque::from([Write::ValidateCsiNode(wanted.clone())]);
    if mode == Mode::Write {
        queue.push_back(Write::CsiNode(without_changed));
        queue.push_back(Write::CsiNode(wanted));
    }
    queue
}
