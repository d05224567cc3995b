//! Feeds inputs to the lifecycle state machine, and forwards its outputs to the registry and the
//! tasks.
//!
//! The loop makes no decisions, and waits only for its next input.

use std::future::pending;
use std::path::PathBuf;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;

use super::handlers::Handlers;
use super::kubelet_socket::{DevicePluginChange, KubeletSocket};
use super::socket_state::Origin;
use super::status::plugin_status;
use super::tasks::Tasks;
use crate::discovery::{self, Change, Config, FileStamp, Report};
use crate::lifecycle::{Event, Lifecycle};
use crate::model::Generation;
use crate::plugin::SharedClient;
use crate::registry::Writer;
use crate::runtime::sleep_until;

/// The state of a running host.
pub(super) struct EventLoop {
    lifecycle: Lifecycle,
    writer: Writer,
    tasks: Tasks,
    /// The configured CSI endpoints. They have their own discovery stream. An endpoint may also be
    /// inside the registry directory, so `handle_report` skips these paths.
    csi_endpoints: Vec<PathBuf>,
}

impl EventLoop {
    pub(super) fn new(handlers: Handlers, writer: Writer, csi_endpoints: Vec<PathBuf>) -> Self {
        Self {
            lifecycle: Lifecycle::new(fastrand::Rng::new()),
            writer,
            tasks: Tasks::new(handlers),
            csi_endpoints,
        }
    }

    /// Runs until the future is dropped.
    pub(super) async fn run(
        mut self,
        config: Config,
        mut kubelet_socket: Option<KubeletSocket>,
        csi_endpoint_reports: BoxStream<'static, Report>,
    ) {
        // Handle the first scan of the CSI endpoints before anything else. Otherwise the registry
        // could become synced without the endpoints that exist at startup. A stalled scan ends this
        // wait too, so that a hung endpoint does not delay the other plugins.
        let mut csi_endpoint_reports = csi_endpoint_reports.fuse();
        while let Some(report) = csi_endpoint_reports.next().await {
            let has_scanned = report.scan.is_some();
            self.handle_csi_endpoint_report(report);
            if has_scanned {
                break;
            }
        }

        let mut reports = discovery::watch(config).fuse();
        loop {
            let deadline = self.lifecycle.next_deadline().map(Into::into);
            tokio::select! {
                Some(report) = reports.next() => self.handle_report(report),
                Some(report) = csi_endpoint_reports.next() => self.handle_csi_endpoint_report(report),
                change = next_device_plugin_change(&mut kubelet_socket) => self.handle_device_plugin_change(change),
                Some((id, event)) = self.tasks.next_event() => self.handle_event(id, event),
                () = sleep_until(deadline) => self.lifecycle.handle_time(now()),
            }
            self.flush();
        }
    }

    fn handle_report(&mut self, report: Report) {
        for change in report.changes {
            match change {
                Change::Found(path, _) | Change::Lost(path)
                    if self.csi_endpoints.contains(&path) => {}
                Change::Found(path, stamp) => self.handle_found(path, stamp, Origin::Registry),
                Change::Lost(path) => self.lifecycle.handle_lost(&path),
            }
        }
        if let Some(scan) = report.scan {
            // Write the scan's sockets to the registry first, or the registry would become synced
            // too early.
            self.flush();
            self.writer.record_scan(scan);
            self.tasks.recheck_endpoints();
        }
    }

    fn handle_csi_endpoint_report(&mut self, report: Report) {
        // The warnings of a finished scan are mostly about other files in the endpoints'
        // directories, which are not plugins. So report warnings only for a stalled scan.
        if let Some(scan) = report.scan {
            let warnings = if scan.is_stalled {
                scan.warnings
            } else {
                Vec::new()
            };
            self.writer.set_csi_endpoint_warnings(warnings);
        }
        for change in report.changes {
            match change {
                Change::Found(path, stamp) => self.handle_found(path, stamp, Origin::CsiEndpoint),
                Change::Lost(path) => self.lifecycle.handle_lost(&path),
            }
        }
    }

    fn handle_device_plugin_change(&mut self, change: DevicePluginChange) {
        match change {
            DevicePluginChange::Announced(announcement) => {
                let path = announcement.info().endpoint.clone();
                self.handle_found(
                    path,
                    announcement.stamp(),
                    Origin::KubeletSocket(announcement),
                );
            }
            DevicePluginChange::Lost(path) => self.lifecycle.handle_lost(&path),
            DevicePluginChange::Warnings(warnings) => {
                self.writer.set_kubelet_socket_warnings(warnings)
            }
        }
    }

    fn handle_found(&mut self, path: PathBuf, stamp: FileStamp, origin: Origin) {
        let id = self.writer.next_generation();
        let socket = SharedClient::new(path.clone(), Some(stamp.file_id));
        self.tasks.add(id, socket, origin);
        self.lifecycle.handle_found(id, path, stamp.ctime, now());
    }

    fn handle_event(&mut self, id: Generation, event: Event) {
        self.writer.update_counters(|counts| match &event {
            Event::Registered(Ok(())) => counts.registrations += 1,
            Event::Deregistered => counts.deregistrations += 1,
            Event::GotInfo(Err(_)) | Event::Registered(Err(_)) | Event::Activated(Err(_)) => {
                counts.failures += 1;
            }
            _ => {}
        });
        self.lifecycle.handle_event(id, event, now());
    }

    /// Applies the lifecycle's pending outputs: registry updates and new actions.
    fn flush(&mut self) {
        // Update the registry first, so that a plugin is already listed when it is notified of
        // success.
        for id in self.lifecycle.take_changed() {
            match self.lifecycle.view(id) {
                Some(view) => self.writer.put(plugin_status(id, &view)),
                None => self.writer.remove(id),
            }
        }
        while let Some((id, action)) = self.lifecycle.poll_action() {
            self.tasks.start(id, action);
        }
    }
}

async fn next_device_plugin_change(
    kubelet_socket: &mut Option<KubeletSocket>,
) -> DevicePluginChange {
    match kubelet_socket {
        Some(kubelet_socket) => kubelet_socket.next_change().await,
        None => pending().await,
    }
}

/// Returns the time on Tokio's clock, which drives the timers and which a test can pause.
fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::discovery::Scan;

    #[tokio::test]
    async fn a_stalled_scan_of_the_csi_endpoints_is_a_warning_until_it_finishes() {
        let writer = Writer::with_new_registry();
        let registry = writer.registry().clone();
        let mut event_loop = EventLoop::new(Handlers::default(), writer, Vec::new());
        let report = |warning: &str, is_stalled| Report {
            changes: Vec::new(),
            scan: Some(Scan {
                warnings: vec![warning.into()],
                watch_count: 0,
                is_stalled,
            }),
        };

        event_loop.handle_csi_endpoint_report(report("the scan is stuck", true));
        assert_eq!(registry.snapshot().warnings(), ["the scan is stuck"]);

        event_loop.handle_csi_endpoint_report(report("skipping a subdirectory", false));
        assert!(registry.snapshot().warnings().is_empty());
    }
}
