//! The CSI volumes that pods have mounted, with what the background checks need to know about them.
//!
//! This is kept only in memory. After a restart, it is filled again from each pod.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use nodeplug_util::lock;

use crate::pods::metrics::Measurement;
use crate::pods::pod::Pod;

/// The volumes, by their names in the volume manager. Clones share the table.
#[derive(Clone, Default)]
pub(in crate::pods) struct MonitoredVolumes(Arc<Mutex<HashMap<String, MonitoredVolume>>>);

#[derive(Clone, Default)]
pub(super) struct MonitoredVolume {
    /// The users, by their pod's UID and the pod's name for the volume.
    users: BTreeMap<(String, String), User>,
    pub(super) is_migrated: bool,
    /// The size that the volume is known to have on this node.
    pub(super) size: Option<u64>,
    /// Whether the driver has refused to expand the volume while it is mounted.
    pub(super) needs_unmount_to_expand: bool,
    pub(super) measurement: Option<Measurement>,
    /// The owners of the mounts that had a problem at the last measurement.
    pub(super) abnormal_owners: BTreeSet<String>,
}

/// One volume of one pod.
#[derive(Clone)]
pub(super) struct User {
    pub(super) pod: Pod,
    pub(super) volume_name: String,
    /// The owner of its mount in the volume manager.
    pub(super) owner: String,
    pub(super) claim_name: Option<String>,
    pub(super) is_read_only: bool,
    /// False until the mount has succeeded, and again once the unmount has begun.
    pub(super) is_ready: bool,
}

impl MonitoredVolume {
    pub(super) fn ready_users(&self) -> impl Iterator<Item = &User> {
        self.users.values().filter(|user| user.is_ready)
    }
}

impl MonitoredVolumes {
    /// Adds or updates a user. A user that is ready stays so, because a republish adds it again.
    pub(super) fn add_user(&self, volume: &str, mut user: User) {
        let mut volumes = lock(&self.0);
        let users = &mut volumes.entry(volume.to_owned()).or_default().users;
        let key = (user.pod.uid().to_owned(), user.volume_name.clone());
        user.is_ready |= users.get(&key).is_some_and(|known| known.is_ready);
        users.insert(key, user);
    }

    pub(super) fn has_user(&self, volume: &str, uid: &str, volume_name: &str) -> bool {
        let key = (uid.to_owned(), volume_name.to_owned());
        self.with(volume, |it| it.users.contains_key(&key)) == Some(true)
    }

    pub(super) fn begin_unmount(&self, volume: &str, uid: &str, volume_name: &str) {
        let key = (uid.to_owned(), volume_name.to_owned());
        self.with(volume, |it| {
            it.users.get_mut(&key).map(|user| user.is_ready = false)
        });
    }

    /// Removes a user, and the volume if that was its last user.
    pub(super) fn remove_user(&self, volume: &str, uid: &str, volume_name: &str) {
        let mut volumes = lock(&self.0);
        if let Some(known) = volumes.get_mut(volume) {
            known
                .users
                .remove(&(uid.to_owned(), volume_name.to_owned()));
            if known.users.is_empty() {
                volumes.remove(volume);
            }
        }
    }

    /// Reads or changes a volume, if any pod has it.
    pub(super) fn with<T>(
        &self,
        volume: &str,
        use_volume: impl FnOnce(&mut MonitoredVolume) -> T,
    ) -> Option<T> {
        lock(&self.0).get_mut(volume).map(use_volume)
    }

    pub(super) fn ready_users(&self, volume: &str) -> Vec<User> {
        self.with(volume, |it| it.ready_users().cloned().collect())
            .unwrap_or_default()
    }

    pub(in crate::pods) fn is_migrated(&self, driver: &str, handle: &str) -> bool {
        let volume =
            super::paths::manager_volume_name(&super::paths::csi_unique_name(driver, handle));
        self.with(&volume, |it| it.is_migrated) == Some(true)
    }

    /// Returns the last measurement of each claim, by its namespace and name.
    pub(in crate::pods) fn measurements(&self) -> BTreeMap<(String, String), Measurement> {
        let mut claims = BTreeMap::new();
        for volume in lock(&self.0).values() {
            for user in volume.ready_users() {
                if let (Some(claim), Some(measurement)) = (&user.claim_name, &volume.measurement) {
                    claims.insert(
                        (user.pod.namespace().to_owned(), claim.clone()),
                        measurement.clone(),
                    );
                }
            }
        }
        claims
    }
}
