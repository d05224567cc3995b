//! The snapshot, which is the only input of the rules.

use std::collections::HashSet;
use std::fmt::Display;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::group::GroupFacts;
use super::{InstalledPlugins, NodeFacts, PodFacts};

/// Everything that one examination has collected.
pub(crate) struct Snapshot {
    /// The time of the collection, by the API server's clock if it is known. The rules never read
    /// a clock, so the same snapshot always produces the same report.
    pub(crate) now: Timestamp,
    pub(crate) installed: InstalledPlugins,
    pub(crate) scope: Scope,
    /// What the collector could not examine. A fact of type [`ReadResult`] is not listed here,
    /// because it stores its own failure.
    pub(crate) unread: Vec<UnreadFact>,
}

/// What the user asked about, with the facts about it.
pub(crate) enum Scope {
    /// A pod and its node. For an unscheduled pod, this is the node that matches it most closely.
    Pod { pod: Box<PodFacts>, node: NodeFacts },
    /// A node, and the pods on it that may be stuck.
    Node {
        node: NodeFacts,
        pods: Vec<PodFacts>,
    },
    /// The plugins that have a socket or an executable on a node. Their pods are not known.
    Host { node: NodeFacts },
    /// Several pods, claims and volumes.
    Group(GroupFacts),
    /// Every node of a cluster, and its stuck pods, claims and volumes.
    Cluster {
        nodes: Vec<NodeFacts>,
        /// The UIDs of the DaemonSets whose pods were listed. `nodes` contains no other pods.
        listed_daemonsets: HashSet<String>,
        group: GroupFacts,
    },
}

/// A fact, or the reason why it is unavailable.
pub(crate) type ReadResult<T> = Result<T, ReadFailure>;

/// A failure to read something from the API server.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("cannot read {what}: {reason}")]
pub(crate) struct ReadFailure {
    pub(crate) what: String,
    pub(crate) reason: String,
}

/// Something that a collector could not examine. The report lists it as skipped.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct UnreadFact {
    pub(crate) what: String,
    pub(crate) reason: String,
    /// Whether the report is inconclusive without this fact.
    pub(crate) is_required: bool,
}

impl UnreadFact {
    pub(crate) fn optional(what: impl Display, reason: impl Display) -> Self {
        Self {
            what: what.to_string(),
            reason: reason.to_string(),
            is_required: false,
        }
    }

    pub(crate) fn required(what: impl Display, reason: impl Display) -> Self {
        Self {
            is_required: true,
            ..Self::optional(what, reason)
        }
    }
}
