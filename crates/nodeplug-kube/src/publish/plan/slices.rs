//! When to delete the ResourceSlices of a DRA driver that has left, so that no more pods are
//! scheduled onto its devices.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

/// Which DRA drivers are there, and when the slices of the others are due to go.
#[derive(Debug, Default)]
pub(in crate::publish) struct SliceCleanup {
    /// The generations of each driver's live instances. No set is empty.
    instances: HashMap<String, BTreeSet<u64>>,
    due: BTreeMap<String, Instant>,
}

impl SliceCleanup {
    /// Long enough for a driver's pod to be replaced, as with the kubelet.
    pub(in crate::publish) const DELAY: Duration = Duration::from_secs(30);
    pub(in crate::publish) const RETRY: Duration = Duration::from_secs(10);

    /// An instance is live.
    pub(in crate::publish) fn handle_live(&mut self, driver: &str, generation: u64) {
        self.instances
            .entry(driver.into())
            .or_default()
            .insert(generation);
        self.due.remove(driver);
    }

    /// An instance has been removed, or has died.
    pub(in crate::publish) fn handle_gone(&mut self, driver: &str, generation: u64, now: Instant) {
        let Some(instances) = self.instances.get_mut(driver) else {
            return;
        };
        instances.remove(&generation);
        if instances.is_empty() {
            self.instances.remove(driver);
            self.due.insert(driver.into(), now + Self::DELAY);
        }
    }

    /// Changes have been missed, so every instance counts as gone until it is reported live again.
    pub(in crate::publish) fn handle_reset(&mut self, now: Instant) {
        for (driver, _) in self.instances.drain() {
            self.due.insert(driver, now + Self::DELAY);
        }
    }

    /// The cluster has slices of this driver, which may have left while the host was down.
    pub(in crate::publish) fn handle_listed(&mut self, driver: String, now: Instant) {
        if !self.instances.contains_key(&driver) {
            self.due.entry(driver).or_insert(now);
        }
    }

    /// The slices of a driver from [`pop_due`](Self::pop_due) could not be deleted.
    pub(in crate::publish) fn handle_failure(&mut self, driver: String, now: Instant) {
        self.due.insert(driver, now + Self::RETRY);
    }

    pub(in crate::publish) fn next_deadline(&self) -> Option<Instant> {
        self.due.values().min().copied()
    }

    /// A driver whose slices are to be deleted now.
    pub(in crate::publish) fn pop_due(&mut self, now: Instant) -> Option<String> {
        let (driver, due) = self.due.iter().min_by_key(|(_, due)| **due)?;
        if *due > now {
            return None;
        }
        let driver = driver.clone();
        self.due.remove(&driver);
        Some(driver)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Driver `a` with the instances 1 and 2.
    fn two_instances() -> (SliceCleanup, Instant) {
        let mut cleanup = SliceCleanup::default();
        cleanup.handle_live("a", 1);
        cleanup.handle_live("a", 2);
        (cleanup, Instant::now())
    }

    #[test]
    fn slices_go_thirty_seconds_after_the_last_instance() {
        let (mut cleanup, now) = two_instances();
        cleanup.handle_gone("a", 1, now);
        assert_eq!(cleanup.next_deadline(), None);
        cleanup.handle_gone("a", 2, now);
        assert_eq!(cleanup.pop_due(now + Duration::from_secs(29)), None);
        assert_eq!(cleanup.pop_due(now + Duration::from_secs(30)).unwrap(), "a");
    }

    #[test]
    fn a_driver_that_is_back_in_time_keeps_its_slices() {
        let (mut cleanup, now) = two_instances();
        cleanup.handle_reset(now);
        assert!(cleanup.next_deadline().is_some());
        cleanup.handle_live("a", 3);
        assert_eq!(cleanup.next_deadline(), None);
    }

    #[test]
    fn of_the_listed_drivers_only_those_with_no_instance_are_due() {
        let (mut cleanup, now) = two_instances();
        cleanup.handle_listed("a".into(), now);
        cleanup.handle_listed("b".into(), now);
        assert_eq!(cleanup.pop_due(now).unwrap(), "b");
        assert_eq!(cleanup.next_deadline(), None);
    }

    #[test]
    fn a_failed_deletion_is_tried_again() {
        let (mut cleanup, now) = two_instances();
        cleanup.handle_failure("b".into(), now);
        assert_eq!(cleanup.pop_due(now), None);
        assert_eq!(cleanup.pop_due(now + SliceCleanup::RETRY).unwrap(), "b");
    }
}
