//! What the host wants the cluster to show, and which of the things there are ours to remove.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::devices::Devices;
use super::messages::{Proposal, ProposalId};
use super::objects::Objects;
use super::target::{DeviceCounts, DriverLabel, Entry, Target};

/// The time for which *orphans* are kept: entries from before our start, whose drivers have not
/// come back. Without it, a reboot would blank the node's volume limits.
#[derive(Debug, Clone, Copy)]
enum Grace {
    /// It starts with the first read, so that an outage does not use it up.
    NotStarted(Duration),
    Until(Instant),
    Over,
}

/// All that a pass needs to know beside the two objects. It lasts from pass to pass.
#[derive(Debug)]
pub(super) struct Desired {
    published: BTreeMap<String, Entry>,
    /// Proposals that wait for the next pass, oldest first.
    queued: Vec<Proposal>,
    /// The proposals of the pass that is under way.
    batch: Vec<Proposal>,
    devices: Devices,
    migrated_plugins: String,
    /// Whether any of the above has changed since the last pass took its batch.
    changed: bool,

    /// Drivers whose entries we have published, or may have written. They are no orphans, so they
    /// go as soon as they are not wanted.
    own_drivers: BTreeSet<String>,
    /// See [`Target::unconfirmed_labels`].
    unconfirmed_labels: BTreeMap<String, String>,
    /// See [`Target::forbidden_labels`].
    forbidden_labels: BTreeSet<DriverLabel>,
    grace: Grace,
    /// Until the host has tried what is on disk, no driver is known to be gone.
    host_synced: bool,
}

/// What the host says.
impl Desired {
    pub(super) fn new(orphan_grace: Duration, migrated_plugins: String) -> Self {
        Self {
            published: BTreeMap::new(),
            queued: Vec::new(),
            batch: Vec::new(),
            devices: Devices::default(),
            migrated_plugins,
            changed: false,
            own_drivers: BTreeSet::new(),
            unconfirmed_labels: BTreeMap::new(),
            forbidden_labels: BTreeSet::new(),
            grace: Grace::NotStarted(orphan_grace),
            host_synced: false,
        }
    }

    /// Queues a proposal, and gives the same driver's earlier one that it replaces. There is such
    /// a one only if the host gave up waiting for it.
    pub(super) fn propose(&mut self, proposal: Proposal) -> Option<Proposal> {
        let mut replaced = None;
        let is_earlier = |queued: &Proposal| queued.name == proposal.name;
        if let Some(index) = self.queued.iter().position(is_earlier) {
            replaced = Some(self.queued.remove(index));
        }
        self.queued.push(proposal);
        self.changed = true;
        replaced
    }

    /// Forgets a driver, and gives those of its proposals that have had no answer. It has such
    /// proposals only if the host gave up waiting for them.
    pub(super) fn withdraw(&mut self, name: &str) -> Vec<Proposal> {
        self.published.remove(name);
        self.changed = true;
        let is_its = |proposal: &mut Proposal| proposal.name == name;
        let mut unanswered: Vec<_> = self.batch.extract_if(.., is_its).collect();
        unanswered.extend(self.queued.extract_if(.., is_its));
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
        if self.devices.set(counts) {
            self.changed = true;
        }
    }

    pub(super) fn set_host_synced(&mut self) {
        self.host_synced = true;
    }
}

/// What decides when a pass is due.
impl Desired {
    pub(super) fn has_changed(&self) -> bool {
        self.changed
    }

    pub(super) fn devices(&self) -> &Devices {
        &self.devices
    }

    pub(super) fn queued(&self) -> usize {
        self.queued.len()
    }

    /// Whether a proposal asks for what is published already.
    pub(super) fn is_published(&self, proposal: &Proposal) -> bool {
        self.published.get(&proposal.name) == Some(&proposal.entry)
    }

    /// When the orphans are due to go, if that is still to come.
    pub(super) fn end_of_grace(&self) -> Option<Instant> {
        match self.grace {
            Grace::Until(end) if self.host_synced => Some(end),
            _ => None,
        }
    }
}

