//! The process's limit on open files.

use rustix::process::{Resource, getrlimit};

/// Stands in for no limit, or a huge one. It fits a `usize` and a semaphore on every platform.
const MAX_LIMIT: u64 = 1 << 24;

/// How many files the process may have open.
pub(crate) fn descriptor_limit() -> usize {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(MAX_LIMIT);
    limit.min(MAX_LIMIT) as usize
}
