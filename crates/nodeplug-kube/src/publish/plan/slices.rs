//! Decides when to delete the ResourceSlices of a DRA driver that is gone, so that no more pods are
//! scheduled onto its devices.
//!
//! A driver's slices are deleted 30 s after its last instance is gone. A driver may also have been
//! removed while the host was down, in which case no registry change reports it. The node's slices
//! are therefore listed once, after the orphan grace period, which gives drivers time to register
//! again after startup.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use nodeplug::State;

use super::ApiError;

/// The delay before deletion. As in the kubelet, it is long enough for a driver's pod to be
/// replaced.
const DELETION_DELAY: Duration = Duration::from_secs(30);
const RETRY_DELAY: Duration = Duration::from_secs(10);

/// A request to the API server. Report its result before polling for the next request.
#[derive(Debug, PartialEq, Eq)]
pub(in crate::publish) enum SliceRequest {
    /// Lists the node's slices. Pass the result to [`SliceCleanup::handle_list_result`].
    List,
    /// Deletes a driver's slices. Pass the result to [`SliceCleanup::handle_delete_result`].
    Delete { driver: String },
}

#[derive(Debug, Clone, Copy)]
enum ListingState {
    /// The publisher is not ready yet, or the host has not yet attempted to register every plugin
    /// that it found at startup.
    Waiting,
    Due(Instant),
    Done,
}

/// Tracks the live DRA drivers, and when the slices of the other drivers are due for deletion.
#[derive(Debug)]
pub(in crate::publish) struct SliceCleanup {
    orphan_grace: Duration,
    /// Nothing is deleted until the publisher has brought the Node and the CSINode up to date once,
    /// because the node may turn out to belong to a kubelet.
    publisher_ready: bool,
    listing: ListingState,
    /// The generations of each driver's live instances. No set is empty.
    instances: HashMap<String, BTreeSet<u64>>,
    deletions_due: BTreeMap<String, Instant>,
    has_warned: bool,
}

impl SliceCleanup {
    pub(in crate::publish) fn new(orphan_grace: Duration) -> Self {
        Self {
            orphan_grace,
            publisher_ready: false,
            listing: ListingState::Waiting,
            instances: HashMap::new(),
            deletions_due: BTreeMap::new(),
            has_warned: false,
        }
    }

    /// Records that the publisher has brought the Node and the CSINode up to date for the first
    /// time.
    pub(in crate::publish) fn handle_publisher_ready(&mut self) {
        self.publisher_ready = true;
    }

    /// Schedules the one-time listing. Call this once the publisher is ready and the host has
    /// attempted to register every plugin that it found at startup.
    pub(in crate::publish) fn handle_host_synced(&mut self, now: Instant) {
        self.listing = ListingState::Due(now + self.orphan_grace.max(DELETION_DELAY));
    }

    /// Records the state of a driver instance, which is `None` if the instance has been removed.
    pub(in crate::publish) fn handle_instance_state(
        &mut self,
        driver: &str,
        generation: u64,
        state: Option<State>,
        now: Instant,
    ) {
        if let Some(State::Pending | State::Registered) = state {
            let instances = self.instances.entry(driver.into()).or_default();
            instances.insert(generation);
            self.deletions_due.remove(driver);
            return;
        }

        // As in the kubelet, an unreachable instance is treated like a removed one.
        let Some(instances) = self.instances.get_mut(driver) else {
            return;
        };
        instances.remove(&generation);
        if instances.is_empty() {
            self.instances.remove(driver);
            self.deletions_due
                .insert(driver.into(), now + DELETION_DELAY);
        }
    }

    /// Handles missed registry changes. Every instance is treated as removed until it is reported
    /// as live again.
    pub(in crate::publish) fn handle_missed_changes(&mut self, now: Instant) {
        for (driver, _) in self.instances.drain() {
            self.deletions_due.insert(driver, now + DELETION_DELAY);
        }
    }

    /// Handles the result of [`SliceRequest::List`], which is the drivers that have slices on this
    /// node.
    pub(in crate::publish) fn handle_list_result(
        &mut self,
        result: Result<Vec<String>, ApiError>,
        now: Instant,
    ) {
        match result {
            Ok(drivers) => {
                for driver in drivers {
                    if !self.instances.contains_key(&driver) {
                        self.deletions_due.entry(driver).or_insert(now);
                    }
                }
            }
            // Do not retry. Credentials that are not allowed to list slices could not delete them
            // either.
            Err(error) if !error.should_retry() => {}
            Err(_) => self.listing = ListingState::Due(now + RETRY_DELAY),
        }
    }

    /// Handles the result of [`SliceRequest::Delete`]. The first time that the API server rejects a
    /// deletion, returns a warning to log.
    pub(in crate::publish) fn handle_delete_result(
        &mut self,
        driver: String,
        result: Result<(), ApiError>,
        now: Instant,
    ) -> Option<String> {
        let Err(error) = result else {
            return None;
        };
        self.deletions_due.insert(driver, now + RETRY_DELAY);

        if error.should_retry() || self.has_warned {
            return None;
        }
        self.has_warned = true;
        Some(format!("cannot delete ResourceSlices: {}", error.message()))
    }

    /// Returns when [`poll_request`](Self::poll_request) will next return a request.
    pub(in crate::publish) fn next_deadline(&self) -> Option<Instant> {
        if !self.publisher_ready {
            return None;
        }
        let listing = match self.listing {
            ListingState::Due(at) => Some(at),
            ListingState::Waiting | ListingState::Done => None,
        };
        self.deletions_due.values().copied().chain(listing).min()
    }

    /// Returns the request that is due, if any.
    pub(in crate::publish) fn poll_request(&mut self, now: Instant) -> Option<SliceRequest> {
        if !self.publisher_ready {
            return None;
        }
        if matches!(self.listing, ListingState::Due(at) if at <= now) {
            self.listing = ListingState::Done;
            return Some(SliceRequest::List);
        }

        let (driver, due) = self.deletions_due.iter().min_by_key(|(_, due)| **due)?;
        if *due > now {
            return None;
        }
        let driver = driver.clone();
        self.deletions_due.remove(&driver);
        Some(SliceRequest::Delete { driver })
    }
}
