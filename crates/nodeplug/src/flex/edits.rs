//! Changes in a driver's directory, and which of them are the driver's own doing.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::runtime::lock;

/// A change this soon after `init` may have been made by it.
const ECHO_WINDOW: Duration = Duration::from_secs(1);
const MAX_ECHOES_OF_A_FILE: u32 = 3;
/// For a driver that makes a file of a new name every time.
const MAX_ECHOES: u32 = 10;
const MAX_PATHS: usize = 64;

/// Sent for each change. The channel closes when the directory goes.
#[derive(Debug, Default)]
pub(super) struct Edits {
    pub(super) to_executable: u64,
    others: Mutex<HashSet<PathBuf>>,
}

impl Edits {
    pub(super) fn add_other(&self, path: PathBuf) {
        let mut others = lock(&self.others);
        if others.len() < MAX_PATHS {
            others.insert(path);
        }
    }

    /// The executable's version, and the other files that have changed since the last call.
    pub(super) fn take(&self) -> (u64, HashSet<PathBuf>) {
        (self.to_executable, std::mem::take(&mut lock(&self.others)))
    }
}

/// An `init` that writes beside its executable would set itself off for ever.
#[derive(Debug, Default)]
pub(super) struct Echoes {
    runs: u32,
    by_file: HashMap<PathBuf, u32>,
}

impl Echoes {
    /// Call this as `init` ends. It returns when another is due, or `None` if the directory is gone.
    pub(super) async fn next_change(
        &mut self,
        edits: &mut watch::Receiver<Edits>,
        version: u64,
    ) -> Option<()> {
        let window_ends = Instant::now() + ECHO_WINDOW;
        loop {
            edits.changed().await.ok()?;
            let (latest, files) = edits.borrow_and_update().take();
            if latest != version || Instant::now() > window_ends {
                *self = Self::default();
                return Some(());
            }
            let is_news = |file: &PathBuf| {
                self.by_file
                    .get(file)
                    .is_none_or(|&echoes| echoes < MAX_ECHOES_OF_A_FILE)
            };
            if self.runs < MAX_ECHOES && files.iter().any(is_news) {
                self.runs += 1;
                files
                    .into_iter()
                    .for_each(|file| *self.by_file.entry(file).or_default() += 1);
                return Some(());
            }
        }
    }
}
