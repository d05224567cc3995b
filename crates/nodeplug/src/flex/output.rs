//! The exit status and output of one run of a driver.

use std::process::ExitStatus;

/// The size limit for each of a driver's two output streams, in bytes.
pub(super) const MAX_OUTPUT: usize = 1 << 20;

/// How a driver exited, and what it printed.
#[derive(Debug)]
pub(super) struct Output {
    pub(super) status: ExitStatus,
    /// Truncated at one byte over [`MAX_OUTPUT`], so that exceeding the limit can be detected.
    pub(super) stdout: Vec<u8>,
    /// Truncated at the end of a line if it exceeded [`MAX_OUTPUT`].
    pub(super) stderr: Vec<u8>,
}
