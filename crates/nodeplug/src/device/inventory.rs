//! What is known of every resource. It has no I/O and no clock.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::allocation::{Allocation, AllocationKey};
use super::endpoint::Endpoint;
use super::file_content::FileContent;
use super::resource::{Availability, DeviceList, Resource};

/// How long capacity outlasts its plugin, as with the kubelet.
const GRACE_PERIOD: Duration = Duration::from_secs(300);

#[derive(Debug, Default)]
pub(super) struct Inventory {
    /// By name. A resource stays here once it is known.
    resources: BTreeMap<String, Entry>,
    allocations: BTreeMap<AllocationKey, Arc<Allocation>>,
}

/// One resource. Its plugin has several instances during a rolling update.
#[derive(Debug)]
struct Entry {
    /// The instances that have a current list, by generation.
    listings: BTreeMap<u64, Listing>,
    /// The generation of the active instance.
    active: Option<u64>,
    /// The list of the instance that serves, or served last. `None` until one has.
    last_list: Option<Arc<DeviceList>>,
    /// Since when no instance has served. `None` while one does.
    offline_since: Option<Instant>,
    /// The owner of each reserved or allocated device. A [`Resource`] shares it, so it is copied on
    /// write.
    owners: Arc<HashMap<String, Arc<str>>>,
}

/// An instance, and its latest list.
#[derive(Debug)]
struct Listing {
    endpoint: Endpoint,
    list: Arc<DeviceList>,
}

impl Entry {
    fn awaited(now: Instant) -> Self {
        Self {
            listings: BTreeMap::new(),
            active: None,
            last_list: None,
            offline_since: Some(now),
            owners: Arc::default(),
        }
    }

    /// When the grace period ends, if no instance serves.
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

    fn to_resource(&self, name: &str, now: Instant) -> Resource {
        let list = match &self.last_list {
            Some(list) if !self.has_expired(now) => list.clone(),
            _ => Arc::default(),
        };
        Resource {
            name: name.into(),
            availability: self.availability(now),
            list,
            owners: self.owners.clone(),
        }
    }

    /// The instance whose devices are handed out. There is none unless one is active.
    fn serving(&self) -> Option<&Listing> {
        let active = self.active?;
        if let Some(listing) = self.listings.get(&active) {
            return Some(listing);
        }
        // While the active instance has no list, a standby that has one serves in its place.
        self.listings.values().next_back()
    }

    /// Brings `last_list` and `offline_since` up to date after a change of the instances.
    fn refresh(&mut self, now: Instant) {
        if let Some(listing) = self.serving() {
            self.last_list = Some(listing.list.clone());
            self.offline_since = None;
        } else if self.offline_since.is_none() {
            self.offline_since = Some(now);
        }
    }
}

/// Resources, and the instances of their plugins.
impl Inventory {
    pub(super) fn resource(&self, name: &str, now: Instant) -> Option<Resource> {
        let entry = self.resources.get(name)?;
        Some(entry.to_resource(name, now))
    }

    pub(super) fn resources(&self, now: Instant) -> Vec<Resource> {
        self.resources
            .iter()
            .map(|(name, entry)| entry.to_resource(name, now))
            .collect()
    }

    /// The instance to call for a resource.
    pub(super) fn endpoint(&self, name: &str) -> Option<Endpoint> {
        let listing = self.resources.get(name)?.serving()?;
        Some(listing.endpoint.clone())
    }

    /// When a grace period next ends, which changes a resource without any edit.
    pub(super) fn next_expiry(&self, after: Instant) -> Option<Instant> {
        let expiries = self.resources.values().filter_map(Entry::expiry);
        expiries.filter(|&expiry| expiry > after).min()
    }

    pub(super) fn set_list(&mut self, endpoint: &Endpoint, list: DeviceList, now: Instant) {
        let listing = Listing {
            endpoint: endpoint.clone(),
            list: Arc::new(list),
        };
        let entry = self.entry(endpoint.resource(), now);
        entry.listings.insert(endpoint.generation(), listing);
        entry.refresh(now);
    }

    pub(super) fn remove_list(&mut self, endpoint: &Endpoint, now: Instant) {
        let entry = self.entry(endpoint.resource(), now);
        entry.listings.remove(&endpoint.generation());
        entry.refresh(now);
    }

    pub(super) fn activate(&mut self, endpoint: &Endpoint, now: Instant) {
        let entry = self.entry(endpoint.resource(), now);
        entry.active = Some(endpoint.generation());
        entry.refresh(now);
    }

    /// Does nothing for an instance that a newer one has displaced.
    pub(super) fn deactivate(&mut self, endpoint: &Endpoint, now: Instant) {
        let entry = self.entry(endpoint.resource(), now);
        if entry.active == Some(endpoint.generation()) {
            entry.active = None;
        }
        entry.refresh(now);
    }

