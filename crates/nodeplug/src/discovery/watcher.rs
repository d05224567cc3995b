//! Decides when to scan, and turns events and scans into reports.

use std::io;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use nodeplug_util::disk;
use nodeplug_util::text::printable;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep_until, timeout};

use super::config::Config;
use super::inventory::Inventory;
use super::listing::Listing;
use super::pending_stats::Trigger;
use super::report::{Report, Scan};
use super::roots::MissingRoots;
use super::watches::{Hints, Watches};

/// How often to poll the paths and directories that inotify does not cover.
const POLL_PERIOD: Duration = Duration::from_secs(1);
/// The pause between polling scans is at least this multiple of the last scan's duration, so that
/// polling a huge tree uses little CPU.
const POLL_PAUSE_FACTOR: u32 = 20;
/// The pause before a scan that an event triggers is at least this multiple of the last scan's
/// duration, so that a stream of events cannot cause continuous scanning.
const EVENT_PAUSE_FACTOR: u32 = 3;
/// A scan that takes this long is reported as stalled. The largest scan takes about a second.
const STALL_THRESHOLD: Duration = Duration::from_secs(5);
/// While this many `stat` calls are running, further events stay in the kernel's queue.
const MAX_PENDING_STATS: usize = 16_384;

/// Returns a stream that reports the existing files, and then every change. The stream ends only if
/// a scan cannot be run.
pub(crate) fn watch(config: Config) -> BoxStream<'static, Report> {
    let watcher = Box::new(Watcher::new(config));
    stream::unfold(WatcherState::Watching(watcher), next_report).boxed()
}

/// The state of the watcher between two reports.
enum WatcherState {
    Watching(Box<Watcher>),
    /// A scan owns the watcher and is blocked on disk I/O. No other scan starts, so a hang uses
    /// only one thread.
    Stalled(BoxFuture<'static, io::Result<Box<Watcher>>>),
}

async fn next_report(state: WatcherState) -> Option<(Report, WatcherState)> {
    let mut watcher = match state {
        WatcherState::Watching(watcher) => watcher,
        WatcherState::Stalled(scanning) => scanning.await.ok()?,
    };
    loop {
        if let Some(report) = watcher.take_report() {
            return Some((report, WatcherState::Watching(watcher)));
        }
        if !watcher.is_scan_due() {
            watcher.handle_next_input().await;
            if !watcher.inventory.has_changes() {
                // A flood of events that change nothing must not starve the caller's other work.
                yield_now().await;
            }
            continue;
        }

        let stall_report = watcher.stall_report();
        let mut scanning = disk::spawn(move || {
            watcher.scan();
            watcher
        })
        .boxed();
        match timeout(STALL_THRESHOLD, &mut scanning).await {
            Ok(scanned) => watcher = scanned.ok()?,
            Err(_) => return Some((stall_report, WatcherState::Stalled(scanning))),
        }
    }
}

#[derive(Debug)]
struct Watcher {
    config: Config,
    watches: Watches,
    inventory: Inventory,
    missing_roots: MissingRoots,
    /// The last scan, kept until its pending `stat` calls have finished and it has been reported.
    unreported_scan: Option<WalkSummary>,
    /// The inventory's warnings that were included in the last scan report.
    reported_warnings: Vec<String>,
    next_scan: Instant,
    /// The earliest time at which an event can trigger the next scan.
    earliest_scan: Instant,
    next_poll: Instant,
}

/// The outcome of a scan's directory walk.
#[derive(Debug)]
struct WalkSummary {
    duration: Duration,
    /// Whether every directory was listed and has an inotify watch.
    is_fully_watched: bool,
    warnings: Vec<String>,
}

impl Watcher {
    fn new(config: Config) -> Self {
        let now = Instant::now();
        Self {
            watches: Watches::default(),
            inventory: Inventory::new(config.wanted_kind, config.max_files),
            missing_roots: MissingRoots::new(now),
            unreported_scan: None,
            reported_warnings: Vec::new(),
            next_scan: now,
            earliest_scan: now,
            next_poll: now,
            config,
        }
    }

    fn is_scan_due(&self) -> bool {
        self.unreported_scan.is_none() && Instant::now() >= self.next_scan
    }

