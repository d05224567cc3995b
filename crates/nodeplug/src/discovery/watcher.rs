//! Decides when to scan, and turns events and scans into reports.

use std::io;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use nodeplug_wire::disk;
use nodeplug_wire::text::printable;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep_until, timeout};

use super::config::Config;
use super::inventory::Inventory;
use super::listing::Listing;
use super::report::{Report, Scan};
use super::roots::MissingRoots;
use super::pending_stats::Occasion;
use super::watches::{Hints, Watches};

/// How often to look where no event can be expected.
const POLL_PERIOD: Duration = Duration::from_secs(1);
/// Polling pauses at least this many times as long as a scan took, so a huge tree costs little.
const POLL_PAUSE_FACTOR: u32 = 20;
/// The same for the scans that events call for, so a stream of events cannot take all the time.
const EVENT_PAUSE_FACTOR: u32 = 3;
/// A scan that takes this long is reported as stalled. The largest takes about a second.
const STALL_TIME: Duration = Duration::from_secs(5);
/// With this many looks under way, events wait in the kernel's queue.
const MAX_SLOW_LOOKS: usize = 16_384;

/// Reports what is there, and then what changes. It ends only if a scan cannot be run.
pub(crate) fn watch(config: Config) -> BoxStream<'static, Report> {
    let watcher = Box::new(Watcher::new(config));
    stream::unfold(Stage::Watching(watcher), next_report).boxed()
}

/// Where the watcher is between two reports.
enum Stage {
    Watching(Box<Watcher>),
    /// A scan has it, and is stuck on the disk. No other starts, so it takes one thread.
    Stalled(BoxFuture<'static, io::Result<Box<Watcher>>>),
}

async fn next_report(stage: Stage) -> Option<(Report, Stage)> {
    let mut watcher = match stage {
        Stage::Watching(watcher) => watcher,
        Stage::Stalled(scanning) => scanning.await.ok()?,
    };
    loop {
        if let Some(report) = watcher.take_report() {
            return Some((report, Stage::Watching(watcher)));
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
        match timeout(STALL_TIME, &mut scanning).await {
            Ok(scanned) => watcher = scanned.ok()?,
            Err(_) => return Some((stall_report, Stage::Stalled(scanning))),
        }
    }
}

#[derive(Debug)]
struct Watcher {
    config: Config,
    watches: Watches,
    inventory: Inventory,
    missing_roots: MissingRoots,
    /// The last scan, until its slow looks have ended and it has been reported.
    unreported: Option<Walked>,
    /// The inventory's warnings as the last scan reported them.
    reported_warnings: Vec<String>,
    next_scan: Instant,
    /// An event can bring `next_scan` forward to this time, and no further.
    earliest_scan: Instant,
    next_poll: Instant,
}

/// How the walk of a scan went.
#[derive(Debug)]
struct Walked {
    took: Duration,
    /// Whether every directory was listed, and has a watch.
    is_fully_watched: bool,
    warnings: Vec<String>,
}

impl Watcher {
    fn new(config: Config) -> Self {
        let now = Instant::now();
        Self {
            watches: Watches::default(),
            inventory: Inventory::new(config.target, config.max_found),
            missing_roots: MissingRoots::new(now),
            unreported: None,
            reported_warnings: Vec::new(),
            next_scan: now,
            earliest_scan: now,
            next_poll: now,
            config,
        }
    }

    fn is_scan_due(&self) -> bool {
        self.unreported.is_none() && Instant::now() >= self.next_scan
    }

    async fn handle_next_input(&mut self) {
        let has_room = self.inventory.slow_looks.len() < MAX_SLOW_LOOKS;
        let needs_polling = self.inventory.needs_polling();
        let may_scan = self.unreported.is_none();
        tokio::select! {
            hints = self.watches.hints(&self.config), if has_room => self.on_hints(hints),
            Some(looked) = self.inventory.slow_looks.next() => self.inventory.on_looked(looked),
            () = sleep_until(self.next_poll), if needs_polling => {
                self.inventory.poll();
                self.next_poll = Instant::now() + POLL_PERIOD;
            }
            () = sleep_until(self.next_scan), if may_scan => {}
            // Every look has ended, so there is a scan to report.
            else => {}
        }

        // Only a scan reports warnings, and starts the polling for room.
        if may_scan && self.inventory.warnings() != self.reported_warnings {
            self.scan_soon();
        }
    }

    fn on_hints(&mut self, hints: Hints) {
        for path in &hints.paths {
            self.inventory.examine(path, Occasion::Event);
        }
        if hints.needs_scan {
            self.scan_soon();
        }
    }

    fn scan_soon(&mut self) {
        self.next_scan = self.next_scan.min(self.earliest_scan);
    }

    /// Walks the whole tree, which blocks on the disk.
    fn scan(&mut self) {
        let started = Instant::now();
        self.missing_roots.make_if_due(&self.config.roots, started);

        self.watches.begin_walk();
        let listing = Listing::take(&self.config, &mut self.watches);
        let why_unwatched = self.watches.end_walk();
        self.inventory.reconcile(&listing);

        let now = Instant::now();
        // The time for which a scan was stuck says nothing of the next one's cost.
        let took = (now - started).min(STALL_TIME);
        self.missing_roots.on_scanned(&listing.missing_roots, now);
        self.earliest_scan = now + took * EVENT_PAUSE_FACTOR;
        self.next_scan = now + self.config.scan_period;
        if let Some(deadline) = self.missing_roots.deadline() {
            self.next_scan = self.next_scan.min(deadline);
        }

        let is_fully_watched = why_unwatched.is_none() && listing.is_complete();
        let mut warnings = listing.warnings(&self.config);
        if let Some(why) = why_unwatched {
            warnings.push(format!(
                "some directories are scanned instead of watched, because {why}"
            ));
        }
        warnings.extend(self.missing_roots.warning());
        self.unreported = Some(Walked {
            took,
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

    /// Gives the last scan, once all that it has listed has been looked at.
    fn finish_scan(&mut self) -> Option<Scan> {
        if self.inventory.slow_looks.hold_up_a_scan() {
            return None;
        }
        let walked = self.unreported.take()?;

        if !walked.is_fully_watched || self.inventory.is_over_capacity() {
            let pause = POLL_PERIOD.max(walked.took * POLL_PAUSE_FACTOR);
            self.next_scan = self.next_scan.min(Instant::now() + pause);
        }

        self.reported_warnings = self.inventory.warnings();
        // They hold paths, which whoever can write to the directory has chosen.
        let warnings = walked.warnings.iter().chain(&self.reported_warnings);
        Some(Scan {
            warnings: warnings.map(|warning| printable(warning)).collect(),
            watches: self.watches.len(),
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
            "the scan of {} is stuck, so no change there is noticed; look for a mount that hangs",
            roots.join(" and ")
        );
        Report {
            changes: Vec::new(),
            scan: Some(Scan {
                warnings: vec![printable(&warning)],
                watches: self.watches.len(),
                is_stalled: true,
            }),
        }
    }
}
