//! Makes a watched directory again when it has been removed, so that plugins can come back.
#![expect(
    clippy::disallowed_methods,
    reason = "a scan runs on a thread for the disk"
)]

use std::path::PathBuf;
use std::time::Duration;

use nodeplug_wire::disk;
use tokio::time::Instant;

/// Whoever removed a root may be about to put another in its place.
const REMAKE_DELAY: Duration = Duration::from_millis(500);
/// A root that could not be made needs somebody's help, which takes a while.
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// The roots that the last scan did not find, and when to make them.
#[derive(Debug)]
pub(super) struct MissingRoots {
    missing: Vec<PathBuf>,
    make_at: Option<Instant>,
    /// Why one could not be made. It is kept until every root is back.
    error: Option<String>,
}

impl MissingRoots {
    /// The roots that are missing at the start are made at once.
    pub(super) fn new(now: Instant) -> Self {
        Self {
            missing: Vec::new(),
            make_at: Some(now),
            error: None,
        }
    }

    /// When [`make_if_due`](Self::make_if_due) next has work.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.make_at
    }

    pub(super) fn warning(&self) -> Option<String> {
        self.error.clone()
    }

    pub(super) fn make_if_due(&mut self, roots: &[PathBuf], now: Instant) {
        let is_due = self.make_at.is_some_and(|make_at| make_at <= now);
        if !is_due {
            return;
        }
        self.make_at = None;

        for root in roots {
            if root.is_dir() {
                continue;
            }
            let shown = root.display();
            if let Err(error) = disk::create_dir_all(root) {
                self.error = Some(format!(
                    "cannot make {shown}, so no plugin is found there: {error}"
                ));
            } else if self.missing.contains(root) {
                tracing::warn!("{shown} was missing, and has been made again");
            }
        }
    }

    /// Takes the roots that a scan has not found.
    pub(super) fn on_scanned(&mut self, missing: &[PathBuf], now: Instant) {
        self.missing = missing.to_vec();
        if missing.is_empty() {
            self.make_at = None;
            self.error = None;
        } else if self.make_at.is_none() {
            let delay = match self.error {
                Some(_) => RETRY_DELAY,
                None => REMAKE_DELAY,
            };
            self.make_at = Some(now + delay);
        }
    }
}
