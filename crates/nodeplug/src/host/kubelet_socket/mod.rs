//! Serves `kubelet.sock`, through which most device plugins register.
//!
//! A plugin that uses this socket does not serve the registration API. It calls `Register` with the
//! information that `GetInfo` would return, and receives its registration status as the reply. The
//! code refers to this call as an announcement. While the call is pending, the plugin's endpoint
//! goes through the same lifecycle as a socket found by discovery.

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
pub(super) enum DevicePluginChange {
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
    announced_endpoints: HashMap<PathBuf, FileId>,
    /// The sockets that discovery last saw in the directory.
    discovered_sockets: HashMap<PathBuf, FileId>,
    /// The endpoint checks that are running. A check returns its endpoint if the endpoint was
    /// removed or replaced.
    checks: JoinSet<Option<RemovedEndpoint>>,
    _server: AbortOnDropHandle<Infallible>,
}

/// An endpoint whose socket file has been removed or replaced.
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
            announced_endpoints: HashMap::new(),
            discovered_sockets: HashMap::new(),
            checks: JoinSet::new(),
            _server: AbortOnDropHandle::new(server),
        }
    }

    /// Waits for the next change. This is cancel safe: dropping the future loses no change.
    pub(super) async fn next_change(&mut self) -> DevicePluginChange {
        loop {
            let change = tokio::select! {
                Some(announcement) = self.announcements.recv() => {
                    Some(self.handle_announcement(announcement))
                }
                Some(report) = self.reports.next() => self.handle_report(report),
                Some(checked) = self.checks.join_next() => match checked {
                    Ok(Some(removed)) => self.handle_removed_endpoint(removed),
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

    fn handle_announcement(&mut self, announcement: Announcement) -> DevicePluginChange {
        let path = announcement.info().endpoint.clone();
        let file = announcement.stamp().file_id;
        self.announced_endpoints.insert(path.clone(), file);
        // Check the endpoint, because discovery may already have reported its removal.
        self.checks.spawn(detect_removal(path, file));
        DevicePluginChange::Announced(announcement)
    }

    /// Handles a discovery report. The report may be older than an announcement. So if it disagrees
    /// with an announced endpoint, this only starts a check of that endpoint.
    fn handle_report(&mut self, report: Report) -> Option<DevicePluginChange> {
        for change in report.changes {
            match change {
                Change::Found(path, stamp) => self.discovered_sockets.insert(path, stamp.file_id),
                Change::Lost(path) => self.discovered_sockets.remove(&path),
            };
        }
        for (path, file) in &self.announced_endpoints {
            if self.discovered_sockets.get(path) != Some(file) {
                self.checks.spawn(detect_removal(path.clone(), *file));
            }
        }
        Some(DevicePluginChange::Warnings(report.scan?.warnings))
    }

    fn handle_removed_endpoint(&mut self, removed: RemovedEndpoint) -> Option<DevicePluginChange> {
        // A new socket at the same path may have been announced during the check.
        if self.announced_endpoints.get(&removed.path) != Some(&removed.file) {
            return None;
        }
        self.announced_endpoints.remove(&removed.path);
        Some(DevicePluginChange::Lost(removed.path))
    }
}

/// Returns the endpoint if it is known to be removed or replaced. Returns `None` if the `stat`
/// hangs, or fails with an error that does not prove that the file is missing.
async fn detect_removal(path: PathBuf, file: FileId) -> Option<RemovedEndpoint> {
    let is_removed = match disk::metadata(&path).await {
        Ok(metadata) => FileId::from_metadata(&metadata) != file,
        Err(error) => disk::proves_file_is_missing(&error),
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
        // A `stat` of a name over 255 bytes fails even for the root user, who bypasses permission
        // checks.
        let unreadable = dir.path().join("x".repeat(256));

        assert!(detect_removal(unreadable, file).await.is_none());
        assert!(
            detect_removal(dir.path().join("missing"), file)
                .await
                .is_some()
        );
    }
}
