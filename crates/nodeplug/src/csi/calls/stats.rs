//! How full a volume is.

use nodeplug_wire::proto::csi_volumes::NodeGetVolumeStatsResponse;
use nodeplug_wire::proto::csi_volumes::volume_usage::Unit;
use nodeplug_wire::text::printable;
use serde::{Deserialize, Serialize};

/// A driver's answer to `NodeGetVolumeStats`. The serialised form may gain keys.
///
/// ```
/// fn is_nearly_full(stats: &nodeplug::csi::Stats) -> bool {
///     stats.bytes().is_some_and(|bytes| bytes.used() > bytes.total() / 10 * 9)
/// }
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    bytes: Option<Usage>,
    inodes: Option<Usage>,
    problem: Option<String>,
}

/// How much there is of bytes or of inodes. See [`Stats`] for an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    total: u64,
    used: u64,
    available: u64,
}

impl Stats {
    pub(super) fn of(
        reply: NodeGetVolumeStatsResponse,
        redact: impl FnOnce(&str) -> String,
    ) -> Self {
        let count = |number| u64::try_from(number).unwrap_or(0);
        let usage_in = |unit| {
            let usage = reply.usage.iter().find(|usage| usage.unit() == unit)?;
            Some(Usage {
                total: count(usage.total),
                used: count(usage.used),
                available: count(usage.available),
            })
        };
        let problem = match &reply.volume_condition {
            Some(condition) if condition.abnormal => Some(redact(&condition.message)),
            _ => None,
        };

        Self {
            bytes: usage_in(Unit::Bytes),
            inodes: usage_in(Unit::Inodes),
            problem: problem.as_deref().map(printable),
        }
    }

    /// Its space. A block volume has only a total.
    pub fn bytes(&self) -> Option<Usage> {
        self.bytes
    }

    /// Its inodes.
    pub fn inodes(&self) -> Option<Usage> {
        self.inodes
    }

    /// What the driver says is wrong with the volume. It is safe to print.
    pub fn problem(&self) -> Option<&str> {
        self.problem.as_deref()
    }
}

impl Usage {
    /// How much there is in all.
    pub fn total(&self) -> u64 {
        self.total
    }

    /// How much is taken.
    pub fn used(&self) -> u64 {
        self.used
    }

    /// How much can still be taken.
    pub fn available(&self) -> u64 {
        self.available
    }
}
