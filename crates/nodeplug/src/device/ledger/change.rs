//! The changes that can be submitted to the ledger, and their outcomes.

use std::sync::Arc;

use crate::device::allocation::Allocation;
use crate::device::file_content::Stored;

/// A change to the allocations. It is written to the file first, and then applied to the inventory.
#[derive(Debug, Clone)]
pub(in crate::device) enum Change {
    /// An allocation whose devices have been reserved.
    Add(Arc<Stored>),
    Release {
        owner: String,
    },
}

impl Change {
    pub(super) fn is_release(&self) -> bool {
        matches!(self, Self::Release { .. })
    }
}

/// The outcome of a [`Change`].
#[derive(Debug)]
pub(in crate::device) enum Applied {
    Added,
    /// The allocation was not added, because a file that was merged in the meantime assigns its
    /// devices, or has an allocation for the same owner.
    Superseded,
    Released(Vec<Allocation>),
    /// A conflict or an unusable held file prevents allocations. The message describes it.
    Refused(String),
}
