//! The changes that can be submitted to the ledger, and their outcomes.

use std::sync::Arc;

use crate::device::allocation::Allocation;
use crate::device::file_content::StoredAllocation;

/// A change to the allocations. It is written to the file first, and then applied to the inventory.
#[derive(Debug, Clone)]
pub(in crate::device) enum Change {
    /// An allocation whose devices have been reserved.
    Add(Arc<StoredAllocation>),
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
pub(in crate::device) enum Outcome {
    Added,
    /// The allocation was not added. A file that was merged in the meantime either assigns the same
    /// devices, or has an allocation for the same owner.
    Superseded,
    Released(Vec<Allocation>),
    /// Allocations are refused, because the allocation file conflicts with the inventory or a held
    /// file (the host's own copy of its allocations) is unusable. The message says which.
    Refused(String),
}
