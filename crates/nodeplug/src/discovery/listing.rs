//! The host's walk: it watches each directory that it enters, and says what it had to leave out.

use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use super::walk::{Gap, WalkEvent};
use super::watches::{Role, Watches};
use super::{Config, Target};

/// What one walk has found. Of each kind of gap it keeps one, for the warning.
#[derive(Debug, Default)]
pub(super) struct Listing {
    /// Paths that may hold what we look for.
    pub(super) candidates: Vec<PathBuf>,
    pub(super) missing_roots: Vec<PathBuf>,
    too_many_entries: bool,
    unreadable: Option<(PathBuf, io::Error)>,
    too_deep: Option<PathBuf>,
    mount: Option<PathBuf>,
}

impl Listing {
    pub(super) fn take(config: &Config, watches: &mut Watches) -> Self {
        for parent in config.roots.iter().filter_map(|root| root.parent()) {
            watches.add(parent, Role::AboveRoot, config);
        }
        let mut listing = Self::default();
        config.walk.run(&config.roots, |event| match event {
            // What appears before the listing is listed, and what appears after it raises an event.
            WalkEvent::Entering(dir) => watches.add(dir, Role::Content, config),
            WalkEvent::Entry(path, file_type) => {
                let may_be_socket = file_type.is_socket() || file_type.is_symlink();
                if may_be_socket || config.target == Target::Files {
                    listing.candidates.push(path);
                }
            }
            WalkEvent::Gap(gap) => listing.add_gap(gap),
        });
        listing
    }

    fn add_gap(&mut self, gap: Gap) {
        match gap {
            Gap::MissingRoot(path) => self.missing_roots.push(path),
            Gap::TooManyEntries(_) => self.too_many_entries = true,
            Gap::Unreadable(path, error) => self.unreadable = Some((path, error)),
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
        if let Some((path, error)) = &self.unreadable {
            let path = path.display();
            warnings.push(format!(
                "cannot list {path}, so plugins in it are missed: {error}"
            ));
        }
        if let Some(path) = &self.too_deep {
            let (path, limit) = (path.display(), config.walk.max_depth);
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
        warnings
    }
}