/// The course of a pass.
impl Desired {
    /// Makes the queued proposals the batch. Later ones wait for the next pass, so that a stream
    /// of bad drivers cannot keep this one from ending.
    pub(super) fn begin_pass(&mut self) {
        self.batch.append(&mut self.queued);
        self.changed = false;
    }

    pub(super) fn batch(&self) -> &[Proposal] {
        &self.batch
    }

    /// The target for objects that have just been read, without the batch.
    pub(super) fn base_target(
        &mut self,
        objects: &Objects,
        expected_drivers: &BTreeSet<String>,
        now: Instant,
    ) -> Target {
        let listed = objects.listed_drivers();
        self.own_drivers
            .retain(|name| listed.contains(name) || self.published.contains_key(name));
        self.forbidden_labels.retain(|label| {
            let Some(entry) = self.published.get(&label.driver) else {
                return false;
            };
            let is_wanted = entry.topology.get(&label.key) == Some(&label.value);
            is_wanted && !objects.has_label(&label.key)
        });

        let mut kept_orphans = &listed - &self.own_drivers;
        if objects.has_stale_csinode() {
            // Once we have made this Node the owner, others would take those entries for its own.
            kept_orphans.clear();
        }
        let is_grace_over = self.is_grace_over(now);
        if is_grace_over {
            // A driver that has crashed, or is slow to start, still has its volumes on the node.
            kept_orphans.retain(|name| expected_drivers.contains(name));
        }
        // An orphan's entry does not become ours through a proposal that may yet be refused.
        for proposal in &self.batch {
            if !kept_orphans.contains(&proposal.name) {
                self.own_drivers.insert(proposal.name.clone());
            }
        }
        Target {
            drivers: self.published.clone(),
            kept_orphans,
            unconfirmed_labels: self.unconfirmed_labels.clone(),
            forbidden_labels: self.forbidden_labels.clone(),
            migrated_plugins: self.migrated_plugins.clone(),
            device_counts: self.devices.wanted(&objects.node, is_grace_over),
        }
    }

    fn is_grace_over(&mut self, now: Instant) -> bool {
        if let Grace::NotStarted(length) = self.grace {
            self.grace = Grace::Until(now + length);
        }
        if self.end_of_grace().is_some_and(|end| end <= now) {
            self.grace = Grace::Over;
        }
        matches!(self.grace, Grace::Over)
    }

    /// Notes labels that a write has added, so that they can be taken back.
    pub(super) fn add_unconfirmed_labels(&mut self, labels: BTreeMap<String, String>) {
        self.unconfirmed_labels.extend(labels);
    }

    /// Leaves these labels out from now on, until somebody else puts them on the Node.
    pub(super) fn add_forbidden_labels(&mut self, labels: Vec<DriverLabel>) {
        self.forbidden_labels.extend(labels);
    }

    /// Takes a proposal out of the batch, and says whether it was still there.
    pub(super) fn remove_from_batch(&mut self, id: ProposalId) -> bool {
        let before = self.batch.len();
        self.batch.retain(|proposal| proposal.id != id);
        self.batch.len() < before
    }

    /// Ends a pass that has written its target. Gives the proposals that are now published.
    pub(super) fn commit_pass(&mut self) -> Vec<ProposalId> {
        self.unconfirmed_labels.clear();
        let mut accepted = Vec::new();
        for proposal in self.batch.drain(..) {
            accepted.push(proposal.id);
            self.own_drivers.insert(proposal.name.clone());
            self.published.insert(proposal.name, proposal.entry);
        }
        accepted
    }

    /// Ends a pass that has failed. Gives every proposal that waits, queued ones too.
    pub(super) fn abort_pass(&mut self) -> Vec<ProposalId> {
        let waiting = self.batch.drain(..).chain(self.queued.drain(..));
        waiting.map(|proposal| proposal.id).collect()
    }
}
