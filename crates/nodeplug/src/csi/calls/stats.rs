//! The usage statistics of a volume.

use nodeplug_util::text::printable;
use nodeplug_wire::proto::csi::NodeGetVolumeStatsResponse;
use nodeplug_wire::proto::csi::volume_usage::Unit;
use serde::{Deserialize, Serialize};

/// A driver's response to `NodeGetVolumeStats`. The serialised form may gain keys.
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

/// The total, used and available amount of bytes or inodes. See [`Stats`] for an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    total: u64,
    used: u64,
    available: u64,
}

impl Stats {
    pub(super) fn from_reply(
        reply: NodeGetVolumeStatsResponse,
        redact: impl FnOnce(&str) -> String,
    ) -> Self {
        let non_negative = |number| u64::try_from(number).unwrap_or(0);
        let usage_in = |unit| {
            let usage = reply.usage.iter().find(|usage| usage.unit() == unit)?;
            Some(Usage {
                total: non_negative(usage.total),
                used: non_negative(usage.used),
                available: non_negative(usage.available),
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

    /// Returns the usage in bytes. A block volume has only a total.
    pub fn bytes(&self) -> Option<Usage> {
        self.bytes
    }

    /// Returns the usage in inodes.
    pub fn inodes(&self) -> Option<Usage> {
        self.inodes
    }

    /// Returns the driver's message if the driver reports an abnormal volume condition. The message
    /// is safe to print.
    pub fn problem(&self) -> Option<&str> {
        self.problem.as_deref()
    }
}

impl Usage {
    /// Returns the total amount.
    pub fn total(&self) -> u64 {
        self.total
    }

    /// Returns the amount in use.
    pub fn used(&self) -> u64 {
        self.used
    }

    /// Returns the amount that is still available.
    pub fn available(&self) -> u64 {
        self.available
    }
}
