//! What is known of every resource. It has no I/O and no clock.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::allocation_file::Content;
use super::handler::Endpoint;
use super::resource::DeviceList;
use super::{Allocation, Availability, Resource};

/// How long capacity outlasts its plugin, as with the kubelet.
const GRACE: Duration = Duration::from_secs(300);

#[derive(Debug, Default)]
pub(super) struct Inventory {
    resources: BTreeMap<String, Entry>,
    /// By owner and resource.
    pub(super) allocations: BTreeMap<(String, String), Arc<Allocation>>,
    /// The resources that the file names.
    pub(super) saved: BTreeSet<String>,
    /// Whether the file has been read.
    pub(super) loaded: bool,
    pub(super) unreadable: bool,
}

#[derive(Debug)]
struct Entry {
    /// The latest list of each instance, while its stream is open.
    lists: BTreeMap<u64, (Endpoint, Arc<DeviceList>)>,
    active: Option<u64>,
    /// What the active instance last reported, if one ever has.
    shown: Option<Arc<DeviceList>>,
    offline_since: Option<Instant>,
    owners: Arc<HashMap<String, Arc<str>>>,
}

impl Entry {
    fn has_expired(&self, now: Instant) -> bool {
        self.offline_since.is_some_and(|since| now >= since + GRACE)
    }

    fn view(&self, name: &str, now: Instant) -> Resource {
        let expired = self.has_expired(now);
        let availability = match (self.offline_since, &self.shown) {
            (None, _) => Availability::Ready,
            (Some(_), None) if !expired => Availability::Awaited,
            (Some(_), _) => Availability::Offline,
        };
        let list = self.shown.clone().filter(|_| !expired).unwrap_or_default();
        Resource {
            name: name.into(),
            availability,
            list,
            owners: self.owners.clone(),
        }
    }

    /// While the active instance has no list, a standby that has one serves in its place.
    fn serving(&self) -> Option<&(Endpoint, Arc<DeviceList>)> {
        self.lists
            .get(&self.active?)
            .or_else(|| self.lists.values().next_back())
    }

    fn refresh(&mut self, now: Instant) {
        match self.serving() {
            Some((_, list)) => (self.shown, self.offline_since) = (Some(list.clone()), None),
            None => drop(self.offline_since.get_or_insert(now)),
        }
    }
}

impl Inventory {
    fn entry(&mut self, name: &str, now: Instant) -> &mut Entry {
        let awaited = || Entry {
            lists: BTreeMap::new(),
            active: None,
            shown: None,
            offline_since: Some(now),
            owners: Arc::default(),
        };
        self.resources.entry(name.into()).or_insert_with(awaited)
    }

    pub(super) fn resource(&self, name: &str, now: Instant) -> Option<Resource> {
        Some(self.resources.get(name)?.view(name, now))
    }

    pub(super) fn resources(&self, now: Instant) -> Vec<Resource> {
        self.resources
            .iter()
            .map(|(name, entry)| entry.view(name, now))
            .collect()
    }

    pub(super) fn endpoint(&self, name: &str) -> Option<Endpoint> {
        self.resources
            .get(name)?
            .serving()
            .map(|(endpoint, _)| endpoint.clone())
    }

    /// When capacity next drops with no event to show it.
    pub(super) fn next_expiry(&self, after: Instant) -> Option<Instant> {
        self.resources
            .values()
            .filter_map(|entry| Some(entry.offline_since? + GRACE))
            .filter(|&at| at > after)
            .min()
    }

    pub(super) fn set_list(&mut self, endpoint: &Endpoint, list: Option<DeviceList>, now: Instant) {
        let (generation, entry) = (endpoint.generation(), self.entry(endpoint.name(), now));
        match list {
            Some(list) => entry
                .lists
                .insert(generation, (endpoint.clone(), Arc::new(list))),
            None => entry.lists.remove(&generation),
        };
        entry.refresh(now);
    }

    pub(super) fn activate(&mut self, endpoint: &Endpoint, now: Instant) {
        let entry = self.entry(endpoint.name(), now);
        entry.active = Some(endpoint.generation());
        entry.refresh(now);
    }

    /// Does nothing for an instance that a newer one has displaced.
    pub(super) fn deactivate(&mut self, endpoint: &Endpoint, now: Instant) {
        let entry = self.entry(endpoint.name(), now);
        entry
            .active
            .take_if(|active| *active == endpoint.generation());
        entry.refresh(now);
    }

    pub(super) fn set_owner(
        &mut self,
        name: &str,
        device_ids: &[String],
        owner: Option<&str>,
        now: Instant,
    ) {
        let owners = Arc::make_mut(&mut self.entry(name, now).owners);
        match owner.map(Arc::<str>::from) {
            Some(owner) => owners.extend(device_ids.iter().map(|id| (id.clone(), owner.clone()))),
            None => device_ids.iter().for_each(|id| drop(owners.remove(id))),
        }
    }

    pub(super) fn load(&mut self, content: Content, now: Instant) {
        for name in &content.resources {
            self.entry(name, now);
        }
        for allocation in content.allocations {
            self.set_owner(
                allocation.resource(),
                allocation.device_ids(),
                Some(allocation.owner()),
                now,
            );
            self.allocations.insert(allocation.key(), allocation);
        }
        (self.saved, self.loaded) = (content.resources, true);
    }

    /// What the file should hold. A resource that has been gone for good is not awaited after the next restart.
    pub(super) fn content(&self, now: Instant) -> Content {
        let known = self
            .resources
            .iter()
            .filter(|(_, entry)| !entry.has_expired(now));
        Content::new(
            known.map(|(name, _)| name.clone()).collect(),
            self.allocations.values().cloned().collect(),
        )
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use nodeplug_wire::proto::device::{Device, ListAndWatchResponse};

    use super::super::Manager;
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn capacity_outlasts_its_plugin_by_five_minutes() {
        let dir = tempfile::tempdir().unwrap();
        let manager = Manager::open(dir.path().join("file"));
        let list = ListAndWatchResponse {
            devices: vec![Device {
                id: "d".into(),
                health: "Healthy".into(),
                topology: None,
            }],
        };
        let started = Instant::now();
        manager.edit(|inventory| {
            inventory.entry("left", started).shown = Some(Arc::new(list.into()));
            inventory.entry("awaited", started);
        });
        let counts = || {
            Vec::from_iter(
                manager
                    .resources()
                    .iter()
                    .map(|r| (r.availability(), r.capacity(), r.allocatable())),
            )
        };
        let mut watch = manager.watch();
        watch.changed().await;
        assert_eq!(
            counts(),
            [(Availability::Awaited, 0, 0), (Availability::Offline, 1, 0)]
        );
        watch.changed().await;
        assert_eq!(
            (started.elapsed(), counts()),
            (GRACE, vec![(Availability::Offline, 0, 0); 2])
        );
        assert!(watch.changed().now_or_never().is_none());
    }
}
