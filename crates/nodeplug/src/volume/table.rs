//! The current state of every volume, with indexes by handle and by target.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::path::{Path, PathBuf};

use tokio::time::Instant;

use super::error::{Error, ErrorKind};
use super::health::Health;
use super::machine::{Progress, Volume};
use super::status::Status;
use crate::runtime::Revision;

/// The problems that a health check found in a volume's mounts, keyed by owner.
pub(super) type Faults = BTreeMap<String, Health>;

#[derive(Debug, Default)]
pub(super) struct Table {
    entries: BTreeMap<String, Entry>,
    /// The volume names, keyed by driver and handle.
    by_handle: HashMap<(String, String), String>,
    /// The volume name and the owner, keyed by resolved target. In the map's order, a path is
    /// directly followed by the paths inside it.
    by_target: BTreeMap<PathBuf, (String, String)>,
}

#[derive(Debug, Clone)]
pub(super) struct Entry {
    pub(super) volume: Volume,
    /// The revision of the record when the host last wrote or read it.
    pub(super) revision: Revision,
    pub(super) error: Option<Error>,
    /// The CSI method that is in flight.
    pub(super) call_in_flight: Option<&'static str>,
    /// A mount without users is kept until this time, because a user that timed out may try again.
    pub(super) keep_unused_until: Option<Instant>,
    /// Whether the record has been compared with the kernel's mounts since it was loaded.
    pub(super) is_reconciled: bool,
    /// The problems that the last check found in published mounts, keyed by owner.
    pub(super) faults: Faults,
}

impl Entry {
    pub(super) fn new(volume: Volume, revision: Revision) -> Self {
        Self {
            volume,
            revision,
            error: None,
            call_in_flight: None,
            keep_unused_until: None,
            is_reconciled: revision == Revision::Missing,
            faults: Faults::new(),
        }
    }

    pub(super) fn status(&self) -> Status {
        let error = self.error.as_ref().map(Error::to_string);
        Status::new(&self.volume, error, self.call_in_flight, &self.faults)
    }

    pub(super) fn has_work_left(&self) -> bool {
        let mut mounts = self.volume.mounts.values();
        mounts.any(|mount| mount.has_no_user_left()) || !self.volume.unfinished_goals().is_empty()
    }
}

impl Table {
    pub(super) fn get(&self, name: &str) -> Option<&Entry> {
        self.entries.get(name)
    }

    /// Returns a copy of the entry, or an error if there is none.
    pub(super) fn get_cloned(&self, name: &str) -> Result<Entry, Error> {
        let entry = self.entries.get(name).cloned();
        entry.ok_or_else(|| Error::new(ErrorKind::NotFound, "there is no such volume"))
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    /// Returns an error if another volume has the same handle, or if one of the volume's targets
    /// overlaps another mount's target.
    pub(super) fn check_conflicts(&self, volume: &Volume) -> Result<(), Error> {
        if let Some(other) = self.by_handle.get(&handle_key(volume))
            && *other != volume.name
        {
            let advice = match self.entries.get(other) {
                Some(entry) if entry.volume.is_node_only() => "unmount its pods first",
                _ if volume.is_node_only() => {
                    "a pod cannot share it, so give the PersistentVolume a volume of its own"
                }
                _ => "mount that volume instead, since any number of owners can share it",
            };
            return Err(Error::conflict(format!(
                "the volume {other} has that handle; {advice}"
            )));
        }

        for (owner, mount) in &volume.mounts {
            let holder = self.by_target.get(&mount.resolved_target);
            if holder.is_some_and(|(name, holder)| *name == volume.name && holder == owner) {
                continue;
            }
            if let Some((path, (other, others_owner))) =
                self.find_overlapping_target(&mount.resolved_target)
            {
                return Err(Error::conflict(format!(
                    "{} is the target of {other} for {others_owner:?}; choose a target that does \
                     not overlap it",
                    path.display()
                )));
            }
        }
        Ok(())
    }

    /// Returns an error if a volume is still being created from the volume or the snapshot with this
    /// handle. Without its source, a repeated `CreateVolume` might never return the copy's handle.
    pub(super) fn check_not_being_copied(&self, driver: &str, handle: &str) -> Result<(), Error> {
        let copy = self.entries().map(|entry| &entry.volume).find(|copy| {
            matches!(copy.creation, Progress::Planned | Progress::Uncertain)
                && copy.driver == driver
                && (copy.options.source.iter()).any(|source| source.handle == handle)
        });
        copy.map_or(Ok(()), |copy| {
            Err(Error::conflict(format!(
                "the volume {} is still being copied from it; wait for that volume, or remove it",
                copy.name
            )))
        })
    }

    pub(super) fn name_for_handle(&self, driver: &str, handle: &str) -> Option<&str> {
        let key = (driver.to_owned(), handle.to_owned());
        self.by_handle.get(&key).map(String::as_str)
    }

    pub(super) fn has_target(&self, resolved: &Path) -> bool {
        self.by_target.contains_key(resolved)
    }

    pub(super) fn overlaps_a_target(&self, resolved: &Path) -> bool {
        self.find_overlapping_target(resolved).is_some()
    }

    /// Stores new faults and returns the previous ones. Returns `None` if the record no longer has
    /// this `revision`. The new faults may then be out of date, so they are discarded.
    pub(super) fn replace_faults(
        &mut self,
        name: &str,
        revision: Revision,
        faults: Faults,
    ) -> Option<Faults> {
        let entry = self.entries.get_mut(name)?;
        (entry.revision == revision).then(|| std::mem::replace(&mut entry.faults, faults))
    }

    /// Returns a target that equals `path`, contains it or is inside it. Targets must not be
    /// nested, because the outer mount would either hide the inner mount, or be impossible to
    /// unmount while the inner mount exists.
    fn find_overlapping_target(&self, path: &Path) -> Option<(&PathBuf, &(String, String))> {
        for outer in path.ancestors() {
            if let Some(found) = self.by_target.get_key_value(outer) {
                return Some(found);
            }
        }
        let mut following = self
            .by_target
            .range::<Path, _>((Bound::Excluded(path), Bound::Unbounded));
        following.next().filter(|(next, _)| next.starts_with(path))
    }

    /// Adds an entry, or replaces the entry with the same name.
    pub(super) fn insert(&mut self, entry: Entry) {
        let volume = &entry.volume;
        self.remove(&volume.name);
        if !volume.csi.handle.is_empty() {
            let name = self.by_handle.entry(handle_key(volume));
            name.or_insert_with(|| volume.name.clone());
        }
        for (owner, mount) in &volume.mounts {
            let holder = (volume.name.clone(), owner.clone());
            self.by_target.insert(mount.resolved_target.clone(), holder);
        }
        self.entries.insert(volume.name.clone(), entry);
    }

    pub(super) fn remove(&mut self, name: &str) {
        let Some(Entry { volume, .. }) = self.entries.remove(name) else {
            return;
        };
        let handle = handle_key(&volume);
        if self.by_handle.get(&handle) == Some(&volume.name) {
            self.by_handle.remove(&handle);
        }
        for mount in volume.mounts.values() {
            self.by_target.remove(&mount.resolved_target);
        }
    }
}

fn handle_key(volume: &Volume) -> (String, String) {
    (volume.driver.clone(), volume.csi.handle.clone())
}
