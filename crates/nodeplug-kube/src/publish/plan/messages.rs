//! The inputs and outputs of the state machine.

use std::collections::BTreeSet;

use serde_json::Value;

use super::target::DriverEntry;

/// A unique ID of a proposal, chosen by the caller.
pub(in crate::publish) type ProposalId = u64;

/// A CSI driver's request to be published in the Node and the CSINode, with the data in `entry`.
#[derive(Debug, Clone)]
pub(in crate::publish) struct Proposal {
    pub(in crate::publish) id: ProposalId,
    pub(in crate::publish) name: String,
    pub(in crate::publish) entry: DriverEntry,
}

/// The result of a proposal.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(in crate::publish) enum Answer {
    /// The driver is in both the Node and the CSINode.
    Published,
    /// The driver cannot be published because of what it reports. The text is the reason.
    Refused(String),
    /// The driver is not at fault, and may propose again. The text is the reason for the delay.
    Waiting(String),
}

/// An action for the task that drives the state machine.
#[derive(Debug)]
pub(in crate::publish) enum Action {
    /// Send this request, and pass the [`Reply`] or the [`ApiError`](super::ApiError) to the state
    /// machine's `handle_reply`.
    Send(Request),
    /// Tell a driver the result of its proposal.
    Answer(ProposalId, Answer),
    /// Log this one-time warning. Persistent problems are in [`Status`] instead.
    Warn(String),
    /// Stop permanently, because a kubelet holds the node's Lease for `seconds_left` more seconds.
    YieldToKubelet { seconds_left: i64 },
}

/// A request to the API server.
#[derive(Debug, Clone)]
pub(in crate::publish) enum Request {
    /// Reads the node's Lease. The reply is [`Reply::Lease`].
    ReadLease,
    /// Reads the Node and the CSINode. The reply is [`Reply::Objects`]. A missing Node is an error.
    ReadObjects,
    /// Applies a JSON merge patch to the Node. The reply is [`Reply::Written`].
    PatchNode(Value, Mode),
    /// Replaces the CSINode, or creates it if the value has no resource version. The reply is
    /// [`Reply::Written`].
    PutCsiNode(Value, Mode),
}

impl Request {
    /// Returns the number of HTTP requests that this takes.
    pub(super) fn cost(&self) -> u32 {
        match self {
            Self::ReadObjects => 2,
            _ => 1,
        }
    }
}

/// Whether a write is real or a dry run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::publish) enum Mode {
    Write,
    /// The API server validates the request like a real write, but stores nothing.
    DryRun,
}

/// The result of a [`Request`] that succeeded.
#[derive(Debug)]
pub(in crate::publish) enum Reply {
    Lease {
        /// The number of seconds until the Lease expires, or `None` if it is not held.
        seconds_left: Option<i64>,
    },
    Objects {
        node: Value,
        /// `None` if the CSINode does not exist.
        csinode: Option<Value>,
        /// The CSI drivers that the host currently lists as pending or unreachable.
        expected_drivers: BTreeSet<String>,
    },
    /// The object that the API server returned for the write.
    Written(Value),
}

/// The publisher's current status.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(in crate::publish) struct Status {
    /// Whether a pass (one round of reconciliation) has ever succeeded.
    pub(in crate::publish) ready: bool,
    /// Why the last pass failed, if it did.
    pub(in crate::publish) outage: Option<String>,
    /// The problems that the last successful pass could not fix.
    pub(in crate::publish) warnings: Vec<String>,
}
