//! Formats lists of owners and of conflicts for messages.

use nodeplug_util::text::printable;

use crate::device::allocation_table::Conflict;

/// The maximum number of conflicts or owners that a message lists.
const MAX_NAMED: usize = 5;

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
