//! The in-memory state of every resource. This module does no I/O and reads no clock.
//!
//! A resource's *serving* instance is the plugin instance that devices are allocated from. A
//! resource is *awaited* until an instance first serves it, or until its grace period ends.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::allocation::Allocation;
use super::allocation_table::{AllocationTable, MergeOutcome};
use super::endpoint::Endpoint;
use super::error::Error;
use super::file_content::FileContent;
use super::request::Request;
use super::resource::{Availability, DeviceList, Resource};
use crate::runtime::lock;

/// How long a resource keeps its capacity after its plugin has gone offline. The kubelet uses the
/// same period.
const GRACE_PERIOD: Duration = Duration::from_secs(300);

/// The inventory behind a mutex, with a channel that notifies watchers of changes.
#[derive(Debug, Default)]
pub(super) struct SharedInventory {
    inventory: Mutex<Inventory>,
    changes: watch::Sender<()>,
}

impl SharedInventory {
    /// Locks the inventory for reading. Make any change that watchers should see through
    /// [`edit`](Self::edit).
    pub(super) fn lock(&self) -> MutexGuard<'_, Inventory> {
        lock(&self.inventory)
    }

    pub(super) fn edit<T>(&self, edit: impl FnOnce(&mut Inventory) -> T) -> T {
        let result = edit(&mut self.lock());
        self.changes.send_replace(());
        result
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }
}

#[derive(Debug, Default)]
pub(super) struct Inventory {
    /// Keyed by resource name.
    resources: BTreeMap<String, Entry>,
    pub(super) allocations: AllocationTable,
}

/// The state of one resource. Its plugin has several instances during a rolling update.
#[derive(Debug)]
struct Entry {
    /// The instances that have a current device list, keyed by generation.
    listed_instances: BTreeMap<u64, ListedInstance>,
    /// The generation of the active instance.
    active_generation: Option<u64>,
    /// The device list of the serving instance. While there is none, it is the last such list, with
    /// no healthy device. `None` until an instance has served.
    last_list: Option<Arc<DeviceList>>,
    /// The time since which no instance has been serving. `None` while one is.
    offline_since: Option<Instant>,
    /// Whether the last instance that served required `PreStartContainer`.
    pre_start_required: Option<bool>,
}

/// An instance of a plugin, with its latest device list.
#[derive(Debug)]
struct ListedInstance {
    endpoint: Endpoint,
    list: Arc<DeviceList>,
}

impl Entry {
    fn new_awaited(now: Instant) -> Self {
        Self {
            listed_instances: BTreeMap::new(),
            active_generation: None,
            last_list: None,
            offline_since: Some(now),
            pre_start_required: None,
        }
    }

    /// Returns the end of the grace period, or `None` while an instance is serving.
    fn expiry(&self) -> Option<Instant> {
        self.offline_since.map(|since| since + GRACE_PERIOD)
    }

    fn has_expired(&self, now: Instant) -> bool {
        self.expiry().is_some_and(|expiry| now >= expiry)
    }

    fn availability(&self, now: Instant) -> Availability {
        if self.offline_since.is_none() {
            Availability::Ready
        } else if self.last_list.is_none() && !self.has_expired(now) {
            Availability::Awaited
        } else {
            Availability::Offline
        }
    }

    /// Whether the resource can be forgotten: it has no instance and no owner, and its grace period
    /// has ended.
    fn is_obsolete(&self, name: &str, allocations: &AllocationTable, now: Instant) -> bool {
        self.has_expired(now)
            && self.active_generation.is_none()
            && self.listed_instances.is_empty()
            && allocations.owners(name).is_none()
    }

    /// Returns a snapshot of the resource, or `None` if the resource is obsolete.
    fn to_resource(
        &self,
        name: &str,
        allocations: &AllocationTable,
        now: Instant,
    ) -> Option<Resource> {
        if self.is_obsolete(name, allocations, now) {
            return None;
        }
        let list = match &self.last_list {
            Some(list) if !self.has_expired(now) => list.clone(),
            _ => Arc::default(),
        };
        Some(Resource {
            name: name.into(),
            availability: self.availability(now),
            list,
            owners: allocations.owners(name).cloned().unwrap_or_default(),
        })
    }

    /// Returns the instance that devices are allocated from, or `None` if no instance is active.
    fn serving_instance(&self) -> Option<&ListedInstance> {
        let active = self.active_generation?;
        if let Some(instance) = self.listed_instances.get(&active) {
            return Some(instance);
        }
        // While the active instance has no list, a standby that has one serves in its place.
        self.listed_instances.values().next_back()
    }

