//! What goes into the state machine, and what comes out.

use std::collections::BTreeSet;

use serde_json::Value;

use super::objects::Objects;
use super::target::Entry;

/// Tells a proposal from every other. The caller chooses it.
pub(in crate::publish) type ProposalId = u64;

/// A driver's wish for an entry.
#[derive(Debug, Clone)]
pub(in crate::publish) struct Proposal {
    pub(in crate::publish) id: ProposalId,
    pub(in crate::publish) name: String,
    pub(in crate::publish) entry: Entry,
}

/// What became of a proposal.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(in crate::publish) enum Answer {
    /// Both objects show the driver.
    Published,
    /// The driver is at fault, for this reason.
    Refused(String),
    /// Something else is, and the driver may propose again.
    Waiting(String),
}

/// Work for the task around the machine.
#[derive(Debug)]
pub(in crate::publish) enum Action {
    /// Send this, and pass on the [`Reply`] or the [`ApiError`](super::ApiError).
    Send(Request),
    /// Tell a driver what became of its proposal.
    Answer(ProposalId, Answer),
    /// Log this. What lasts is in [`Status`] instead.
    Warn(String),
    /// Stop for good, since a kubelet holds the node's Lease for this much longer.
    YieldToKubelet { seconds_left: i64 },
}

/// A request to the API server.
#[derive(Debug, Clone)]
pub(in crate::publish) enum Request {
    /// Ends in [`Reply::Lease`].
    ReadLease,
    /// Ends in [`Reply::Objects`]. A missing Node is an error.
    ReadObjects,
    /// A JSON merge patch. Ends in [`Reply::Written`].
    PatchNode(Value, Mode),
    /// Replaces the CSINode, or creates it if this has no resource version. Ends in
    /// [`Reply::Written`].
    PutCsiNode(Value, Mode),
}

impl Request {
    /// How many requests it takes in HTTP.
    pub(super) fn cost(&self) -> u32 {
        match self {
            Self::ReadObjects => 2,
            _ => 1,
        }
    }
}

/// Whether a write is to be stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::publish) enum Mode {
    Write,
    /// The API server checks it as it would a write, and stores nothing.
    DryRun,
}

/// The result of a [`Request`] that succeeded.
#[derive(Debug)]
pub(in crate::publish) enum Reply {
    Lease {
        /// `None` if nobody holds it.
        seconds_left: Option<i64>,
    },
    Objects {
        objects: Objects,
        /// The CSI drivers whose sockets the host now has as pending or unreachable.
        expected_drivers: BTreeSet<String>,
    },
    /// The object as the API server has it after the write.
    Written(Value),
}

/// How publishing goes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(in crate::publish) struct Status {
    /// Whether a pass has ever succeeded.
    pub(in crate::publish) ready: bool,
    /// Why the last pass failed, if it did.
    pub(in crate::publish) outage: Option<String>,
    /// What the last successful pass could not put right.
    pub(in crate::publish) warnings: Vec<String>,
}
