//! The process's limit on open files.

use rustix::process::{Resource, getrlimit};

/// Stands in for no limit, or a huge one. It fits a `usize` and a semaphore on every platform.
const MAX_LIMIT: u64 = 1 << 24;
/// The kinds of connection take under half of the limit together.
const SHARES: usize = 16;
const SMALLEST_SHARE: usize = 4;

/// How many files the process may have open.
pub fn descriptor_limit() -> usize {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(MAX_LIMIT);
    limit.min(MAX_LIMIT) as usize
}

/// How many connections of one kind a peer may make us hold, so that no kind can starve the others.
pub fn connection_share() -> usize {
    (descriptor_limit() / SHARES).max(SMALLEST_SHARE)
}
