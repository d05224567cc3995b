//! A directory walk with limits on its depth and on its number of entries.
//!
//! The host's scans, `doctor` and `check` all use it to list files.
#![expect(
    clippy::disallowed_methods,
    reason = "`clippy.toml` bans `Walk::run` too, so the lint checks its callers"
)]

use std::collections::VecDeque;
use std::fs::{self, FileType};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags};
use rustix::io::Errno;

/// Plugins put their sockets one or two levels below a root, so a much deeper tree does not belong
/// to a plugin.
const DEFAULT_MAX_DEPTH: usize = 8;
/// Bounds the time and memory of a walk through a directory that is full of unrelated files.
const DEFAULT_MAX_ENTRIES: usize = 100_000;

/// A directory walk and its limits. The walk starts at one or more directories, called its roots.
///
/// The walk is breadth-first. It does not follow symlinks below a root or enter mount points. Like
/// the kubelet, it skips every name that starts with a dot.
///
/// ```no_run
/// use nodeplug_util::disk::{Walk, WalkEvent};
///
/// let roots = ["/var/lib/agent/plugins_registry".into()];
/// Walk::default().run(&roots, |event| match event {
///     WalkEvent::Entry(path, _) => println!("found {path:?}"),
///     WalkEvent::Gap(gap) => println!("not listed: {gap:?}"),
///     WalkEvent::Entering(_) => {}
/// });
/// ```
#[derive(Debug, Clone)]
pub struct Walk {
    /// The maximum number of subdirectory levels to enter.
    pub max_depth: usize,
    /// The maximum number of entries to read, in total across all roots.
    pub max_entries: usize,
    /// Directories not to enter. No [`Gap`] is reported for them.
    pub skipped: Vec<PathBuf>,
}

impl Default for Walk {
    fn default() -> Self {
        Self {
            max_depth: DEFAULT_MAX_DEPTH,
            max_entries: DEFAULT_MAX_ENTRIES,
            skipped: Vec::new(),
        }
    }
}

/// An event that a walk reports to its caller.
#[derive(Debug)]
pub enum WalkEvent<'a> {
    /// The walk is about to list this directory. If the caller adds a watch at this point, each
    /// file appears in the listing or in the watch's events, so none is missed.
    Entering(&'a Path),
    /// A directory entry of any type. For a symlink, the type is that of the link, not its target.
    Entry(PathBuf, FileType),
    /// A part of the tree was not listed.
    Gap(Gap),
}

/// A directory that a walk did not list, or listed only in part.
#[derive(Debug)]
pub enum Gap {
    /// A root does not exist. A subdirectory that is removed during the walk is not a gap.
    MissingRoot(PathBuf),
    /// The directory is a mount point. The walk does not enter it, because a volume may contain
    /// millions of files, or hang.
    Mount(PathBuf),
    /// The directory is deeper than [`Walk::max_depth`].
    TooDeep(PathBuf),
    /// The directory could not be read.
    Unreadable(PathBuf, io::Error),
    /// The walk reached [`Walk::max_entries`] in this directory, and stopped.
    TooManyEntries(PathBuf),
}

/// A directory that is queued to be listed.
struct QueuedDirectory {
    path: PathBuf,
    depth: usize,
    /// The mount of the parent directory. `None` for a root, which is allowed to be a mount point.
    parent_mount: Option<Mount>,
}

/// The state of a running walk.
struct Progress {
    queue: VecDeque<QueuedDirectory>,
    entries_read: usize,
}

