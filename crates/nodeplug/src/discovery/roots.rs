//! Re-creates a watched directory after it has been removed, so that plugins can register again.
#![expect(clippy::disallowed_methods, reason = "a scan runs on a disk thread")]

use std::path::PathBuf;
use std::time::Duration;

use nodeplug_util::disk;
use tokio::time::Instant;

/// How long to wait before re-creating a root (a watched directory). The process that removed it
/// may be about to put another directory in its place.
const RECREATE_DELAY: Duration = Duration::from_millis(500);
/// How long to wait after a root could not be created. An operator has to fix the cause, so
/// retrying sooner is pointless.
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// The roots that the last scan did not find, and when to create them.
#[derive(Debug)]
pub(super) struct MissingRoots {
    missing: Vec<PathBuf>,
    create_at: Option<Instant>,
    /// Why a root could not be created. The error is kept until every root exists again.
    error: Option<String>,
}

impl MissingRoots {
    /// Roots that are missing at startup are created immediately.
    pub(super) fn new(now: Instant) -> Self {
        Self {
            missing: Vec::new(),
            create_at: Some(now),
            error: None,
        }
    }

    /// Returns when [`create_if_due`](Self::create_if_due) next has work to do.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.create_at
    }

    pub(super) fn warning(&self) -> Option<String> {
        self.error.clone()
    }

    pub(super) fn create_if_due(&mut self, roots: &[PathBuf], now: Instant) {
        let is_due = self.create_at.is_some_and(|create_at| create_at <= now);
        if !is_due {
            return;
        }
        self.create_at = None;

        for root in roots {
            if root.is_dir() {
                continue;
            }
            let shown = root.display();
            if let Err(error) = disk::create_dir_all(root) {
                self.error = Some(format!(
                    "cannot create {shown}, so no plugin is found there: {error}"
                ));
            } else if self.missing.contains(root) {
                tracing::warn!("{shown} was missing, and has been re-created");
            }
        }
    }

    /// Records the roots that a scan did not find, and schedules their creation.
    pub(super) fn record_missing(&mut self, missing: &[PathBuf], now: Instant) {
        self.missing = missing.to_vec();
        if missing.is_empty() {
            self.create_at = None;
            self.error = None;
        } else if self.create_at.is_none() {
            let delay = match self.error {
                Some(_) => RETRY_DELAY,
                None => RECREATE_DELAY,
            };
            self.create_at = Some(now + delay);
        }
    }
}
