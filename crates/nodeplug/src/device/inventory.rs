//! What is known of every resource. It has no I/O and no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::endpoint::Endpoint;
use super::error::Error;
use super::file_content::FileContent;
use super::holdings::{Holdings, Merged};
use super::resource::{Availability, DeviceList, Resource};
use crate::runtime::lock;

/// How long capacity outlasts its plugin, as with the kubelet.
const GRACE_PERIOD: Duration = Duration::from_secs(300);

/// The inventory, with those who watch it.
#[derive(Debug, Default)]
pub(super) struct SharedInventory {
    inventory: Mutex<Inventory>,
    changes: watch::Sender<()>,
}

impl SharedInventory {
    /// Locks it for reading. A change that shows goes through [`edit`](Self::edit).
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
    /// By name.
    resources: BTreeMap<String, Entry>,
    pub(super) holdings: Holdings,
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

    /// Whether nothing is left of it: no instance, no owner and no grace.
    fn has_departed(&self, name: &str, holdings: &Holdings, now: Instant) -> bool {
        self.has_expired(now)
            && self.active.is_none()
            && self.listings.is_empty()
            && holdings.owners(name).is_none()
    }

    /// `None` once it has departed.
    fn to_resource(&self, name: &str, holdings: &Holdings, now: Instant) -> Option<Resource> {
        if self.has_departed(name, holdings, now) {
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
            owners: holdings.owners(name).cloned().unwrap_or_default(),
        })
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
        entry.to_resource(name, &self.holdings, now)
    }

    pub(super) fn resources(&self, now: Instant) -> Vec<Resource> {
        self.resources
            .iter()
            .filter_map(|(name, entry)| entry.to_resource(name, &self.holdings, now))
            .collect()
    }

    /// A resource whose plugin is there, and the instance to call for it.
    pub(super) fn ready(&self, name: &str, now: Instant) -> Result<(Resource, Endpoint), Error> {
        let Some(resource) = self.resource(name, now) else {
            return Err(Error::UnknownResource(name.to_owned()));
        };
        let listing = self.resources.get(name).and_then(Entry::serving);
        match (resource.availability(), listing) {
            (Availability::Ready, Some(listing)) => Ok((resource, listing.endpoint.clone())),
            (Availability::Awaited, _) => Err(Error::Awaited(name.to_owned())),
            _ => Err(Error::Offline(name.to_owned())),
        }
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
        let Some(entry) = self.resources.get_mut(endpoint.resource()) else {
            return;
        };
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
        let Some(entry) = self.resources.get_mut(endpoint.resource()) else {
            return;
        };
        if entry.active == Some(endpoint.generation()) {
            entry.active = None;
        }
        entry.refresh(now);
    }

    /// Frees the memory of what no [`Resource`] shows any more.
    pub(super) fn forget_departed(&mut self, now: Instant) {
        self.resources.retain(|name, entry| {
            if entry.has_expired(now) {
                entry.last_list = None;
            }
            !entry.has_departed(name, &self.holdings, now)
        });
    }

    /// The entry of a resource. A new one is awaited from `now`.
    fn entry(&mut self, name: &str, now: Instant) -> &mut Entry {
        self.resources
            .entry(name.into())
            .or_insert_with(|| Entry::awaited(now))
    }
}

/// The allocation file's view of it.
impl Inventory {
    /// Takes in a file's allocations as [`Holdings::merge`] does, and awaits its resources.
    pub(super) fn merge(&mut self, content: &FileContent, now: Instant) -> Merged {
        for name in &content.resources {
            self.entry(name, now);
        }
        for allocation in content.allocations() {
            self.entry(allocation.resource(), now);
        }
        self.holdings.merge(&content.allocations)
    }

    /// A resource whose grace period has ended need not be awaited after a restart.
    pub(super) fn resources_to_await(&self, now: Instant) -> BTreeSet<String> {
        let mut resources = BTreeSet::new();
        for (name, entry) in &self.resources {
            if !entry.has_expired(now) {
                resources.insert(name.clone());
            }
        }
        resources
    }

    /// What the file should hold.
    pub(super) fn file_content(&self, now: Instant) -> FileContent {
        FileContent {
            resources: self.resources_to_await(now),
            allocations: self.holdings.stored().cloned().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use nodeplug_wire::proto::device::{Device, HEALTHY, ListAndWatchResponse};

    use super::*;
    use crate::device::Request;

    const GPU: &str = "example.com/gpu";
    const FIVE_MINUTES: Duration = Duration::from_secs(300);
    const JUST_BEFORE: Duration = Duration::from_secs(299);

    /// A resource that somebody has a device of is listed for as long as that lasts.
    fn with_an_owner() -> Inventory {
        let mut inventory = Inventory::default();
        inventory.holdings.reserve(&Request::new(GPU, "a", 1), "0");
        inventory
    }

    #[test]
    fn a_resource_with_no_owner_is_forgotten_after_its_grace() {
        let left_at = Instant::now();
        let mut inventory = Inventory::default();
        inventory.entry(GPU, left_at);

        inventory.forget_departed(left_at + JUST_BEFORE);
        assert_eq!(inventory.resources(left_at + JUST_BEFORE).len(), 1);

        assert!(inventory.resource(GPU, left_at + FIVE_MINUTES).is_none());
        inventory.forget_departed(left_at + FIVE_MINUTES);
        assert!(inventory.resources.is_empty());
    }

    #[test]
    fn capacity_outlasts_its_plugin_by_five_minutes() {
        let devices = vec![Device {
            id: "0".into(),
            health: HEALTHY.into(),
            topology: None,
        }];
        let list = DeviceList::from(ListAndWatchResponse { devices });
        let left_at = Instant::now();
        let mut inventory = with_an_owner();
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
        let mut inventory = with_an_owner();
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
