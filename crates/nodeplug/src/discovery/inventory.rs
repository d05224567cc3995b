//! What was last seen on disk, and how a fresh look at a path differs from it.

use std::collections::{HashMap, HashSet};
use std::fs::{self, Metadata};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use super::config::Target;
use super::listing::Listing;
use super::pins::Pins;
use super::report::{Change, Stamp};
use super::walk::means_absent;

/// The files that have been found, and the changes that are still to be reported.
#[derive(Debug)]
pub(super) struct Inventory {
    target: Target,
    /// The limit on `known`, and on `symlinks`.
    capacity: usize,
    known: HashMap<PathBuf, Stamp>,
    /// Symlinks that lead to what is looked for, or may come to. Their targets raise no events.
    symlinks: HashSet<PathBuf>,
    pins: Pins,
    changes: Vec<Change>,
    /// A file has been left out for lack of room, in the last scan or since.
    over_capacity: bool,
}

impl Inventory {
    pub(super) fn new(target: Target, capacity: usize) -> Self {
        Self {
            target,
            capacity,
            known: HashMap::new(),
            symlinks: HashSet::new(),
            pins: Pins::new(),
            changes: Vec::new(),
            over_capacity: false,
        }
    }

    pub(super) fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    pub(super) fn is_over_capacity(&self) -> bool {
        self.over_capacity
    }

    pub(super) fn has_symlinks(&self) -> bool {
        !self.symlinks.is_empty()
    }

    /// Compares what is known with what a scan has listed.
    pub(super) fn reconcile(&mut self, listing: &Listing) {
        self.pins.release_old();
        self.symlinks.clear();
        self.over_capacity = false;

        // What is gone comes first, which makes room for what is new.
        let listed: HashSet<_> = listing.candidates.iter().collect();
        let known = self.known.keys();
        let unlisted: Vec<_> = known
            .filter(|path| !listed.contains(path))
            .cloned()
            .collect();
        for path in &unlisted {
            if listing.is_complete() {
                self.forget(path);
            } else {
                // The walk may have stopped before it came to this file.
                self.examine(path);
            }
        }

        for path in &listing.candidates {
            self.examine(path);
        }
    }

    /// Looks at where each symlink leads.
    pub(super) fn examine_symlinks(&mut self) {
        for symlink in std::mem::take(&mut self.symlinks) {
            self.examine(&symlink);
        }
    }

    /// Looks at a path that an event has named.
    pub(super) fn examine_after_event(&mut self, path: &Path) {
        let changes_before = self.changes.len();
        self.examine(path);

        // Two writes within one tick of the clock leave the same stamp, so the event is believed.
        let looks_unchanged = self.changes.len() == changes_before;
        if self.target == Target::Files
            && looks_unchanged
            && let Some(&stamp) = self.known.get(path)
        {
            self.changes.push(Change::Found(path.to_owned(), stamp));
        }
    }

    fn examine(&mut self, path: &Path) {
        let mut metadata = fs::symlink_metadata(path);
        let is_symlink = metadata.as_ref().is_ok_and(Metadata::is_symlink);
        if is_symlink {
            metadata = fs::metadata(path);
        }
        let is_wanted = match (&metadata, self.target) {
            (Ok(file), Target::Sockets) => file.file_type().is_socket(),
            // The walk does not follow a symlink to a directory.
            (Ok(file), Target::Files) => file.is_file() || (file.is_dir() && !is_symlink),
            (Err(_), _) => false,
        };

        // A symlink that leads nowhere is followed up too, since its target may yet appear.
        let needs_polling = is_symlink && (is_wanted || metadata.is_err());
        if needs_polling && self.symlinks.len() < self.capacity {
            self.symlinks.insert(path.to_owned());
        } else {
            self.symlinks.remove(path);
        }

        match metadata {
            Ok(file) if is_wanted => self.record(path, &file),
            Ok(_) => self.forget(path),
            Err(error) if means_absent(&error) => self.forget(path),
            // The file may well be there still, so what is known of it stays.
            Err(_) => {}
        }
    }

    fn record(&mut self, path: &Path, metadata: &Metadata) {
        let stamp = Stamp::of(metadata);
        if let Some(known) = self.known.get(path) {
            // A new ctime can mean new content in a regular file. A socket gets one from `chmod`,
            // and is the same socket still.
            let is_rewritten = metadata.is_file() && known.ctime != stamp.ctime;
            if known.file == stamp.file && !is_rewritten {
                return;
            }
        } else if self.known.len() >= self.capacity {
            self.over_capacity = true;
            return;
        }

        if self.target == Target::Sockets {
            self.pins.pin_if_young(path, stamp.ctime);
        }
        self.known.insert(path.to_owned(), stamp);
        self.changes.push(Change::Found(path.to_owned(), stamp));
    }

    fn forget(&mut self, path: &Path) {
        if let Some((path, _)) = self.known.remove_entry(path) {
            self.changes.push(Change::Lost(path));
        }
    }
}
