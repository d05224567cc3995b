//! Formats the results of a merge for an operator.

use nodeplug_util::text::printable;

use super::allocation_file::AllocationFile;
use crate::device::allocation_table::{Conflict, Merged};

/// The maximum number of conflicts or owners that a message lists.
const MAX_NAMED: usize = 5;

/// Logs the result of merging a restored held file. A conflict with such an older copy does not
/// block allocations, because this host has reassigned the device since the copy was written.
pub(super) fn warn_of_restored_copy(file: &AllocationFile, Merged { added, conflicts }: &Merged) {
    let path = printable(&file.path().to_string_lossy());
    if !added.is_empty() {
        tracing::warn!(
            "{path} has been merged with this host's allocations. The merge added allocations \
             for {}; release any of these owners that no longer runs",
            list_owners(added.iter())
        );
    }
    if !conflicts.is_empty() {
        let conflicts = list_conflicts(conflicts);
        tracing::warn!("{path} is outdated, so its conflicting entries are ignored: {conflicts}");
    }
}

pub(super) fn list_owners<'a>(owners: impl ExactSizeIterator<Item = &'a String>) -> String {
    printable(&list(owners.map(|owner| format!("{owner:?}")), ", "))
}

pub(super) fn list_conflicts(conflicts: &[Conflict]) -> String {
    printable(&list(conflicts.iter().map(Conflict::to_string), "; "))
}

/// Joins the first few items, followed by the number of those that are left out.
fn list(items: impl ExactSizeIterator<Item = String>, separator: &str) -> String {
    let unnamed = items.len().saturating_sub(MAX_NAMED);
    let mut named: Vec<_> = items.take(MAX_NAMED).collect();
    if unnamed > 0 {
        named.push(format!("and {unnamed} more"));
    }
    named.join(separator)
}
