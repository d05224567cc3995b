//! Every volume as it is at this moment, and which of them has each handle and each target.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::path::{Path, PathBuf};

use tokio::time::Instant;

use super::error::{Error, ErrorKind};
use super::health::Health;
use super::machine::{Origin, Volume};
use super::status::Status;
use crate::runtime::Revision;

pub(super) type Faults = BTreeMap<String, Health>;

#[derive(Debug, Default)]
pub(super) struct Table {
    entries: BTreeMap<String, Entry>,
    /// Why some names cannot be used, by name.
    pub(super) unusable: BTreeMap<String, String>,
    /// Why the directory of records cannot be listed.
    pub(super) unlisted: Option<String>,
    /// The volume's name, by its driver and its handle.
    handles: HashMap<(String, String), String>,
    /// The volume's name and the owner, by resolved target. In this order, a path is followed by those inside it.
    targets: BTreeMap<PathBuf, (String, String)>,
}

#[derive(Debug, Clone)]
pub(super) struct Entry {
    pub(super) volume: Volume,
    /// What its record was when the host last wrote or read it.
    pub(super) revision: Revision,
    pub(super) error: Option<Error>,
    /// The method that is in flight.
    pub(super) call: Option<&'static str>,
    /// Until then, a mount is kept for a user who has given up waiting, and may ask again.
    pub(super) keep_unused_until: Option<Instant>,
    /// Whether the record has been compared with the kernel's mounts since it was loaded.
    pub(super) is_reconciled: bool,
    /// What the last check has found wrong with published mounts, by owner.
    pub(super) faults: Faults,
}

impl Entry {
    pub(super) fn new(volume: Volume, revision: Revision) -> Self {
        Self {
            volume,
            revision,
            error: None,
            call: None,
            keep_unused_until: None,
            is_reconciled: revision == Revision::Missing,
            faults: Faults::new(),
        }
    }

    pub(super) fn status(&self) -> Status {
        let error = self.error.as_ref().map(Error::to_string);
        Status::of(&self.volume, error, self.call, &self.faults)
    }

    pub(super) fn has_work_left(&self) -> bool {
        let mut mounts = self.volume.mounts.values();
        mounts.any(|mount| mount.has_no_user_left()) || !self.volume.unfinished().is_empty()
    }
}

impl Table {
    pub(super) fn get(&self, name: &str) -> Option<&Entry> {
        self.entries.get(name)
    }

    /// A copy of the entry, or the reason why there is none.
    pub(super) fn find(&self, name: &str) -> Result<Entry, Error> {
        match (self.entries.get(name), self.unusable.get(name)) {
            (Some(entry), _) => Ok(entry.clone()),
            (None, Some(problem)) => Err(Error::disk(problem)),
            (None, None) => Err(Error::new(ErrorKind::NotFound, "there is no such volume")),
        }
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    /// Fails if another volume has this one's handle, or another mount has one of its targets.
    pub(super) fn check(&self, volume: &Volume) -> Result<(), Error> {
        if let Some(other) = self.handles.get(&handle_of(volume))
            && *other != volume.name
        {
            let advice = match self.entries.get(other) {
                Some(entry) if entry.volume.origin == Origin::Pod => "unmount its pods first",
                _ => "mount that one, for any number of owners",
            };
            return Err(Error::conflict(format!(
                "the volume {other} has that handle; {advice}"
            )));
        }

        for (owner, mount) in &volume.mounts {
            let holder = self.targets.get(&mount.resolved_target);
            if holder.is_some_and(|(name, holder)| *name == volume.name && holder == owner) {
                continue;
            }
            if let Some((path, (other, others_owner))) = self.overlapping(&mount.resolved_target) {
                return Err(Error::conflict(format!(
                    "{} is the target of {other} for {others_owner:?}; choose one apart from it",
                    path.display()
                )));
            }
        }
        Ok(())
    }

    pub(super) fn has_target(&self, resolved: &Path) -> bool {
        self.targets.contains_key(resolved)
    }

    pub(super) fn overlaps_a_target(&self, resolved: &Path) -> bool {
        self.overlapping(resolved).is_some()
    }

    /// Returns the faults before, or `None` if the volume has changed since its record had this
    /// `revision`. The new faults may then be out of date, and are dropped.
    pub(super) fn replace_faults(
        &mut self,
        name: &str,
        revision: Revision,
        faults: Faults,
    ) -> Option<Faults> {
        let entry = self.entries.get_mut(name)?;
        (entry.revision == revision).then(|| std::mem::replace(&mut entry.faults, faults))
    }

    /// A target at, around or inside `path`. The outer of two hides the inner, or is kept from
    /// unmounting by it.
    fn overlapping(&self, path: &Path) -> Option<(&PathBuf, &(String, String))> {
        for outer in path.ancestors() {
            if let Some(found) = self.targets.get_key_value(outer) {
                return Some(found);
            }
        }
        let mut following = self
            .targets
            .range::<Path, _>((Bound::Excluded(path), Bound::Unbounded));
        following.next().filter(|(next, _)| next.starts_with(path))
    }

    /// Adds an entry, or replaces the one of its name.
    pub(super) fn put(&mut self, entry: Entry) {
        let volume = &entry.volume;
        self.remove(&volume.name);
        if !volume.csi.handle.is_empty() {
            let name = self.handles.entry(handle_of(volume));
            name.or_insert_with(|| volume.name.clone());
        }
        for (owner, mount) in &volume.mounts {
            let holder = (volume.name.clone(), owner.clone());
            self.targets.insert(mount.resolved_target.clone(), holder);
        }
        self.entries.insert(volume.name.clone(), entry);
    }

    pub(super) fn remove(&mut self, name: &str) {
        let Some(Entry { volume, .. }) = self.entries.remove(name) else {
            return;
        };
        let handle = handle_of(&volume);
        if self.handles.get(&handle) == Some(&volume.name) {
            self.handles.remove(&handle);
        }
        for mount in volume.mounts.values() {
            self.targets.remove(&mount.resolved_target);
        }
    }
}

fn handle_of(volume: &Volume) -> (String, String) {
    (volume.driver.clone(), volume.csi.handle.clone())
}
