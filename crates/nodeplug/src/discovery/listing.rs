//! The walk of one scan: it watches each directory that it enters, and says what it left out.
#![expect(
    clippy::disallowed_methods,
    reason = "a scan runs on a thread for the disk"
)]

use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use nodeplug_wire::disk;
use rustix::fs::{AtFlags, CWD, StatxFlags};

use super::config::{Config, Target};
use super::walk::{Gap, WalkEvent};
use super::watches::{Role, Watches};

/// What one walk has found. Of each kind of gap it keeps one, for the warning.
#[derive(Debug, Default)]
pub(super) struct Listing {
    /// Paths that may hold what is looked for.
    pub(super) candidates: Vec<PathBuf>,
    pub(super) missing_roots: Vec<PathBuf>,
    too_many_entries: bool,
    unreadable: Option<Unreadable>,
    too_deep: Option<PathBuf>,
    mount: Option<PathBuf>,
    exposed: Option<Exposed>,
}

/// A directory that others can write to.
#[derive(Debug)]
struct Exposed {
    path: PathBuf,
    who: String,
}

#[derive(Debug)]
struct Unreadable {
    path: PathBuf,
    error: io::Error,
}

impl Listing {
    /// Walks the tree, which blocks on the disk.
    pub(super) fn take(config: &Config, watches: &mut Watches) -> Self {
        for root in &config.roots {
            if let Some(parent) = root.parent() {
                watches.add(parent, Role::AboveRoot, config);
            }
        }

        let mut listing = Self::default();
        config.walk.run(&config.roots, |event| match event {
            // The watch comes before the listing, so a new file is in one or the other.
            WalkEvent::Entering(dir) => {
                watches.add(dir, Role::Content, config);
                listing.check_mode(dir);
            }
            WalkEvent::Entry(path, file_type) => {
                let may_be_socket = file_type.is_socket() || file_type.is_symlink();
                if may_be_socket || config.target == Target::Files {
                    bring_into_cache(&path);
                    listing.candidates.push(path);
                }
            }
            WalkEvent::Gap(gap) => listing.add_gap(gap),
        });
        listing
    }

    fn check_mode(&mut self, dir: &Path) {
        if self.exposed.is_none()
            && let Ok(metadata) = dir.metadata()
            && let Some(who) = disk::who_else_can_write(&metadata)
        {
            let path = dir.to_owned();
            self.exposed = Some(Exposed { path, who });
        }
    }

    fn add_gap(&mut self, gap: Gap) {
        match gap {
            Gap::MissingRoot(path) => self.missing_roots.push(path),
            Gap::TooManyEntries(_) => self.too_many_entries = true,
            Gap::Unreadable(path, error) => self.unreadable = Some(Unreadable { path, error }),
            Gap::TooDeep(path) => {
                self.too_deep.get_or_insert(path);
            }
            Gap::Mount(path) => {
                self.mount.get_or_insert(path);
            }
        }
    }

    /// Whether a path that is not among the candidates is known to be gone.
    pub(super) fn is_complete(&self) -> bool {
        !self.too_many_entries && self.unreadable.is_none()
    }

    pub(super) fn warnings(&self, config: &Config) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.too_many_entries {
            let limit = config.walk.max_entries;
            warnings.push(format!(
                "the scan stopped at {limit} entries and may miss plugins; move other files away"
            ));
        }
        if let Some(Unreadable { path, error }) = &self.unreadable {
            let path = path.display();
            warnings.push(format!(
                "cannot list {path}, so plugins in it are missed: {error}"
            ));
        }
        if let Some(path) = &self.too_deep {
            let path = path.display();
            let limit = config.walk.max_depth;
            warnings.push(format!(
                "not entering {path}, which is over {limit} levels deep"
            ));
        }
        if let Some(path) = &self.mount {
            warnings.push(format!(
                "not entering {}, which is a mount point",
                path.display()
            ));
        }
        if let Some(Exposed { path, who }) = &self.exposed {
            warnings.push(exposure_warning(path, who, config.target));
        }
        warnings
    }
}

/// Lets the look that follows do without a thread. This asks no file system that is mounted there.
fn bring_into_cache(path: &Path) {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
    let _ = rustix::fs::statx(CWD, path, flags, StatxFlags::empty());
}

pub(super) fn exposure_warning(path: &Path, who: &str, target: Target) -> String {
    let danger = match target {
        Target::Sockets => "register any plugin",
        Target::Files => "replace a Flexvolume driver",
    };
    format!(
        "{who} can write to {}, and so can {danger}; correct its owner or its mode",
        path.display()
    )
}
