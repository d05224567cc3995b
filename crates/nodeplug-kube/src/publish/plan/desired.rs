//! The desired state of the Node and the CSINode, and a record of which existing entries and labels
//! the publisher may remove.
//!
//! A *proposal* is a driver's request to be published. A *pass* is one round of reconciliation, and
//! its *batch* is the set of proposals that it handles.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::devices::Devices;
use super::messages::{Proposal, ProposalId};
use super::objects::Objects;
use super::target::{DeviceCounts, DriverEntry, DriverLabel, Target};

/// The grace period for *orphans*. An orphan is a driver entry that existed before the publisher
/// started, and whose driver has not registered again. Without the grace period, a reboot would
/// erase the node's volume limits.
#[derive(Debug, Clone, Copy)]
enum GracePeriod {
    /// The period starts at the first successful read of the Node and the CSINode, so that an API
    /// server outage does not use it up.
    NotStarted(Duration),
    Until(Instant),
    Over,
}

/// Everything that a pass needs besides the Node and the CSINode. It is kept between passes.
#[derive(Debug)]
pub(super) struct DesiredState {
    published: BTreeMap<String, DriverEntry>,
    /// Proposals that wait for the next pass, oldest first.
    queued: Vec<Proposal>,
    /// The proposals of the current pass.
    batch: Vec<Proposal>,
    devices: Devices,
    migrated_plugins: String,
    /// Whether any of the fields above has changed since the last pass began.
    changed: bool,

    /// Drivers whose entries this publisher has published or may have written. They are not
    /// orphans, so their entries are removed as soon as they are no longer wanted.
    owned_drivers: BTreeSet<String>,
    /// See [`Target::unconfirmed_labels`].
    unconfirmed_labels: BTreeMap<String, String>,
    /// See [`Target::forbidden_labels`].
    forbidden_labels: BTreeSet<DriverLabel>,
    grace: GracePeriod,
    /// Whether the host has attempted to register every plugin that it found at startup. Until
    /// then, a missing driver may still register, so the grace period cannot end.
    host_synced: bool,
}

/// Inputs from the host.
impl DesiredState {
    pub(super) fn new(orphan_grace: Duration, migrated_plugins: String) -> Self {
        Self {
            published: BTreeMap::new(),
            queued: Vec::new(),
            batch: Vec::new(),
            devices: Devices::default(),
            migrated_plugins,
            changed: false,
            owned_drivers: BTreeSet::new(),
            unconfirmed_labels: BTreeMap::new(),
            forbidden_labels: BTreeSet::new(),
            grace: GracePeriod::NotStarted(orphan_grace),
            host_synced: false,
        }
    }

    /// Queues a proposal, and returns the earlier proposal of the same driver that it replaces. An
    /// earlier proposal exists only if the host stopped waiting for it.
    pub(super) fn propose(&mut self, proposal: Proposal) -> Option<Proposal> {
        let mut replaced = None;
        let is_from_same_driver = |queued: &Proposal| queued.name == proposal.name;
        if let Some(index) = self.queued.iter().position(is_from_same_driver) {
            replaced = Some(self.queued.remove(index));
        }
        self.queued.push(proposal);
        self.changed = true;
        replaced
    }

    /// Removes a driver, and returns its unanswered proposals. Such proposals exist only if the
    /// host stopped waiting for them.
    pub(super) fn withdraw(&mut self, name: &str) -> Vec<Proposal> {
        self.published.remove(name);
        self.changed = true;
        let is_from_driver = |proposal: &mut Proposal| proposal.name == name;
        let mut unanswered: Vec<_> = self.batch.extract_if(.., is_from_driver).collect();
        unanswered.extend(self.queued.extract_if(.., is_from_driver));
        unanswered
    }

    pub(super) fn set_volume_limit(&mut self, name: &str, limit: Option<i32>) {
        if let Some(entry) = self.published.get_mut(name)
            && entry.max_volumes != limit
        {
            entry.max_volumes = limit;
            self.changed = true;
        }
    }

    pub(super) fn set_device_counts(&mut self, counts: DeviceCounts) {
        if self.devices.set_counts(counts) {
            self.changed = true;
        }
    }

    pub(super) fn set_host_synced(&mut self) {
        self.host_synced = true;
    }
}

/// Queries that determine when a pass is due.
impl DesiredState {
    pub(super) fn has_changed(&self) -> bool {
        self.changed
    }

    pub(super) fn devices(&self) -> &Devices {
        &self.devices
    }

    pub(super) fn queued_count(&self) -> usize {
        self.queued.len()
    }

    /// Returns whether the proposal's entry is already published.
    pub(super) fn is_published(&self, proposal: &Proposal) -> bool {
        self.published.get(&proposal.name) == Some(&proposal.entry)
    }

