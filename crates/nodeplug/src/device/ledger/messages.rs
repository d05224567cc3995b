//! Formats lists of owners and of conflicts for messages.

use nodeplug_util::text::printable;

use crate::device::allocation_table::Conflict;

/// The maximum number of conflicts or owners that a message lists.
const MAX_LISTED: usize = 5;

pub(super) fn list_owners<'a>(owners: impl ExactSizeIterator<Item = &'a String>) -> String {
    printable(&join_truncated(
        owners.map(|owner| format!("{owner:?}")),
        ", ",
    ))
}

pub(super) fn list_conflicts(conflicts: &[Conflict]) -> String {
    printable(&join_truncated(
        conflicts.iter().map(Conflict::to_string),
        "; ",
    ))
}

/// Joins the first few items, followed by the number of those that are left out.
fn join_truncated(items: impl ExactSizeIterator<Item = String>, separator: &str) -> String {
    let omitted_count = items.len().saturating_sub(MAX_LISTED);
    let mut listed: Vec<_> = items.take(MAX_LISTED).collect();
    if omitted_count > 0 {
        listed.push(format!("and {omitted_count} more"));
    }
    listed.join(separator)
}
