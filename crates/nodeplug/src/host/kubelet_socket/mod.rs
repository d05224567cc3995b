//! `kubelet.sock`, on which most device plugins announce themselves.
//!
//! Such a plugin serves no registration API. It calls `Register` with what `GetInfo` would have
//! said, and the answer to that call is its status. In between, its endpoint goes through the
//! lifecycle like any socket that discovery has found.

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
use nodeplug_wire::{FileId, disk};
use service::Service;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::discovery::{self, Change, Config, Report};
use crate::registry::Registry;

/// Few inotify watches are needed, since the device plugin directory is flat in practice.
const MAX_WATCHES: usize = 16;

/// What has happened to the plugins that announce themselves.
pub(super) enum DeviceChange {
    /// A plugin has called `Register`.
    Announced(Announcement),
    /// This endpoint has been removed or replaced.
    Lost(PathBuf),
    /// These are now the warnings about the directory.
    Warnings(Vec<String>),
}

/// Serves `kubelet.sock` until it is dropped, and follows the endpoints announced on it.
pub(super) struct KubeletSocket {
    announcements: mpsc::Receiver<Announcement>,
    reports: Fuse<BoxStream<'static, Report>>,
    /// The endpoints that have been announced. No other socket in the directory is a plugin.
    endpoints: HashMap<PathBuf, FileId>,
    /// The sockets that discovery last saw in the directory.
    reported: HashMap<PathBuf, FileId>,
    /// Looks at endpoints. Each gives the endpoint if it has left.
    looks: JoinSet<Option<Departed>>,
    _server: AbortOnDropHandle<Infallible>,
}

/// A file that is no longer at its path.
struct Departed {
    path: PathBuf,
    file: FileId,
}

impl KubeletSocket {
    /// Starts to serve in `dir`, which is watched within the limits of the host's own `config`.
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
            looks: JoinSet::new(),
            _server: AbortOnDropHandle::new(server),
        }
    }

    /// Waits for the next change. Dropping the future loses none.
    pub(super) async fn next_change(&mut self) -> DeviceChange {
        loop {
            let change = tokio::select! {
                Some(announcement) = self.announcements.recv() => {
                    Some(self.on_announced(announcement))
                }
                Some(report) = self.reports.next() => self.on_report(report),
                Some(looked) = self.looks.join_next() => match looked {
                    Ok(Some(departed)) => self.on_departed(departed),
                    _ => None,
                },
                // The first two end only when the runtime is shutting down.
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
        // The report of its removal may have come first.
        self.looks.spawn(look(path, file));
        DeviceChange::Announced(announcement)
    }

    /// A report may be older than an announcement, so it is only a reason to look.
    fn on_report(&mut self, report: Report) -> Option<DeviceChange> {
        for change in report.changes {
            match change {
                Change::Found(path, stamp) => self.reported.insert(path, stamp.file),
                Change::Lost(path) => self.reported.remove(&path),
            };
        }
        for (path, file) in &self.endpoints {
            if self.reported.get(path) != Some(file) {
                self.looks.spawn(look(path.clone(), *file));
            }
        }
        Some(DeviceChange::Warnings(report.scan?.warnings))
    }

    fn on_departed(&mut self, departed: Departed) -> Option<DeviceChange> {
        // A new socket at the path may have been announced during the look.
        if self.endpoints.get(&departed.path) != Some(&departed.file) {
            return None;
        }
        self.endpoints.remove(&departed.path);
        Some(DeviceChange::Lost(departed.path))
    }
}

async fn look(path: PathBuf, file: FileId) -> Option<Departed> {
    match disk::metadata(&path).await {
        Ok(metadata) if FileId::of(&metadata) == file => None,
        Err(error) if disk::is_hang(&error) => None,
        _ => Some(Departed { path, file }),
    }
}
