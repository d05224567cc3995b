//! What one run of a driver leaves behind.

use std::process::ExitStatus;

/// The size limit of each of a driver's two streams, in bytes.
pub(super) const MAX_OUTPUT: usize = 1 << 20;

/// How a driver exited, and what it printed.
#[derive(Debug)]
pub(super) struct Output {
    pub(super) status: ExitStatus,
    /// It is cut at one byte over [`MAX_OUTPUT`], so that an excess shows.
    pub(super) stdout: Vec<u8>,
    /// If it was over [`MAX_OUTPUT`], it is cut at the end of a line.
    pub(super) stderr: Vec<u8>,
}
