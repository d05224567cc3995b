//! When to delete the ResourceSlices of a DRA driver that has left, so that no more pods are
//! scheduled onto its devices.
//!
//! A driver's slices go 30 s after its last instance. A driver may also have left while the host
//! was down, and then no change tells of it. So the node's slices are listed once, after the
//! orphan grace.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use nodeplug::State;

use super::ApiError;

/// Long enough for a driver's pod to be replaced, as with the kubelet.
const DELAY: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(10);

/// A request to the API server. Its result is to be passed on before the next is polled for.
#[derive(Debug, PartialEq, Eq)]
pub(in crate::publish) enum SliceRequest {
    /// Ends in [`SliceCleanup::handle_listed`].
    List,
    /// Ends in [`SliceCleanup::handle_deleted`].
    Delete { driver: String },
}

#[derive(Debug, Clone, Copy)]
enum Listing {
    /// The publisher is not ready yet, or the host has not tried what is on disk.
    Waiting,
    Due(Instant),
    Done,
}

/// Which DRA drivers are there, and when the slices of the others are due to go.
#[derive(Debug)]
pub(in crate::publish) struct SliceCleanup {
    orphan_grace: Duration,
    /// Until the first pass has succeeded, the node may turn out to be a kubelet's.
    publisher_ready: bool,
    listing: Listing,
    /// The generations of each driver's live instances. No set is empty.
    instances: HashMap<String, BTreeSet<u64>>,
    due: BTreeMap<String, Instant>,
    has_warned: bool,
}

impl SliceCleanup {
    pub(in crate::publish) fn new(orphan_grace: Duration) -> Self {
        Self {
            orphan_grace,
            publisher_ready: false,
            listing: Listing::Waiting,
            instances: HashMap::new(),
            due: BTreeMap::new(),
            has_warned: false,
        }
    }

    /// The publisher's first pass has succeeded.
    pub(in crate::publish) fn handle_publisher_ready(&mut self) {
        self.publisher_ready = true;
    }

    /// The publisher is ready, and the host has tried each plugin that was on disk at its start.
    pub(in crate::publish) fn handle_host_synced(&mut self, now: Instant) {
        self.listing = Listing::Due(now + self.orphan_grace.max(DELAY));
    }

    /// An instance is in this state, or with `None` has been removed.
    pub(in crate::publish) fn handle_instance(
        &mut self,
        driver: &str,
        generation: u64,
        state: Option<State>,
        now: Instant,
    ) {
        if let Some(State::Pending | State::Registered) = state {
            let instances = self.instances.entry(driver.into()).or_default();
            instances.insert(generation);
            self.due.remove(driver);
            return;
        }

        // As with the kubelet, an instance that was killed is gone too.
        let Some(instances) = self.instances.get_mut(driver) else {
            return;
        };
        instances.remove(&generation);
        if instances.is_empty() {
            self.instances.remove(driver);
            self.due.insert(driver.into(), now + DELAY);
        }
    }

    /// Changes have been missed, so every instance counts as gone until it is reported live again.
    pub(in crate::publish) fn handle_reset(&mut self, now: Instant) {
        for (driver, _) in self.instances.drain() {
            self.due.insert(driver, now + DELAY);
        }
    }

    /// The result of [`SliceRequest::List`]: the drivers that have slices on this node.
    pub(in crate::publish) fn handle_listed(
        &mut self,
        result: Result<Vec<String>, ApiError>,
        now: Instant,
    ) {
        match result {
            Ok(drivers) => {
                for driver in drivers {
                    if !self.instances.contains_key(&driver) {
                        self.due.entry(driver).or_insert(now);
                    }
                }
            }
            // An identity that may not list them could not delete them either.
            Err(ApiError::Rejected(_)) => {}
            Err(_) => self.listing = Listing::Due(now + RETRY),
        }
    }

    /// The result of [`SliceRequest::Delete`]. Gives a warning to log, for the first rejection.
    pub(in crate::publish) fn handle_deleted(
        &mut self,
        driver: String,
        result: Result<(), ApiError>,
        now: Instant,
    ) -> Option<String> {
        let Err(error) = result else {
            return None;
        };
        self.due.insert(driver, now + RETRY);

        match error {
            ApiError::Rejected(reason) if !self.has_warned => {
                self.has_warned = true;
                Some(format!("cannot delete ResourceSlices: {reason}"))
            }
            _ => None,
        }
    }

    /// When [`poll_request`](Self::poll_request) has something next.
    pub(in crate::publish) fn next_deadline(&self) -> Option<Instant> {
        if !self.publisher_ready {
            return None;
        }
        let listing = match self.listing {
            Listing::Due(at) => Some(at),
            Listing::Waiting | Listing::Done => None,
        };
        self.due.values().copied().chain(listing).min()
    }

    /// The request that is due, if any.
    pub(in crate::publish) fn poll_request(&mut self, now: Instant) -> Option<SliceRequest> {
        if !self.publisher_ready {
            return None;
        }
        if matches!(self.listing, Listing::Due(at) if at <= now) {
            self.listing = Listing::Done;
            return Some(SliceRequest::List);
        }

        let (driver, due) = self.due.iter().min_by_key(|(_, due)| **due)?;
        if *due > now {
            return None;
        }
        let driver = driver.clone();
        self.due.remove(&driver);
        Some(SliceRequest::Delete { driver })
    }
}
