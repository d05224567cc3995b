//! Keeps an `init` that writes into its own directory from setting itself off for ever.
//!
//! An event does not say who wrote a file. A change just after `init` may be the driver's own log,
//! or the last file of an installer. So such changes cause another `init`, but only a few times.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use tokio::time::Instant;

use super::edits::{DirectoryRemoved, Receiver};

/// A change this soon after `init` may have been made by it.
const OWN_WRITE_WINDOW: Duration = Duration::from_secs(1);
const MAX_RERUNS_FOR_A_FILE: u32 = 3;
/// The limit for a driver that makes a file of a new name every time.
const MAX_RERUNS: u32 = 10;

/// Counts the runs of `init` in a row that the driver may have caused itself.
#[derive(Debug, Default)]
pub(super) struct OwnWrites {
    reruns: u32,
    reruns_by_file: HashMap<PathBuf, u32>,
}

impl OwnWrites {
    /// Waits for a change that calls for another `init`. Call this as soon as `init` has ended,
    /// with the version of the executable that ran.
    pub(super) async fn next_real_change(
        &mut self,
        receiver: &mut Receiver,
        executable_version: u64,
    ) -> Result<(), DirectoryRemoved> {
        let window_end = Instant::now() + OWN_WRITE_WINDOW;
        loop {
            receiver.changed().await?;
            let edits = receiver.take();
            if edits.executable_version != executable_version || Instant::now() > window_end {
                // Somebody else made this change, so the counts start again.
                *self = Self::default();
                return Ok(());
            }
            if self.allows_rerun(&edits.other_files) {
                self.count_rerun(edits.other_files);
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
            reruns < MAX_RERUNS_FOR_A_FILE
        })
    }

    fn count_rerun(&mut self, files: HashSet<PathBuf>) {
        self.reruns += 1;
        for file in files {
            *self.reruns_by_file.entry(file).or_default() += 1;
        }
    }
}
