//! The process's limit on open file descriptors, and the connection limits derived from it.

use rustix::process::{Resource, getrlimit};

/// The value to use if `RLIMIT_NOFILE` is unlimited or very large. It fits in a `usize` and in a
/// semaphore's permit count on every platform.
const MAX_LIMIT: u64 = 1 << 24;
/// The descriptor limit is divided into this many shares. Together, the limits for all kinds of
/// connection add up to less than half of these shares.
const SHARES: usize = 16;
const MIN_SHARE: usize = 4;

/// Returns the maximum number of file descriptors that the process may have open.
pub fn descriptor_limit() -> usize {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(MAX_LIMIT);
    limit.min(MAX_LIMIT) as usize
}

/// Returns the maximum number of connections of one kind that peers can make this process keep
/// open. The limit prevents one kind of connection from using up the descriptors that the rest of
/// the process needs.
pub fn connection_limit_per_kind() -> usize {
    (descriptor_limit() / SHARES).max(MIN_SHARE)
}
