//! The directory walk of one scan. It adds a watch to each directory that it enters, and produces
//! warnings about anything that it skips.
#![expect(clippy::disallowed_methods, reason = "a scan runs on a disk thread")]

use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use nodeplug_util::disk::{self, Gap, WalkEvent};
use rustix::fs::{AtFlags, CWD, StatxFlags};

use super::config::{Config, WantedKind};
use super::watches::{Role, Watches};

/// The result of one walk. A gap is a part of the tree that the walk skipped. Only one gap of each
/// kind is kept, to be named as an example in the warning.
#[derive(Debug, Default)]
pub(super) struct Listing {
    /// Paths that may be files of the wanted kind.
    pub(super) candidates: Vec<PathBuf>,
    pub(super) missing_roots: Vec<PathBuf>,
    has_too_many_entries: bool,
    unreadable: Option<UnreadableDir>,
    too_deep: Option<PathBuf>,
    mount_point: Option<PathBuf>,
    writable_by_others: Option<WritableByOthers>,
}

/// A directory that other users can write to.
#[derive(Debug)]
struct WritableByOthers {
    path: PathBuf,
    writers: String,
}

#[derive(Debug)]
struct UnreadableDir {
    path: PathBuf,
    error: io::Error,
}

impl Listing {
    /// Walks the tree and adds the watches. This blocks on disk I/O.
    pub(super) fn collect(config: &Config, watches: &mut Watches) -> Self {
        for root in &config.roots {
            if let Some(parent) = root.parent() {
                watches.add(parent, Role::ParentOfRoot, config);
            }
        }

        let mut listing = Self::default();
        config.walk.run(&config.roots, |event| match event {
            // Add the watch before reading the directory, so that a new file either is listed or
            // raises an event.
            WalkEvent::Entering(dir) => {
                watches.add(dir, Role::Content, config);
                listing.record_if_writable_by_others(dir);
            }
            WalkEvent::Entry(path, file_type) => {
                let may_be_socket = file_type.is_socket() || file_type.is_symlink();
                if may_be_socket || config.wanted_kind == WantedKind::Files {
                    warm_dentry_cache(&path);
                    listing.candidates.push(path);
                }
            }
            WalkEvent::Gap(gap) => listing.add_gap(gap),
        });
        listing
    }

    fn record_if_writable_by_others(&mut self, dir: &Path) {
        if self.writable_by_others.is_none()
            && let Ok(metadata) = dir.metadata()
            && let Some(who) = disk::who_else_can_write(&metadata)
        {
            let path = dir.to_owned();
            self.writable_by_others = Some(WritableByOthers { path, writers: who });
        }
    }

    fn add_gap(&mut self, gap: Gap) {
        match gap {
            Gap::MissingRoot(path) => self.missing_roots.push(path),
            Gap::TooManyEntries(_) => self.has_too_many_entries = true,
            Gap::Unreadable(path, error) => self.unreadable = Some(UnreadableDir { path, error }),
            Gap::TooDeep(path) => {
                self.too_deep.get_or_insert(path);
            }
            Gap::Mount(path) => {
                self.mount_point.get_or_insert(path);
            }
        }
    }

    /// Returns whether the whole tree was listed, so that a path missing from `candidates` is known
    /// to be removed.
    pub(super) fn is_complete(&self) -> bool {
        !self.has_too_many_entries && self.unreadable.is_none()
    }

    pub(super) fn warnings(&self, config: &Config) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.has_too_many_entries {
            let limit = config.walk.max_entries;
            warnings.push(format!(
                "the scan stopped at {limit} entries and may miss plugins; remove unrelated files"
            ));
        }
        if let Some(UnreadableDir { path, error }) = &self.unreadable {
            let path = path.display();
            warnings.push(format!(
                "cannot list {path}, so its plugins are not discovered: {error}"
            ));
        }
        if let Some(path) = &self.too_deep {
            let path = path.display();
            let limit = config.walk.max_depth;
            warnings.push(format!(
                "skipping {path}, which is over {limit} levels deep"
            ));
        }
        if let Some(path) = &self.mount_point {
            warnings.push(format!(
                "skipping {}, which is a mount point",
                path.display()
            ));
        }
        if let Some(WritableByOthers { path, writers: who }) = &self.writable_by_others {
            warnings.push(permissions_warning(path, who, config.wanted_kind));
        }
        warnings
    }
}

/// Loads the path into the kernel's dentry cache, so that the `stat` that follows needs no thread.
/// The flags avoid querying a file system that is mounted at the path.
fn warm_dentry_cache(path: &Path) {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
    let _ = rustix::fs::statx(CWD, path, flags, StatxFlags::empty());
}

pub(super) fn permissions_warning(path: &Path, who: &str, wanted_kind: WantedKind) -> String {
    let danger = match wanted_kind {
        WantedKind::Sockets => "register any plugin",
        WantedKind::Files => "replace a Flexvolume driver",
    };
    format!(
        "{who} can write to {}, and so can {danger}; correct its owner or its mode",
        path.display()
    )
}