    /// Updates `last_list` and `offline_since` after the instances have changed.
    fn refresh(&mut self, now: Instant) {
        if let Some(instance) = self.serving_instance() {
            (self.last_list, self.pre_start_required) = (
                Some(instance.list.clone()),
                Some(instance.endpoint.requires_pre_start()),
            );
            self.offline_since = None;
        } else if self.offline_since.is_none() {
            self.offline_since = Some(now);
            self.last_list = self
                .last_list
                .take()
                .map(|list| Arc::new(list.without_health()));
        }
    }
}

/// Resources, and the instances of their plugins.
impl Inventory {
    pub(super) fn resource(&self, name: &str, now: Instant) -> Option<Resource> {
        let entry = self.resources.get(name)?;
        entry.to_resource(name, &self.allocations, now)
    }

    pub(super) fn resources(&self, now: Instant) -> Vec<Resource> {
        self.resources
            .iter()
            .filter_map(|(name, entry)| entry.to_resource(name, &self.allocations, now))
            .collect()
    }

    /// Returns a ready resource and the instance to call for it, or an error if it is not ready.
    pub(super) fn ready_resource(
        &self,
        name: &str,
        now: Instant,
    ) -> Result<(Resource, Endpoint), Error> {
        let Some(resource) = self.resource(name, now) else {
            return Err(Error::UnknownResource(name.to_owned()));
        };
        let instance = self.resources.get(name).and_then(Entry::serving_instance);
        match (resource.availability(), instance) {
            (Availability::Ready, Some(instance)) => Ok((resource, instance.endpoint.clone())),
            (Availability::Awaited, _) => Err(Error::Awaited(name.to_owned())),
            _ => Err(Error::Offline(name.to_owned())),
        }
    }

    /// Returns the instance on which to call `PreStartContainer` for an allocation. Returns `None` if
    /// its plugin is absent, and is not known to require that call.
    pub(super) fn endpoint_for_pre_start(
        &self,
        allocation: &Allocation,
        now: Instant,
    ) -> Result<Option<Endpoint>, Error> {
        let last_known = self
            .resources
            .get(allocation.resource())
            .and_then(|entry| entry.pre_start_required);
        match self.ready_resource(allocation.resource(), now) {
            Ok((_, endpoint)) => Ok(Some(endpoint)),
            Err(absent) if last_known.unwrap_or(allocation.pre_start_required) => Err(absent),
            Err(_) => Ok(None),
        }
    }

    /// Reserves each device that the request may have, and returns the other owners that share them.
    pub(super) fn reserve_devices(
        &mut self,
        request: &Request,
        ids: &[String],
        now: Instant,
    ) -> Vec<String> {
        // No plugin may have listed an adopted resource yet.
        self.get_or_insert_entry(&request.resource, now);
        let others = ids
            .iter()
            .flat_map(|id| self.allocations.reserve(request, id));
        BTreeSet::from_iter(others).into_iter().collect()
    }

    /// Returns the next time that a grace period ends. At that time the resource's snapshot
    /// changes, although the inventory has not been edited.
    pub(super) fn next_expiry(&self, after: Instant) -> Option<Instant> {
        let expiries = self.resources.values().filter_map(Entry::expiry);
        expiries.filter(|&expiry| expiry > after).min()
    }

    pub(super) fn set_list(&mut self, endpoint: &Endpoint, list: DeviceList, now: Instant) {
        let instance = ListedInstance {
            endpoint: endpoint.clone(),
            list: Arc::new(list),
        };
        let entry = self.get_or_insert_entry(endpoint.resource(), now);
        entry
            .listed_instances
            .insert(endpoint.generation(), instance);
        entry.refresh(now);
    }

    pub(super) fn remove_list(&mut self, endpoint: &Endpoint, now: Instant) {
        let Some(entry) = self.resources.get_mut(endpoint.resource()) else {
            return;
        };
        entry.listed_instances.remove(&endpoint.generation());
        entry.refresh(now);
    }

    pub(super) fn activate(&mut self, endpoint: &Endpoint, now: Instant) {
        let entry = self.get_or_insert_entry(endpoint.resource(), now);
        entry.active_generation = Some(endpoint.generation());
        entry.refresh(now);
    }

    /// Marks the instance as inactive. Does nothing if a newer instance has already replaced it.
    pub(super) fn deactivate(&mut self, endpoint: &Endpoint, now: Instant) {
        let Some(entry) = self.resources.get_mut(endpoint.resource()) else {
            return;
        };
        if entry.active_generation == Some(endpoint.generation()) {
            entry.active_generation = None;
        }
        entry.refresh(now);
    }

    /// Drops the device lists whose grace period has ended, and the entries that are obsolete. New
    /// [`Resource`] snapshots already omit them.
    pub(super) fn prune_expired(&mut self, now: Instant) {
        self.resources.retain(|name, entry| {
            if entry.has_expired(now) {
                entry.last_list = None;
            }
            !entry.is_obsolete(name, &self.allocations, now)
        });
    }