impl Walk {
    /// Walks the trees below `roots`, and calls `on_event` for each event. This blocks on disk I/O.
    pub fn run(&self, roots: &[PathBuf], mut on_event: impl FnMut(WalkEvent<'_>)) {
        let mut progress = Progress {
            queue: VecDeque::new(),
            entries_read: 0,
        };
        for root in roots {
            progress.queue.push_back(QueuedDirectory {
                path: root.clone(),
                depth: 0,
                parent_mount: None,
            });
        }

        while let Some(dir) = progress.queue.pop_front() {
            let Err(error) = self.list(&dir, &mut progress, &mut on_event) else {
                continue;
            };
            if !proves_file_is_missing(&error) {
                on_event(WalkEvent::Gap(Gap::Unreadable(dir.path, error)));
            } else if dir.depth == 0 {
                on_event(WalkEvent::Gap(Gap::MissingRoot(dir.path)));
            }
        }
    }

    fn list(
        &self,
        dir: &QueuedDirectory,
        progress: &mut Progress,
        on_event: &mut impl FnMut(WalkEvent<'_>),
    ) -> io::Result<()> {
        let mount = Mount::containing(&dir.path)?;
        if let Some(parent_mount) = dir.parent_mount
            && parent_mount != mount
        {
            on_event(WalkEvent::Gap(Gap::Mount(dir.path.clone())));
            return Ok(());
        }

        on_event(WalkEvent::Entering(&dir.path));
        for entry in fs::read_dir(&dir.path)? {
            progress.entries_read += 1;
            if progress.entries_read > self.max_entries {
                progress.queue.clear();
                on_event(WalkEvent::Gap(Gap::TooManyEntries(dir.path.clone())));
                return Ok(());
            }

            let entry = entry?;
            if entry.file_name().as_bytes().starts_with(b".") {
                continue;
            }
            // The entry may have been removed since it was read.
            let Ok(file_type) = entry.file_type() else {
                continue;
            };

            let path = entry.path();
            if file_type.is_dir() && !self.skipped.contains(&path) {
                if dir.depth < self.max_depth {
                    progress.queue.push_back(QueuedDirectory {
                        path: path.clone(),
                        depth: dir.depth + 1,
                        parent_mount: Some(mount),
                    });
                } else {
                    on_event(WalkEvent::Gap(Gap::TooDeep(path.clone())));
                }
            }
            on_event(WalkEvent::Entry(path, file_type));
        }
        Ok(())
    }
}

/// The identity of a mount.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Mount {
    /// The mount ID. Kernels before 5.8 leave it 0, so they cannot detect a bind mount of the same
    /// device.
    id: u64,
    device: rustix::fs::Dev,
}

impl Mount {
    fn containing(path: &Path) -> io::Result<Self> {
        // These flags keep `statx` from triggering an automount or waiting for a dead file server.
        let flags = AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
        match rustix::fs::statx(CWD, path, flags, StatxFlags::MNT_ID) {
            Ok(stat) => Ok(Self {
                id: stat.stx_mnt_id,
                device: rustix::fs::makedev(stat.stx_dev_major, stat.stx_dev_minor),
            }),
            // Kernels before 4.11 have no `statx`.
            Err(Errno::NOSYS) => Ok(Self {
                id: 0,
                device: rustix::fs::stat(path)?.st_dev,
            }),
            Err(error) => Err(error.into()),
        }
    }
}

/// Returns whether an error proves that a file does not exist. Errors such as `ENOMEM` and `EACCES`
/// do not.
pub fn proves_file_is_missing(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
    )
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use tempfile::TempDir;

    use super::*;