    async fn handle_next_input(&mut self) {
        let has_room = self.inventory.pending_stats.len() < MAX_PENDING_STATS;
        let needs_polling = self.inventory.needs_polling();
        let may_scan = self.unreported_scan.is_none();
        tokio::select! {
            hints = self.watches.next_hints(&self.config), if has_room => self.handle_hints(hints),
            Some(finished) = self.inventory.pending_stats.next() => {
                self.inventory.handle_finished_stat(finished);
            }
            () = sleep_until(self.next_poll), if needs_polling => {
                self.inventory.poll();
                self.next_poll = Instant::now() + POLL_PERIOD;
            }
            () = sleep_until(self.next_scan), if may_scan => {}
            // Without an `else`, `select!` would panic if every branch were disabled.
            else => {}
        }

        // If the warnings have changed, request a scan. Only a scan reports warnings, and only a
        // scan starts the polling that is needed when there are more files than `max_files`.
        if may_scan && self.inventory.warnings() != self.reported_warnings {
            self.request_scan();
        }
    }

    fn handle_hints(&mut self, hints: Hints) {
        for path in &hints.paths {
            self.inventory.stat_path(path, Trigger::Event);
        }
        if hints.needs_scan {
            self.request_scan();
        }
    }

    fn request_scan(&mut self) {
        self.next_scan = self.next_scan.min(self.earliest_scan);
    }

    /// Walks the whole tree. This blocks on disk I/O.
    fn scan(&mut self) {
        let started = Instant::now();
        self.missing_roots
            .create_if_due(&self.config.roots, started);

        self.watches.begin_walk();
        let listing = Listing::collect(&self.config, &mut self.watches);
        let unwatched_reason = self.watches.end_walk();
        self.inventory.reconcile(&listing);

        let now = Instant::now();
        // Cap the duration, because the time that a scan was stalled does not predict the cost of
        // the next scan.
        let duration = (now - started).min(STALL_THRESHOLD);
        self.missing_roots
            .record_missing(&listing.missing_roots, now);
        self.earliest_scan = now + duration * EVENT_PAUSE_FACTOR;
        self.next_scan = now + self.config.scan_period;
        if let Some(deadline) = self.missing_roots.deadline() {
            self.next_scan = self.next_scan.min(deadline);
        }

        let is_fully_watched = unwatched_reason.is_none() && listing.is_complete();
        let mut warnings = listing.warnings(&self.config);
        if let Some(reason) = unwatched_reason {
            warnings.push(format!(
                "some directories are scanned instead of watched, because {reason}"
            ));
        }
        warnings.extend(self.missing_roots.warning());
        self.unreported_scan = Some(WalkSummary {
            duration,
            is_fully_watched,
            warnings,
        });
    }

    fn take_report(&mut self) -> Option<Report> {
        let changes = self.inventory.take_changes();
        let scan = self.finish_scan();
        if changes.is_empty() && scan.is_none() {
            return None;
        }
        Some(Report { changes, scan })
    }

    /// Takes the summary of the last scan, once every path that the scan listed has been checked.
    /// Also schedules an early scan if some directory is unwatched or there are too many files.
    fn finish_scan(&mut self) -> Option<Scan> {
        if self.inventory.pending_stats.is_scan_waiting() {
            return None;
        }
        let summary = self.unreported_scan.take()?;

        if !summary.is_fully_watched || self.inventory.is_over_capacity() {
            let pause = POLL_PERIOD.max(summary.duration * POLL_PAUSE_FACTOR);
            self.next_scan = self.next_scan.min(Instant::now() + pause);
        }

        self.reported_warnings = self.inventory.warnings();
        // Escape the warnings. They contain paths chosen by anyone who can write to the directory.
        let warnings = summary.warnings.iter().chain(&self.reported_warnings);
        Some(Scan {
            warnings: warnings.map(|warning| printable(warning)).collect(),
            watch_count: self.watches.len(),
            is_stalled: false,
        })
    }

    fn stall_report(&self) -> Report {
        let roots: Vec<_> = self
            .config
            .roots
            .iter()
            .map(|root| root.to_string_lossy())
            .collect();
        let warning = format!(
            "the scan of {} is stuck, so no change is detected; look for a mount that hangs",
            roots.join(" and ")
        );
        Report {
            changes: Vec::new(),
            scan: Some(Scan {
                warnings: vec![printable(&warning)],
                watch_count: self.watches.len(),
                is_stalled: true,
            }),
        }
    }
}