    /// Returns a resource's entry, and creates it if needed. A new entry is awaited from `now`.
    fn get_or_insert_entry(&mut self, name: &str, now: Instant) -> &mut Entry {
        self.resources
            .entry(name.into())
            .or_insert_with(|| Entry::new_awaited(now))
    }
}

/// Conversion to and from the content of the allocation file.
impl Inventory {
    /// Merges a file's allocations with [`AllocationTable::merge`]. Each resource in the file that
    /// the inventory lacks is added in the awaited state.
    pub(super) fn merge(&mut self, content: &FileContent, now: Instant) -> MergeOutcome {
        for name in &content.resources {
            self.get_or_insert_entry(name, now);
        }
        for allocation in content.allocations() {
            self.get_or_insert_entry(allocation.resource(), now);
        }
        self.allocations.merge(&content.allocations)
    }

    /// Returns the resources to await after a restart: all whose grace period has not ended.
    pub(super) fn resources_to_await(&self, now: Instant) -> BTreeSet<String> {
        let mut resources = BTreeSet::new();
        for (name, entry) in &self.resources {
            if !entry.has_expired(now) {
                resources.insert(name.clone());
            }
        }
        resources
    }

    /// Returns the content that the allocation file should have.
    pub(super) fn file_content(&self, now: Instant) -> FileContent {
        FileContent {
            resources: self.resources_to_await(now),
            allocations: self.allocations.iter().cloned().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use nodeplug_wire::proto::device::{Device, HEALTHY, ListAndWatchResponse};

    use super::*;

    const GPU: &str = "example.com/gpu";
    const FIVE_MINUTES: Duration = Duration::from_secs(300);
    const JUST_UNDER_FIVE_MINUTES: Duration = Duration::from_secs(299);

    /// Returns an inventory in which one device has an owner, which keeps its resource listed.
    fn inventory_with_an_owner() -> Inventory {
        let mut inventory = Inventory::default();
        inventory
            .allocations
            .reserve(&Request::new(GPU, "a", 1), "0");
        inventory
    }

    #[test]
    fn a_resource_with_no_owner_is_forgotten_after_the_grace_period() {
        let offline_at = Instant::now();
        let mut inventory = Inventory::default();
        inventory.get_or_insert_entry(GPU, offline_at);

        inventory.prune_expired(offline_at + JUST_UNDER_FIVE_MINUTES);
        assert_eq!(
            inventory
                .resources(offline_at + JUST_UNDER_FIVE_MINUTES)
                .len(),
            1
        );

        assert!(inventory.resource(GPU, offline_at + FIVE_MINUTES).is_none());
        inventory.prune_expired(offline_at + FIVE_MINUTES);
        assert!(inventory.resources.is_empty());
    }

    #[test]
    fn capacity_is_kept_for_five_minutes_after_the_plugin_goes_offline() {
        let devices = vec![Device {
            id: "0".into(),
            health: HEALTHY.into(),
            topology: None,
        }];
        let list = DeviceList::from(ListAndWatchResponse { devices });
        let offline_at = Instant::now();
        let mut inventory = inventory_with_an_owner();
        let entry = inventory.get_or_insert_entry(GPU, offline_at);
        (entry.last_list, entry.offline_since) = (Some(Arc::new(list)), None);
        entry.refresh(offline_at);

        for (elapsed, capacity) in [
            (Duration::ZERO, 1),
            (JUST_UNDER_FIVE_MINUTES, 1),
            (FIVE_MINUTES, 0),
        ] {
            let resource = inventory.resource(GPU, offline_at + elapsed).unwrap();
            assert_eq!(resource.availability(), Availability::Offline);
            assert_eq!(resource.capacity(), capacity, "after {elapsed:?}");
            assert_eq!(resource.allocatable(), 0);
            assert!(!resource.devices().iter().any(|device| device.is_healthy()));
        }
    }

    #[test]
    fn a_resource_is_awaited_for_five_minutes() {
        let started = Instant::now();
        let mut inventory = inventory_with_an_owner();
        inventory.get_or_insert_entry(GPU, started);

        for (elapsed, availability) in [
            (Duration::ZERO, Availability::Awaited),
            (JUST_UNDER_FIVE_MINUTES, Availability::Awaited),
            (FIVE_MINUTES, Availability::Offline),
        ] {
            let resource = inventory.resource(GPU, started + elapsed).unwrap();
            assert_eq!(resource.availability(), availability, "after {elapsed:?}");
            assert_eq!(resource.capacity(), 0);
            assert_eq!(resource.allocatable(), 0);
        }
    }
}
