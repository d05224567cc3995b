//! What was last seen on disk, and how a fresh look at a path differs from it.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::{self, File, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use nodeplug_wire::FileId;
use rustix::fs::{Mode, OFlags};

use super::walk::means_absent;
use super::{Change, Stamp, Target};

const MAX_PINS: usize = 64;
/// Longer than one tick of the coarsest file system clock.
const PIN_TIME: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Inventory {
    target: Target,
    capacity: usize,
    known: HashMap<PathBuf, Stamp>,
    /// Symlinks that lead to what we look for, or may come to. Their targets raise no events.
    links: HashSet<PathBuf>,
    /// A socket that is bound again within one tick of the clock can get the same inode number and birth time.
    /// Holding the young ones open keeps their numbers taken.
    pins: VecDeque<(Instant, File)>,
    max_pins: usize,
    pub(super) changes: Vec<Change>,
    pub(super) overfull: bool,
}

impl Inventory {
    pub(super) fn new(target: Target, capacity: usize) -> Self {
        let (known, links, pins, changes) = Default::default();
        Self {
            target,
            capacity,
            known,
            links,
            pins,
            max_pins: MAX_PINS.min(crate::runtime::descriptor_limit() / 16),
            changes,
            overfull: false,
        }
    }

    pub(super) fn has_links(&self) -> bool {
        !self.links.is_empty()
    }

    pub(super) fn examine_links(&mut self) {
        for link in std::mem::take(&mut self.links) {
            self.examine(&link);
        }
    }

    /// Compares with a walk. One that was cut short proves no absence, so what it missed is looked at singly.
    pub(super) fn reconcile(&mut self, candidates: &[PathBuf], complete: bool) {
        self.pins.retain(|(since, _)| since.elapsed() < PIN_TIME);
        self.links.clear();
        self.overfull = false;
        let seen: HashSet<_> = candidates.iter().collect();
        let missed: Vec<_> = self
            .known
            .keys()
            .filter(|path| !seen.contains(path))
            .cloned()
            .collect();
        for path in &missed {
            if complete {
                self.forget(path)
            } else {
                self.examine(path)
            }
        }
        for path in candidates {
            self.examine(path);
        }
    }

    /// Like `examine`, after an event. Two writes within one tick of the clock leave the same stamp.
    pub(super) fn examine_touched(&mut self, path: &Path) {
        let before = self.changes.len();
        self.examine(path);
        if self.target == Target::Files && self.changes.len() == before {
            self.changes.extend(
                self.known
                    .get(path)
                    .map(|&stamp| Change::Found(path.to_owned(), stamp)),
            );
        }
    }

    pub(super) fn examine(&mut self, path: &Path) {
        let own = fs::symlink_metadata(path);
        let is_link = own.as_ref().is_ok_and(Metadata::is_symlink);
        let target = if is_link { fs::metadata(path) } else { own };
        let looking_for = self.target;
        let wanted = |metadata: &Metadata| match looking_for {
            Target::Sockets => metadata.file_type().is_socket(),
            Target::Files => metadata.is_file() || metadata.is_dir() && !is_link,
        };
        if is_link && target.as_ref().map_or(true, wanted) && self.links.len() < self.capacity {
            self.links.insert(path.to_owned());
        } else if self.has_links() {
            self.links.remove(path);
        }
        match target {
            Ok(metadata) if wanted(&metadata) => self.record(path, &metadata),
            Err(error) if !means_absent(&error) => {}
            _ => self.forget(path),
        }
    }

    fn record(&mut self, path: &Path, metadata: &Metadata) {
        let stamp = Stamp::of(metadata);
        match self.known.get(path) {
            Some(known) if *known == stamp || known.file == stamp.file && !metadata.is_file() => {
                return;
            }
            None if self.known.len() >= self.capacity => return self.overfull = true,
            _ => {}
        }
        if self.target == Target::Sockets && stamp.ctime.elapsed().is_ok_and(|age| age < PIN_TIME) {
            self.pin(path);
        }
        self.known.insert(path.to_owned(), stamp);
        self.changes.push(Change::Found(path.to_owned(), stamp));
    }

    fn forget(&mut self, path: &Path) {
        if let Some((path, _)) = self.known.remove_entry(path) {
            self.changes.push(Change::Lost(path));
        }
    }

    fn pin(&mut self, path: &Path) {
        if self.pins.len() >= self.max_pins {
            self.pins.pop_front();
        }
        let opened = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        self.pins
            .extend(opened.map(|file| (Instant::now(), file.into())));
    }
}

impl Stamp {
    pub(crate) fn of(metadata: &Metadata) -> Self {
        let since_epoch = Duration::new(
            metadata.ctime().max(0).unsigned_abs(),
            metadata.ctime_nsec() as u32,
        );
        let ctime = SystemTime::UNIX_EPOCH
            .checked_add(since_epoch)
            .unwrap_or(SystemTime::UNIX_EPOCH);
        Self {
            file: FileId::of(metadata),
            ctime,
        }
    }
}
