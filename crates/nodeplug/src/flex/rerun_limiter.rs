//! Stops an `init` that writes into its own directory from triggering itself in an endless loop.
//!
//! A file system event does not identify the writer. A change just after `init` may be the driver
//! writing its own log, or an installer writing its last file. A change at that time therefore
//! triggers another `init`, but only a few times in a row.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use tokio::time::Instant;

use super::changes::{DirectoryRemoved, Receiver};

/// A change this soon after `init` may have been made by `init` itself.
const OWN_WRITE_WINDOW: Duration = Duration::from_secs(1);
const MAX_RERUNS_PER_FILE: u32 = 3;
/// The overall limit, for a driver that creates a file with a new name every time.
const MAX_RERUNS: u32 = 10;

/// Counts the consecutive runs of `init` that the driver may have triggered itself.
#[derive(Debug, Default)]
pub(super) struct RerunLimiter {
    reruns: u32,
    reruns_by_file: HashMap<PathBuf, u32>,
}

impl RerunLimiter {
    /// Waits for a change that requires another `init`. Call this as soon as `init` has ended, with
    /// the version of the executable that ran.
    pub(super) async fn wait_until_rerun_needed(
        &mut self,
        receiver: &mut Receiver,
        executable_version: u64,
    ) -> Result<(), DirectoryRemoved> {
        let window_end = Instant::now() + OWN_WRITE_WINDOW;
        loop {
            receiver.changed().await?;
            let changes = receiver.take();
            if changes.executable_version != executable_version || Instant::now() > window_end {
                // This change did not come from `init`, so reset the counts.
                *self = Self::default();
                return Ok(());
            }
            if self.allows_rerun(&changes.other_files) {
                self.count_rerun(changes.other_files);
                return Ok(());
            }
        }
    }

    fn allows_rerun(&self, files: &HashSet<PathBuf>) -> bool {
        if self.reruns >= MAX_RERUNS {
            return false;
        }
        files.iter().any(|file| {
            let reruns = self.reruns_by_file.get(file).copied().unwrap_or(0);
            reruns < MAX_RERUNS_PER_FILE
        })
    }

    fn count_rerun(&mut self, files: HashSet<PathBuf>) {
        self.reruns += 1;
        for file in files {
            *self.reruns_by_file.entry(file).or_default() += 1;
        }
    }
}