    /// The entry of a resource. A new one is awaited from `now`.
    fn entry(&mut self, name: &str, now: Instant) -> &mut Entry {
        self.resources
            .entry(name.into())
            .or_insert_with(|| Entry::awaited(now))
    }
}

/// Owners and their allocations.
impl Inventory {
    /// Every allocation, ordered by owner.
    pub(super) fn allocations(&self) -> impl Iterator<Item = &Allocation> {
        self.allocations.values().map(Arc::as_ref)
    }

    pub(super) fn has_allocations(&self) -> bool {
        !self.allocations.is_empty()
    }

    pub(super) fn allocations_of(&self, owner: &str) -> Vec<Allocation> {
        self.allocations()
            .filter(|allocation| allocation.owner() == owner)
            .cloned()
            .collect()
    }

    pub(super) fn allocation(&self, owner: &str, resource: &str) -> Option<&Allocation> {
        let key = AllocationKey {
            owner: owner.into(),
            resource: resource.into(),
        };
        self.allocations.get(&key).map(Arc::as_ref)
    }

    /// Marks devices as an owner's, so that they are not free.
    pub(super) fn assign(&mut self, resource: &str, ids: &[String], owner: &str, now: Instant) {
        let owner = Arc::<str>::from(owner);
        let owners = Arc::make_mut(&mut self.entry(resource, now).owners);
        for id in ids {
            owners.insert(id.clone(), owner.clone());
        }
    }

    /// Undoes [`assign`](Self::assign).
    pub(super) fn free(&mut self, resource: &str, ids: &[String], now: Instant) {
        let owners = Arc::make_mut(&mut self.entry(resource, now).owners);
        for id in ids {
            owners.remove(id);
        }
    }

    /// Adds an allocation whose devices have been assigned.
    pub(super) fn add_allocation(&mut self, allocation: Arc<Allocation>) {
        self.allocations.insert(allocation.key(), allocation);
    }

    /// Removes an owner's allocations, and frees their devices.
    pub(super) fn remove_owner(&mut self, owner: &str, now: Instant) {
        for allocation in self.allocations_of(owner) {
            self.allocations.remove(&allocation.key());
            self.free(allocation.resource(), allocation.device_ids(), now);
        }
    }

    /// Takes in the file's allocations, and awaits the resources that it names.
    pub(super) fn load(&mut self, content: &FileContent, now: Instant) {
        for name in &content.resources {
            self.entry(name, now);
        }
        for allocation in &content.allocations {
            let ids = allocation.device_ids();
            self.assign(allocation.resource(), ids, allocation.owner(), now);
            self.add_allocation(allocation.clone());
        }
    }

    /// What the file should hold.
    pub(super) fn file_content(&self, now: Instant) -> FileContent {
        let mut resources = BTreeSet::new();
        for (name, entry) in &self.resources {
            // A resource whose grace period has ended need not be awaited after a restart.
            if !entry.has_expired(now) {
                resources.insert(name.clone());
            }
        }
        FileContent {
            resources,
            allocations: self.allocations.values().cloned().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use nodeplug_wire::proto::device::{Device, HEALTHY, ListAndWatchResponse};

    use super::*;

    const GPU: &str = "example.com/gpu";
    const FIVE_MINUTES: Duration = Duration::from_secs(300);
    const JUST_BEFORE: Duration = Duration::from_secs(299);

    #[test]
    fn capacity_outlasts_its_plugin_by_five_minutes() {
        let devices = vec![Device {
            id: "0".into(),
            health: HEALTHY.into(),
            topology: None,
        }];
        let list = DeviceList::from(ListAndWatchResponse { devices });
        let left_at = Instant::now();
        let mut inventory = Inventory::default();
        inventory.entry(GPU, left_at).last_list = Some(Arc::new(list));

        for (elapsed, capacity) in [(Duration::ZERO, 1), (JUST_BEFORE, 1), (FIVE_MINUTES, 0)] {
            let resource = inventory.resource(GPU, left_at + elapsed).unwrap();
            assert_eq!(resource.availability(), Availability::Offline);
            assert_eq!(resource.capacity(), capacity, "after {elapsed:?}");
            assert_eq!(resource.allocatable(), 0);
        }
    }

    #[test]
    fn a_resource_is_awaited_for_five_minutes() {
        let started = Instant::now();
        let mut inventory = Inventory::default();
        inventory.entry(GPU, started);

        for (elapsed, availability) in [
            (Duration::ZERO, Availability::Awaited),
            (JUST_BEFORE, Availability::Awaited),
            (FIVE_MINUTES, Availability::Offline),
        ] {
            let resource = inventory.resource(GPU, started + elapsed).unwrap();
            assert_eq!(resource.availability(), availability, "after {elapsed:?}");
            assert_eq!(resource.capacity(), 0);
            assert_eq!(resource.allocatable(), 0);
        }
    }
}
