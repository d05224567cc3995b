//! Remembers the files last seen on disk, and compares each new `stat` result with them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{File, Metadata};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use nodeplug_util::disk::{self, proves_file_is_missing};

use super::config::WantedKind;
use super::listing::{Listing, permissions_warning};
use super::pending_stats::{FinishedStat, PendingStats, Trigger};
use super::pins::Pins;
use super::report::{Change, FileStamp};
use super::stat::PathStat;

/// The files that discovery has found, and the changes that it has not reported yet.
#[derive(Debug)]
pub(super) struct Inventory {
    wanted_kind: WantedKind,
    /// The maximum size of `known`, and also of `polled`.
    capacity: usize,
    known: HashMap<PathBuf, FileStamp>,
    /// Paths that must be polled because inotify does not report their changes. They are the paths
    /// whose `stat` hangs, the symlinks to a file of the wanted kind, and the symlinks that cannot
    /// be resolved yet.
    polled: HashSet<PathBuf>,
    /// The paths whose `stat` hangs, each with its error message.
    hung: BTreeMap<PathBuf, String>,
    /// The regular files that other users can write to, each with a description of those users.
    writable_by_others: BTreeMap<PathBuf, String>,
    pub(super) pending_stats: PendingStats,
    pins: Pins,
    changes: Vec<Change>,
    /// Whether a file was skipped because `known` was full, during or since the last scan.
    is_over_capacity: bool,
}

impl Inventory {
    pub(super) fn new(wanted_kind: WantedKind, capacity: usize) -> Self {
        Self {
            wanted_kind,
            capacity,
            known: HashMap::new(),
            polled: HashSet::new(),
            hung: BTreeMap::new(),
            writable_by_others: BTreeMap::new(),
            pending_stats: PendingStats::default(),
            pins: Pins::new(),
            changes: Vec::new(),
            is_over_capacity: false,
        }
    }

    pub(super) fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    pub(super) fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    pub(super) fn is_over_capacity(&self) -> bool {
        self.is_over_capacity
    }

    pub(super) fn needs_polling(&self) -> bool {
        !self.polled.is_empty()
    }

    /// Returns one warning for each kind of problem, however many files are affected.
    pub(super) fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.is_over_capacity {
            let limit = self.capacity;
            let what = match self.wanted_kind {
                WantedKind::Sockets => "sockets",
                WantedKind::Files => "files",
            };
            warnings.push(format!(
                "found over {limit} {what}, so the rest are skipped; remove stale {what}"
            ));
        }
        if let Some((path, error)) = self.hung.first_key_value() {
            let others = if self.hung.len() > 1 {
                " and others"
            } else {
                ""
            };
            warnings.push(format!("cannot stat {}{others}: {error}", path.display()));
        }
        if let Some((path, writers)) = self.writable_by_others.first_key_value() {
            warnings.push(permissions_warning(path, writers, self.wanted_kind));
        }
        warnings
    }

    /// Compares the known files with the listing of a scan, and records the differences.
    pub(super) fn reconcile(&mut self, listing: &Listing) {
        self.pins.release_expired();
        self.polled.clear();
        self.is_over_capacity = false;

        // Handle removed files first, which frees capacity for new files.
        let listed: HashSet<_> = listing.candidates.iter().collect();
        let remembered = self.known.keys().chain(self.hung.keys());
        let unlisted: Vec<_> = remembered
            .filter(|path| !listed.contains(path))
            .cloned()
            .collect();
        for path in &unlisted {
            if listing.is_complete() {
                self.pending_stats.cancel(path);
                self.hung.remove(path);
                self.record_lost(path);
            } else {
                // The listing is incomplete, so the file may still exist.
                self.stat_path(path, Trigger::Poll);
            }
        }

        for path in &listing.candidates {
            // Use `Trigger::Poll` for a path that is known to hang, so that the scan's report does
            // not wait for its `stat`.
            if self.hung.contains_key(path) {
                self.stat_path(path, Trigger::Poll);
            } else {
                self.stat_path(path, Trigger::Scan);
            }
        }
    }

    pub(super) fn poll(&mut self) {
        for path in std::mem::take(&mut self.polled) {
            self.stat_path(&path, Trigger::Poll);
        }
    }

    /// Stats a path and records any change. If the `stat` could block, it runs in the background
    /// through `pending_stats`.
    pub(super) fn stat_path(&mut self, path: &Path, trigger: Trigger) {
        let Some(stat) = PathStat::from_cache(path) else {
            self.pending_stats.start(path, trigger);
            return;
        };
        self.pending_stats.cancel(path);
        self.handle_finished_stat(FinishedStat {
            path: path.to_owned(),
            stat,
            trigger,
        });
    }

    pub(super) fn handle_finished_stat(&mut self, finished: FinishedStat) {
        let changes_before = self.changes.len();
        self.apply_stat(&finished.path, finished.stat);

        // Two writes within one clock tick leave the same `FileStamp`. So after an inotify event,
        // report the file even if its stamp is unchanged.
        let seems_unchanged = self.changes.len() == changes_before;
        if self.wanted_kind == WantedKind::Files
            && finished.trigger == Trigger::Event
            && seems_unchanged
            && let Some(&stamp) = self.known.get(&finished.path)
        {
            self.changes.push(Change::Found(finished.path, stamp));
        }
    }

    fn apply_stat(&mut self, path: &Path, stat: PathStat) {
        let is_wanted = match (&stat.target, self.wanted_kind) {
            (Ok(file), WantedKind::Sockets) => file.file_type().is_socket(),
            // The walk does not follow a symlink to a directory.
            (Ok(file), WantedKind::Files) => file.is_file() || (file.is_dir() && !stat.is_symlink),
            (Err(_), _) => false,
        };

        // Poll a dangling symlink too, because its target may appear later.
        let mut needs_polling = stat.is_symlink && (is_wanted || stat.target.is_err());
        match &stat.target {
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

        match stat.target {
            Ok(file) if is_wanted => self.record_found(path, &file, stat.handle),
            Ok(_) => self.record_lost(path),
            Err(error) if proves_file_is_missing(&error) => self.record_lost(path),
            // Any other error does not prove that the file was removed, so keep its entry.
            Err(_) => {}
        }
    }

    fn record_found(&mut self, path: &Path, metadata: &Metadata, handle: Option<File>) {
        let stamp = FileStamp::from_metadata(metadata);
        if let Some(known) = self.known.get(path) {
            // For a regular file, a new ctime can mean new content. For a socket it does not
            // matter: `chmod` changes the ctime, but the socket is still the same.
            let is_rewritten = metadata.is_file() && known.ctime != stamp.ctime;
            if known.file_id == stamp.file_id && !is_rewritten {
                return;
            }
        } else if self.known.len() >= self.capacity {
            self.is_over_capacity = true;
            return;
        }

        if self.wanted_kind == WantedKind::Sockets
            && let Some(socket) = handle
        {
            self.pins.pin_if_recent(socket, stamp.ctime);
        }
        match disk::who_else_can_write(metadata) {
            Some(who) if metadata.is_file() => self.writable_by_others.insert(path.to_owned(), who),
            _ => self.writable_by_others.remove(path),
        };
        self.known.insert(path.to_owned(), stamp);
        self.changes.push(Change::Found(path.to_owned(), stamp));
    }

    fn record_lost(&mut self, path: &Path) {
        self.writable_by_others.remove(path);
        if let Some((path, _)) = self.known.remove_entry(path) {
            self.changes.push(Change::Lost(path));
        }
    }
}
