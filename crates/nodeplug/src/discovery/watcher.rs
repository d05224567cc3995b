//! Decides when to scan, and turns events and scans into reports.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use nodeplug_wire::text::printable;
use tokio::time::Instant;

use super::inventory::Inventory;
use super::listing::Listing;
use super::watches::Watches;
use super::{Config, Report, Scan, Target};
use crate::runtime::sleep_until;

/// How often to look where no event can be expected.
const BLIND_PERIOD: Duration = Duration::from_secs(1);
/// Whoever removed a root may be about to put another in its place.
const REMAKE_DELAY: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) struct Tree {
    config: Config,
    watches: Watches,
    inventory: Inventory,
    next_scan: Instant,
    /// Keeps a stream of events from filling all our time with scans.
    earliest_scan: Instant,
    next_link_check: Instant,
    missing: Vec<PathBuf>,
    remake_at: Option<Instant>,
    remake_error: Option<String>,
}

impl Tree {
    pub(super) fn new(config: Config) -> Self {
        let now = Instant::now();
        Self {
            watches: Watches::default(),
            inventory: Inventory::new(config.target, config.max_found),
            next_scan: now,
            earliest_scan: now,
            next_link_check: now,
            missing: Vec::new(),
            remake_at: Some(now),
            remake_error: None,
            config,
        }
    }

    /// Returns `None` only when the runtime is shutting down.
    pub(super) async fn next_report(mut self) -> Option<(Report, Self)> {
        loop {
            if Instant::now() >= self.next_scan {
                return tokio::task::spawn_blocking(move || (self.scan(), self))
                    .await
                    .ok();
            }
            let was_overfull = self.inventory.overfull;
            tokio::select! {
                hints = self.watches.hints(&self.config) => {
                    hints.paths.iter().for_each(|path| self.inventory.examine_touched(path));
                    if hints.scan || self.inventory.overfull != was_overfull {
                        self.next_scan = self.next_scan.min(self.earliest_scan);
                    }
                }
                () = tokio::time::sleep_until(self.next_scan) => {}
                () = sleep_until(self.inventory.has_links().then_some(self.next_link_check)) => {
                    self.inventory.examine_links();
                    self.next_link_check = Instant::now() + BLIND_PERIOD;
                }
            }
            if !self.inventory.changes.is_empty() {
                return Some((
                    Report {
                        changes: std::mem::take(&mut self.inventory.changes),
                        scan: None,
                    },
                    self,
                ));
            }
            tokio::task::yield_now().await;
        }
    }

    fn scan(&mut self) -> Report {
        let started = Instant::now();
        if self.remake_at.take_if(|at| *at <= started).is_some() {
            self.make_roots();
        }
        self.watches.begin();
        let listing = Listing::take(&self.config, &mut self.watches);
        let shortfall = self.watches.finish();
        self.inventory
            .reconcile(&listing.candidates, listing.is_complete());

        let (now, took) = (Instant::now(), started.elapsed());
        let blind = shortfall.is_some() || self.inventory.overfull || !listing.is_complete();
        let period = if blind {
            BLIND_PERIOD.max(took * 20)
        } else {
            Duration::MAX
        };
        self.earliest_scan = now + took * 3;
        self.next_scan = now + period.min(self.config.scan_period);
        if listing.missing_roots.is_empty() {
            (self.remake_at, self.remake_error) = (None, None);
        } else {
            let delay = if self.remake_error.is_some() {
                10 * REMAKE_DELAY
            } else {
                REMAKE_DELAY
            };
            self.next_scan = self
                .next_scan
                .min(*self.remake_at.get_or_insert(now + delay));
        }

        let warnings = self.warnings(&listing, shortfall);
        self.missing = listing.missing_roots;
        let scan = Scan {
            warnings,
            watches: self.watches.len(),
        };
        Report {
            changes: std::mem::take(&mut self.inventory.changes),
            scan: Some(scan),
        }
    }

    fn make_roots(&mut self) {
        for root in self.config.roots.iter().filter(|root| !root.is_dir()) {
            match fs::create_dir_all(root) {
                Ok(()) if self.missing.contains(root) => {
                    tracing::warn!("{} was missing, and has been made again", root.display());
                }
                Ok(()) => {}
                Err(error) => {
                    let root = root.display();
                    self.remake_error = Some(format!(
                        "cannot make {root}, so no plugin is found there: {error}"
                    ));
                }
            }
        }
    }

    fn warnings(&self, listing: &Listing, shortfall: Option<String>) -> Vec<String> {
        let unwatched = shortfall
            .map(|why| format!("some directories are scanned instead of watched, because {why}"));
        let overfull = self.inventory.overfull.then(|| {
            let what = if self.config.target == Target::Sockets {
                "sockets"
            } else {
                "files"
            };
            format!(
                "there are over {} {what}, and further ones wait; remove stale ones",
                self.config.max_found
            )
        });
        let all = listing
            .warnings(&self.config)
            .into_iter()
            .chain(unwatched)
            .chain(overfull);
        all.chain(self.remake_error.clone())
            .map(|warning| printable(&warning))
            .collect()
    }
}