    /// Returns when the grace period for orphans ends. Returns `None` if it has not started, if it
    /// is over, or if the host has not synced yet.
    pub(super) fn end_of_grace(&self) -> Option<Instant> {
        match self.grace {
            GracePeriod::Until(end) if self.host_synced => Some(end),
            _ => None,
        }
    }
}

/// The steps of a pass.
impl DesiredState {
    /// Moves the queued proposals into the batch. Later proposals wait for the next pass, so that a
    /// stream of rejected drivers cannot keep this pass from ending.
    pub(super) fn begin_pass(&mut self) {
        self.batch.append(&mut self.queued);
        self.changed = false;
    }

    pub(super) fn batch(&self) -> &[Proposal] {
        &self.batch
    }

    /// Returns the target for freshly read objects, not including the proposals of the batch. Also
    /// updates the grace period and the record of owned drivers and forbidden labels.
    ///
    /// `expected_drivers` are the drivers that have a socket and may still register. Their entries
    /// are kept even after the grace period.
    pub(super) fn compute_base_target(
        &mut self,
        objects: &Objects,
        expected_drivers: &BTreeSet<String>,
        now: Instant,
    ) -> Target {
        let listed = objects.listed_drivers();
        self.owned_drivers
            .retain(|name| listed.contains(name) || self.published.contains_key(name));
        self.forbidden_labels.retain(|label| {
            let Some(entry) = self.published.get(&label.driver) else {
                return false;
            };
            let is_wanted = entry.topology.get(&label.key) == Some(&label.value);
            is_wanted && !objects.has_label(&label.key)
        });

        let mut kept_orphans = &listed - &self.owned_drivers;
        if objects.has_stale_csinode() {
            // The entries belong to an earlier Node. Once this Node becomes the CSINode's owner,
            // other components would mistake them for this Node's drivers.
            kept_orphans.clear();
        }
        let is_grace_over = self.advance_grace_period(now);
        if is_grace_over {
            // Keep the entries of drivers that still have a socket. Such a driver has crashed or is
            // slow to start, and its volumes are still on the node.
            kept_orphans.retain(|name| expected_drivers.contains(name));
        }
        // The pass may write an entry for each proposal, so mark its driver as owned, which lets
        // the entry be removed if the proposal is refused. The exception is a driver that has an
        // orphan entry. That entry must survive a refusal, so it stays an orphan until the proposal
        // is published.
        for proposal in &self.batch {
            if !kept_orphans.contains(&proposal.name) {
                self.owned_drivers.insert(proposal.name.clone());
            }
        }
        Target {
            drivers: self.published.clone(),
            kept_orphans,
            unconfirmed_labels: self.unconfirmed_labels.clone(),
            forbidden_labels: self.forbidden_labels.clone(),
            migrated_plugins: self.migrated_plugins.clone(),
            device_counts: self.devices.compute_wanted_counts(objects, is_grace_over),
        }
    }

    /// Starts or ends the grace period if it is time to, and returns whether it is over.
    fn advance_grace_period(&mut self, now: Instant) -> bool {
        if let GracePeriod::NotStarted(length) = self.grace {
            self.grace = GracePeriod::Until(now + length);
        }
        if self.end_of_grace().is_some_and(|end| end <= now) {
            self.grace = GracePeriod::Over;
        }
        matches!(self.grace, GracePeriod::Over)
    }

    /// Records labels that a write has added, so that they can be rolled back if the pass fails.
    pub(super) fn add_unconfirmed_labels(&mut self, labels: BTreeMap<String, String>) {
        self.unconfirmed_labels.extend(labels);
    }

    /// Omits these labels from later writes, until another writer sets them on the Node.
    pub(super) fn add_forbidden_labels(&mut self, labels: Vec<DriverLabel>) {
        self.forbidden_labels.extend(labels);
    }

    /// Removes a proposal from the batch, and returns whether it was still in the batch.
    pub(super) fn remove_from_batch(&mut self, id: ProposalId) -> bool {
        let before = self.batch.len();
        self.batch.retain(|proposal| proposal.id != id);
        self.batch.len() < before
    }

    /// Ends a successful pass. Returns the proposals that are now published.
    pub(super) fn commit_pass(&mut self) -> Vec<ProposalId> {
        self.unconfirmed_labels.clear();
        let mut accepted = Vec::new();
        for proposal in self.batch.drain(..) {
            accepted.push(proposal.id);
            self.owned_drivers.insert(proposal.name.clone());
            self.published.insert(proposal.name, proposal.entry);
        }
        accepted
    }

    /// Ends a failed pass. Returns all waiting proposals, including the queued ones.
    pub(super) fn abort_pass(&mut self) -> Vec<ProposalId> {
        let waiting = self.batch.drain(..).chain(self.queued.drain(..));
        waiting.map(|proposal| proposal.id).collect()
    }
}
