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
use nodeplug_wire::FileId;
use service::Service;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::discovery::{self, Config, Report, Stamp};
use crate::registry::Registry;

/// Few inotify watches are needed, since the device plugin directory is flat in practice.
const MAX_WATCHES: usize = 16;

/// What has happened to the plugins that announce themselves.
pub(super) enum DeviceChange {
    /// A plugin has called `Register`, and its endpoint is this file.
    Announced(Announcement, Stamp),
    /// These endpoints have been removed or replaced.
    Lost(Vec<PathBuf>),
}

/// Serves `kubelet.sock` until it is dropped, and follows the endpoints announced on it.
pub(super) struct KubeletSocket {
    announcements: mpsc::Receiver<Announcement>,
    reports: Fuse<BoxStream<'static, Report>>,
    /// The endpoints that have been announced. No other socket in the directory is a plugin.
    endpoints: HashMap<PathBuf, FileId>,
    _server: AbortOnDropHandle<Infallible>,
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
            _server: AbortOnDropHandle::new(server),
        }
    }

    /// Waits for the next change. Dropping the future loses none.
    pub(super) async fn next_change(&mut self) -> DeviceChange {
        loop {
            let change = tokio::select! {
                Some(announcement) = self.announcements.recv() => self.on_announced(announcement),
                // A report may be older than an announcement, so it is only a reason to look.
                Some(_) = self.reports.next() => self.find_lost(),
                // Both end only when the runtime is shutting down.
                else => pending().await,
            };
            if let Some(change) = change {
                return change;
            }
        }
    }

    /// `None` if the endpoint is gone already. Dropping the announcement then fails its call.
    fn on_announced(&mut self, announcement: Announcement) -> Option<DeviceChange> {
        let endpoint = &announcement.info().endpoint;
        let Ok(metadata) = endpoint.metadata() else {
            return None;
        };
        let stamp = Stamp::of(&metadata);
        self.endpoints.insert(endpoint.clone(), stamp.file);
        Some(DeviceChange::Announced(announcement, stamp))
    }

    /// Forgets the endpoints whose file is not the one that was announced, if there are any.
    fn find_lost(&mut self) -> Option<DeviceChange> {
        let mut lost = Vec::new();
        for (path, &file) in &self.endpoints {
            if FileId::at(path).ok() != Some(file) {
                lost.push(path.clone());
            }
        }
        if lost.is_empty() {
            return None;
        }

        for path in &lost {
            self.endpoints.remove(path);
        }
        Some(DeviceChange::Lost(lost))
    }
}
