//! What was last seen on disk, and how a fresh look at a path differs from it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{File, Metadata};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use nodeplug_wire::disk;

use super::config::Target;
use super::listing::{Listing, exposure_warning};
use super::stat::Look;
use super::pins::Pins;
use super::report::{Change, Stamp};
use super::pending_stats::{Looked, Occasion, SlowLooks};
use super::walk::means_absent;

/// The files that have been found, and the changes that are still to be reported.
#[derive(Debug)]
pub(super) struct Inventory {
    target: Target,
    /// The limit on `known`, and on `polled`.
    capacity: usize,
    known: HashMap<PathBuf, Stamp>,
    /// Paths whose changes raise no event: those that hang, and symlinks that lead to what is
    /// looked for or may come to.
    polled: HashSet<PathBuf>,
    /// The paths that hang, each with its error.
    hung: BTreeMap<PathBuf, String>,
    /// The regular files that others can write to, each with who that is.
    exposed: BTreeMap<PathBuf, String>,
    pub(super) slow_looks: SlowLooks,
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
            polled: HashSet::new(),
            hung: BTreeMap::new(),
            exposed: BTreeMap::new(),
            slow_looks: SlowLooks::default(),
            pins: Pins::new(),
            changes: Vec::new(),
            over_capacity: false,
        }
    }

    pub(super) fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    pub(super) fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    pub(super) fn is_over_capacity(&self) -> bool {
        self.over_capacity
    }

    pub(super) fn needs_polling(&self) -> bool {
        !self.polled.is_empty()
    }

    /// One warning for each kind of trouble, however many files have it.
    pub(super) fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.over_capacity {
            let limit = self.capacity;
            let what = match self.target {
                Target::Sockets => "sockets",
                Target::Files => "files",
            };
            warnings.push(format!(
                "there are over {limit} {what}, and further ones wait; remove stale ones"
            ));
        }
        if let Some((path, error)) = self.hung.first_key_value() {
            let others = if self.hung.len() > 1 {
                " and others"
            } else {
                ""
            };
            warnings.push(format!(
                "cannot look at {}{others}: {error}",
                path.display()
            ));
        }
        if let Some((path, who)) = self.exposed.first_key_value() {
            warnings.push(exposure_warning(path, who, self.target));
        }
        warnings
    }

    /// Compares what is known with what a scan has listed.
    pub(super) fn reconcile(&mut self, listing: &Listing) {
        self.pins.release_old();
        self.polled.clear();
        self.over_capacity = false;

        // What is gone comes first, which makes room for what is new.
        let listed: HashSet<_> = listing.candidates.iter().collect();
        let remembered = self.known.keys().chain(self.hung.keys());
        let unlisted: Vec<_> = remembered
            .filter(|path| !listed.contains(path))
            .cloned()
            .collect();
        for path in &unlisted {
            if listing.is_complete() {
                self.slow_looks.cancel(path);
                self.hung.remove(path);
                self.forget(path);
            } else {
                // The walk may have stopped before it came to this file.
                self.examine(path, Occasion::Poll);
            }
        }

        for path in &listing.candidates {
            // A path that is known to hang must not hold up every scan.
            if self.hung.contains_key(path) {
                self.examine(path, Occasion::Poll);
            } else {
                self.examine(path, Occasion::Scan);
            }
        }
    }

    pub(super) fn poll(&mut self) {
        for path in std::mem::take(&mut self.polled) {
            self.examine(&path, Occasion::Poll);
        }
    }

    /// Looks at a path: at once if that cannot block, and otherwise through `slow_looks`.
    pub(super) fn examine(&mut self, path: &Path, occasion: Occasion) {
        let Some(look) = Look::cached(path) else {
            self.slow_looks.start(path, occasion);
            return;
        };
        self.slow_looks.cancel(path);
        self.on_looked(Looked {
            path: path.to_owned(),
            look,
            occasion,
        });
    }

    pub(super) fn on_looked(&mut self, looked: Looked) {
        let changes_before = self.changes.len();
        self.compare(&looked.path, looked.look);

        // Two writes within one tick of the clock leave the same stamp, so an event is believed.
        let looks_unchanged = self.changes.len() == changes_before;
        if self.target == Target::Files
            && looked.occasion == Occasion::Event
            && looks_unchanged
            && let Some(&stamp) = self.known.get(&looked.path)
        {
            self.changes.push(Change::Found(looked.path, stamp));
        }
    }

    fn compare(&mut self, path: &Path, look: Look) {
        let is_wanted = match (&look.target, self.target) {
            (Ok(file), Target::Sockets) => file.file_type().is_socket(),
            // The walk does not follow a symlink to a directory.
            (Ok(file), Target::Files) => file.is_file() || (file.is_dir() && !look.is_symlink),
            (Err(_), _) => false,
        };

        // A symlink that leads nowhere is followed up too, since its target may yet appear.
        let mut needs_polling = look.is_symlink && (is_wanted || look.target.is_err());
        match &look.target {
            Err(error) if disk::is_hang(error) => {
                needs_polling = true;
                self.hung.insert(path.to_owned(), error.to_string());
            }
            _ => {
                self.hung.remove(path);
            }
        }
        if needs_polling && self.polled.len() < self.capacity {
            self.polled.insert(path.to_owned());
        } else {
            self.polled.remove(path);
        }

        match look.target {
            Ok(file) if is_wanted => self.record(path, &file, look.handle),
            Ok(_) => self.forget(path),
            Err(error) if means_absent(&error) => self.forget(path),
            // The file may well be there still, so what is known of it stays.
            Err(_) => {}
        }
    }

    fn record(&mut self, path: &Path, metadata: &Metadata, handle: Option<File>) {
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

        if self.target == Target::Sockets
            && let Some(socket) = handle
        {
            self.pins.pin_if_young(socket, stamp.ctime);
        }
        match disk::who_else_can_write(metadata) {
            Some(who) if metadata.is_file() => self.exposed.insert(path.to_owned(), who),
            _ => self.exposed.remove(path),
        };
        self.known.insert(path.to_owned(), stamp);
        self.changes.push(Change::Found(path.to_owned(), stamp));
    }

    fn forget(&mut self, path: &Path) {
        self.exposed.remove(path);
        if let Some((path, _)) = self.known.remove_entry(path) {
            self.changes.push(Change::Lost(path));
        }
    }
}