    /// Creates a temporary directory that contains these files and their parent directories.
    fn create_tree(files: &[&str]) -> TempDir {
        let root = TempDir::new().unwrap();
        for file in files {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        root
    }

    /// The events of one walk, with paths relative to the tree.
    #[derive(Debug, Default)]
    struct RecordedEvents {
        /// The directories entered, in the order of the walk.
        entered: Vec<String>,
        /// Sorted, since a directory lists its entries in any order.
        entries: Vec<String>,
        gaps: Vec<Gap>,
    }

    fn run(walk: &Walk, tree: &TempDir, roots: &[&str]) -> RecordedEvents {
        let relative = |path: &Path| {
            let path = path.strip_prefix(tree.path()).unwrap();
            path.to_str().unwrap().to_owned()
        };
        let roots: Vec<_> = roots.iter().map(|root| tree.path().join(root)).collect();
        let mut seen = RecordedEvents::default();
        walk.run(&roots, |event| match event {
            WalkEvent::Entering(dir) => seen.entered.push(relative(dir)),
            WalkEvent::Entry(path, _) => seen.entries.push(relative(&path)),
            WalkEvent::Gap(gap) => seen.gaps.push(gap),
        });
        seen.entries.sort();
        seen
    }

    #[test]
    fn files_and_directories_are_listed_below_every_root() {
        let tree = create_tree(&["a/1", "a/d/2", "b/3", "other/4"]);
        let seen = run(&Walk::default(), &tree, &["a", "b"]);
        assert_eq!(seen.entries, ["a/1", "a/d", "a/d/2", "b/3"]);
        assert!(seen.gaps.is_empty(), "{seen:?}");
    }

    #[test]
    fn the_shallowest_directories_come_first() {
        let tree = create_tree(&["a/d/e/1", "b/d/e/2"]);
        let seen = run(&Walk::default(), &tree, &["a", "b"]);
        assert_eq!(seen.entered, ["a", "b", "a/d", "b/d", "a/d/e", "b/d/e"]);
    }

    #[test]
    fn a_file_created_during_the_entering_event_is_listed() {
        let tree = create_tree(&[]);
        let mut entries = Vec::new();
        Walk::default().run(&[tree.path().to_owned()], |event| match event {
            WalkEvent::Entering(dir) => fs::write(dir.join("late"), "").unwrap(),
            WalkEvent::Entry(path, _) => entries.push(path),
            WalkEvent::Gap(gap) => panic!("{gap:?}"),
        });
        assert_eq!(entries, [tree.path().join("late")]);
    }

    #[test]
    fn names_that_start_with_a_dot_are_skipped() {
        let tree = create_tree(&["a/.file", "a/.dir/1", "a/not.hidden"]);
        let seen = run(&Walk::default(), &tree, &["a"]);
        assert_eq!(seen.entries, ["a/not.hidden"]);
    }

    #[test]
    fn a_symlink_below_a_root_is_listed_and_not_followed() {
        let tree = create_tree(&["a/1", "other/2"]);
        symlink("../other", tree.path().join("a/link")).unwrap();
        let seen = run(&Walk::default(), &tree, &["a"]);
        assert_eq!(seen.entries, ["a/1", "a/link"]);
    }

    #[test]
    fn a_root_may_be_a_symlink() {
        let tree = create_tree(&["a/1"]);
        symlink("a", tree.path().join("link")).unwrap();
        let seen = run(&Walk::default(), &tree, &["link"]);
        assert_eq!(seen.entries, ["link/1"]);
    }

    #[test]
    fn a_skipped_directory_is_neither_entered_nor_reported_as_a_gap() {
        let tree = create_tree(&["a/volumes/1", "a/volumes-x/2"]);
        let walk = Walk {
            skipped: vec![tree.path().join("a/volumes")],
            ..Walk::default()
        };
        let seen = run(&walk, &tree, &["a"]);
        assert_eq!(seen.entered, ["a", "a/volumes-x"]);
        assert!(seen.gaps.is_empty(), "{seen:?}");
    }

    #[test]
    fn a_directory_deeper_than_the_limit_is_a_gap() {
        let tree = create_tree(&["a/d/1", "a/d/e/2"]);
        let walk = Walk {
            max_depth: 1,
            ..Walk::default()
        };
        let seen = run(&walk, &tree, &["a"]);
        assert_eq!(seen.entries, ["a/d", "a/d/1", "a/d/e"]);
        let [Gap::TooDeep(path)] = &seen.gaps[..] else {
            panic!("{seen:?}");
        };
        assert!(path.ends_with("a/d/e"), "{path:?}");
    }

    #[test]
    fn the_entry_limit_counts_all_roots_and_stops_the_walk() {
        let tree = create_tree(&["a/1", "a/2", "b/3", "b/4", "c/5"]);
        let walk = Walk {
            max_entries: 3,
            ..Walk::default()
        };
        let seen = run(&walk, &tree, &["a", "b", "c"]);
        assert_eq!(seen.entries.len(), 3);
        assert_eq!(seen.entered, ["a", "b"]);
        let [Gap::TooManyEntries(path)] = &seen.gaps[..] else {
            panic!("{seen:?}");
        };
        assert!(path.ends_with("b"), "{path:?}");
    }

    #[test]
    fn a_tree_with_exactly_the_entry_limit_has_no_gap() {
        let tree = create_tree(&["a/1", "a/2"]);
        let walk = Walk {
            max_entries: 2,
            ..Walk::default()
        };
        let seen = run(&walk, &tree, &["a"]);
        assert_eq!(seen.entries, ["a/1", "a/2"]);
        assert!(seen.gaps.is_empty(), "{seen:?}");
    }

    #[test]
    fn a_missing_root_is_a_gap_and_the_others_are_listed() {
        let tree = create_tree(&["a/1"]);
        let seen = run(&Walk::default(), &tree, &["missing", "a"]);
        assert_eq!(seen.entries, ["a/1"]);
        let [Gap::MissingRoot(path)] = &seen.gaps[..] else {
            panic!("{seen:?}");
        };
        assert!(path.ends_with("missing"), "{path:?}");
    }

    #[test]
    fn a_directory_removed_during_the_walk_is_not_a_gap() {
        let tree = create_tree(&["d/1"]);
        Walk::default().run(&[tree.path().to_owned()], |event| match event {
            WalkEvent::Entering(_) => {}
            WalkEvent::Entry(dir, _) => fs::remove_dir_all(dir).unwrap(),
            WalkEvent::Gap(gap) => panic!("{gap:?}"),
        });
        assert!(!tree.path().join("d").exists());
    }

    #[test]
    fn an_error_other_than_not_found_is_reported_as_unreadable() {
        // A name over 255 bytes fails even for the root user, unlike a missing permission.
        let seen = run(&Walk::default(), &create_tree(&[]), &[&"x".repeat(256)]);
        assert!(matches!(seen.gaps[..], [Gap::Unreadable(..)]), "{seen:?}");
    }
}
