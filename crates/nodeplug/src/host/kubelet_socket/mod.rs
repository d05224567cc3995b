//! Serves `kubelet.sock`, through which most device plugins register.
//!
//! Such a plugin does not serve the registration API. It calls `Register` with the information that
//! `GetInfo` would return, and receives its registration status as the reply. While the call is
//! pending, the plugin's endpoint goes through the same lifecycle as a socket found by discovery.

mod announcement;
mod server;
mod service;

use std::collections::HashMap;
use std::convert::Infallible;
use std::future::pending;
use std::path::{Path, PathBuf};

pub(super) use announcement::Announcement;
use futures_util::StreamExt;
use futures_util::stream::{BoxStream, Fuse};
use nodeplug_util::{FileId, disk};
use service::Service;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::discovery::{self, Change, Config, Report};
use crate::registry::Registry;

/// Few inotify watches are needed, since the device plugin directory is flat in practice.
const MAX_WATCHES: usize = 16;

/// A change to the device plugins that register through `kubelet.sock`.
pub(super) enum DeviceChange {
    /// A plugin has called `Register`.
    Announced(Announcement),
    /// This endpoint has been removed or replaced.
    Lost(PathBuf),
    /// The current warnings about the device plugin directory.
    Warnings(Vec<String>),
}

/// Serves `kubelet.sock` until dropped, and tracks the endpoints that plugins announce on it.
pub(super) struct KubeletSocket {
    announcements: mpsc::Receiver<Announcement>,
    reports: Fuse<BoxStream<'static, Report>>,
    /// The endpoints that have been announced. No other socket in the directory is a plugin.
    endpoints: HashMap<PathBuf, FileId>,
    /// The sockets that discovery last saw in the directory.
    reported: HashMap<PathBuf, FileId>,
    /// The endpoint checks that are running. A check returns its endpoint if the endpoint was
    /// removed or replaced.
    checks: JoinSet<Option<RemovedEndpoint>>,
    _server: AbortOnDropHandle<Infallible>,
}

/// An endpoint's file that is no longer at its path.
struct RemovedEndpoint {
    path: PathBuf,
    file: FileId,
}

impl KubeletSocket {
    /// Starts serving in `dir`, and watches that directory using the limits in the host's `config`.
    pub(super) fn start(dir: &Path, config: &Config, registry: Registry) -> Self {
        let (sender, announcements) = mpsc::channel(1);
        let service = Service::new(dir.to_owned(), sender, registry);
        let server = tokio::spawn(server::serve(dir.to_owned(), service));

        let reports = discovery::watch(Config {
            roots: vec![dir.to_owned()],
            max_watches: MAX_WATCHES,
            ..config.clone()
        });
        Self {
            announcements,
            reports: reports.fuse(),
            endpoints: HashMap::new(),
            reported: HashMap::new(),
            checks: JoinSet::new(),
            _server: AbortOnDropHandle::new(server),
        }
    }

    /// Waits for the next change. This is cancel safe: dropping the future loses no change.
    pub(super) async fn next_change(&mut self) -> DeviceChange {
        loop {
            let change = tokio::select! {
                Some(announcement) = self.announcements.recv() => {
                    Some(self.on_announced(announcement))
                }
                Some(report) = self.reports.next() => self.on_report(report),
                Some(checked) = self.checks.join_next() => match checked {
                    Ok(Some(removed)) => self.on_removed(removed),
                    _ => None,
                },
                // The first two branches end only when the runtime is shutting down.
                else => pending().await,
            };
            if let Some(change) = change {
                return change;
            }
        }
    }

    fn on_announced(&mut self, announcement: Announcement) -> DeviceChange {
        let path = announcement.info().endpoint.clone();
        let file = announcement.stamp().file;
        self.endpoints.insert(path.clone(), file);
        // Check the endpoint, because discovery may already have reported its removal.
        self.checks.spawn(check_endpoint(path, file));
        DeviceChange::Announced(announcement)
    }

    /// Handles a discovery report. The report may be older than an announcement, so a mismatch only
    /// triggers a check of the endpoint.
    fn on_report(&mut self, report: Report) -> Option<DeviceChange> {
        for change in report.changes {
            match change {
                Change::Found(path, stamp) => self.reported.insert(path, stamp.file),
                Change::Lost(path) => self.reported.remove(&path),
            };
        }
        for (path, file) in &self.endpoints {
            if self.reported.get(path) != Some(file) {
                self.checks.spawn(check_endpoint(path.clone(), *file));
            }
        }
        Some(DeviceChange::Warnings(report.scan?.warnings))
    }

    fn on_removed(&mut self, removed: RemovedEndpoint) -> Option<DeviceChange> {
        // A new socket at the same path may have been announced during the check.
        if self.endpoints.get(&removed.path) != Some(&removed.file) {
            return None;
        }
        self.endpoints.remove(&removed.path);
        Some(DeviceChange::Lost(removed.path))
    }
}

/// Returns the endpoint if it is known to be removed or replaced. Returns `None` if the `stat`
/// hangs, or fails with an error that does not prove that the file is missing.
async fn check_endpoint(path: PathBuf, file: FileId) -> Option<RemovedEndpoint> {
    let is_removed = match disk::metadata(&path).await {
        Ok(metadata) => FileId::of(&metadata) != file,
        Err(error) => disk::means_absent(&error),
    };
    is_removed.then_some(RemovedEndpoint { path, file })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_an_error_that_proves_absence_counts_as_a_removal() {
        let dir = tempfile::tempdir().unwrap();
        let file = FileId::at(dir.path()).unwrap();
        // A name over 255 bytes fails even for the root user, unlike a missing permission.
        let unreadable = dir.path().join("x".repeat(256));

        assert!(check_endpoint(unreadable, file).await.is_none());
        assert!(
            check_endpoint(dir.path().join("missing"), file)
                .await
                .is_some()
        );
    }
}
