//! The state shared by the readers and the writers of one registry.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;

use super::first_scan::{FirstScan, WriterId};
use super::log::Log;
use super::snapshot::{Change, Snapshot};
use super::statistics::Statistics;
use super::table::Table;
use crate::discovery::Scan;
use crate::runtime::lock;

/// How many changes are buffered. A subscriber that falls further behind gets a new snapshot.
const CHANGE_BUFFER_CAPACITY: usize = 1024;

/// The registry's contents, and the channel that broadcasts changes to them.
///
/// A writer sends each change while it holds the lock. So changes arrive in order, and a reader
/// that subscribes under the lock receives exactly the changes that came after its snapshot.
#[derive(Debug)]
pub(super) struct Shared {
    contents: Mutex<Contents>,
    changes: broadcast::Sender<Arc<Change>>,
    /// Cancelled when the writer that owns the registry is dropped.
    pub(super) stopped: CancellationToken,
}

impl Shared {
    pub(super) fn new() -> Self {
        Self {
            contents: Mutex::default(),
            changes: broadcast::Sender::new(CHANGE_BUFFER_CAPACITY),
            stopped: CancellationToken::new(),
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Contents> {
        lock(&self.contents)
    }

    pub(super) fn subscribe(&self) -> broadcast::Receiver<Arc<Change>> {
        self.changes.subscribe()
    }

    /// Sends a change. The change is built only if there is a subscriber.
    pub(super) fn send(&self, make_change: impl FnOnce() -> Change) {
        if self.changes.receiver_count() > 0 {
            // This fails if the last subscriber has just been dropped.
            let _ = self.changes.send(Arc::new(make_change()));
        }
    }
}

/// Everything that the registry's lock protects.
#[derive(Debug, Default)]
pub(super) struct Contents {
    pub(super) table: Table,
    pub(super) first_scan: FirstScan,
    pub(super) log: Log,
    pub(super) last_scans: BTreeMap<WriterId, Scan>,
    pub(super) kubelet_socket_warnings: Vec<String>,
    pub(super) csi_endpoint_warnings: Vec<String>,
    /// The counters. Values that are derived from `last_scans` are not stored here.
    pub(super) counts: Statistics,
    last_id: u64,
}

impl Contents {
    /// Returns a new number for a generation or a writer, higher than all earlier numbers.
    pub(super) fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Returns the warnings of all writers. Duplicates are removed, because several writers can hit
    /// the same system limit.
    pub(super) fn warnings(&self) -> Vec<String> {
        let scan_warnings = self.last_scans.values().flat_map(|scan| &scan.warnings);
        let mut warnings = Vec::new();
        for warning in scan_warnings
            .chain(&self.kubelet_socket_warnings)
            .chain(&self.csi_endpoint_warnings)
        {
            if !warnings.contains(warning) {
                warnings.push(warning.clone());
            }
        }
        warnings
    }

    pub(super) fn statistics(&self) -> Statistics {
        Statistics {
            watches: self.last_scans.values().map(|scan| scan.watch_count).sum(),
            is_stalled: self.last_scans.values().any(|scan| scan.is_stalled),
            ..self.counts
        }
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        Snapshot {
            plugins: self.table.to_sorted_vec(),
            warnings: self.warnings(),
            synced: self.first_scan.is_synced(),
        }
    }
}
