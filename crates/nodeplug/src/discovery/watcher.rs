//! Decides when to scan, and turns events and scans into reports.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use nodeplug_wire::text::printable;
use tokio::task::{spawn_blocking, yield_now};
use tokio::time::{Instant, sleep_until};

use super::config::{Config, Target};
use super::inventory::Inventory;
use super::listing::Listing;
use super::report::{Report, Scan};
use super::roots::MissingRoots;
use super::watches::{Hints, Watches};

/// How often to look where no event can be expected.
const POLL_PERIOD: Duration = Duration::from_secs(1);
/// Polling pauses at least this many times as long as a scan took, so a huge tree costs little.
const POLL_PAUSE_FACTOR: u32 = 20;
/// The same for the scans that events call for, so a stream of events cannot take all the time.
const EVENT_PAUSE_FACTOR: u32 = 3;

/// Reports what is there, and then what changes. It ends only when the runtime shuts down.
pub(crate) fn watch(config: Config) -> BoxStream<'static, Report> {
    stream::unfold(Watcher::new(config), Watcher::next_report).boxed()
}

#[derive(Debug)]
struct Watcher {
    config: Config,
    watches: Watches,
    inventory: Inventory,
    missing_roots: MissingRoots,
    next_scan: Instant,
    /// An event can bring `next_scan` forward to this time, and no further.
    earliest_scan: Instant,
    next_symlink_poll: Instant,
}

impl Watcher {
    fn new(config: Config) -> Self {
        let now = Instant::now();
        Self {
            watches: Watches::default(),
            inventory: Inventory::new(config.target, config.max_found),
            missing_roots: MissingRoots::new(now),
            next_scan: now,
            earliest_scan: now,
            next_symlink_poll: now,
            config,
        }
    }

    /// Takes the watcher and gives it back, since a scan moves it to a thread that may block.
    async fn next_report(mut self) -> Option<(Report, Self)> {
        while Instant::now() < self.next_scan {
            let has_symlinks = self.inventory.has_symlinks();
            tokio::select! {
                hints = self.watches.hints(&self.config) => self.on_hints(hints),
                () = sleep_until(self.next_symlink_poll), if has_symlinks => self.poll_symlinks(),
                () = sleep_until(self.next_scan) => {}
            }

            let changes = self.inventory.take_changes();
            if !changes.is_empty() {
                let report = Report {
                    changes,
                    scan: None,
                };
                return Some((report, self));
            }
            // A flood of events that change nothing must not starve the caller's other work.
            yield_now().await;
        }

        let scanning = spawn_blocking(move || (self.scan(), self));
        // This fails when the runtime is shutting down.
        scanning.await.ok()
    }

    fn on_hints(&mut self, hints: Hints) {
        let was_over_capacity = self.inventory.is_over_capacity();
        for path in &hints.paths {
            self.inventory.examine_after_event(path);
        }

        // Only a scan reports the warning, and starts the polling for room.
        let went_over_capacity = self.inventory.is_over_capacity() && !was_over_capacity;
        if hints.needs_scan || went_over_capacity {
            self.next_scan = self.next_scan.min(self.earliest_scan);
        }
    }

    fn poll_symlinks(&mut self) {
        self.inventory.examine_symlinks();
        self.next_symlink_poll = Instant::now() + POLL_PERIOD;
    }

    /// Walks the whole tree, which blocks on the disk, and sets the time of the next scan.
    fn scan(&mut self) -> Report {
        let started = Instant::now();
        self.missing_roots.make_if_due(&self.config.roots, started);

        self.watches.begin_walk();
        let listing = Listing::take(&self.config, &mut self.watches);
        let why_unwatched = self.watches.end_walk();
        self.inventory.reconcile(&listing);

        let now = Instant::now();
        let took = now - started;
        self.missing_roots.on_scanned(&listing.missing_roots, now);

        let events_suffice =
            why_unwatched.is_none() && listing.is_complete() && !self.inventory.is_over_capacity();
        self.earliest_scan = now + took * EVENT_PAUSE_FACTOR;
        self.next_scan = now + self.config.scan_period;
        if !events_suffice {
            let pause = POLL_PERIOD.max(took * POLL_PAUSE_FACTOR);
            self.next_scan = self.next_scan.min(now + pause);
        }
        if let Some(deadline) = self.missing_roots.deadline() {
            self.next_scan = self.next_scan.min(deadline);
        }

        Report {
            changes: self.inventory.take_changes(),
            scan: Some(Scan {
                warnings: self.warnings(&listing, why_unwatched),
                watches: self.watches.len(),
            }),
        }
    }

    fn warnings(&self, listing: &Listing, why_unwatched: Option<String>) -> Vec<String> {
        let mut warnings = listing.warnings(&self.config);
        if let Some(why) = why_unwatched {
            warnings.push(format!(
                "some directories are scanned instead of watched, because {why}"
            ));
        }
        if self.inventory.is_over_capacity() {
            let limit = self.config.max_found;
            let what = match self.config.target {
                Target::Sockets => "sockets",
                Target::Files => "files",
            };
            warnings.push(format!(
                "there are over {limit} {what}, and further ones wait; remove stale ones"
            ));
        }
        if let Some(warning) = self.missing_roots.warning() {
            warnings.push(warning);
        }

        // They hold paths, which whoever can write to the directory has chosen.
        warnings.iter().map(|warning| printable(warning)).collect()
    }
}
