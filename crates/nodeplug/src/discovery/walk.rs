//! One bounded walk below some directories. The host's scans, `doctor` and `check` all list files through it.

use std::collections::VecDeque;
use std::fs::{self, FileType};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags};
use rustix::io::Errno;

/// The limits of a walk.
///
/// A walk lists the shallowest directories first. It follows no symlink below a root, enters no mount, and passes
/// over every name that starts with a dot, as the kubelet does.
#[derive(Debug, Clone)]
pub struct Walk {
    /// How many levels of subdirectories to enter.
    pub max_depth: usize,
    /// How many entries to read, below all roots together.
    pub max_entries: usize,
    /// Directories that are not entered. They are not reported as gaps.
    pub skipped: Vec<PathBuf>,
}

impl Default for Walk {
    fn default() -> Self {
        Self {
            max_depth: 8,
            max_entries: 100_000,
            skipped: Vec::new(),
        }
    }
}

/// What a walk tells its caller.
#[derive(Debug)]
pub enum WalkEvent<'a> {
    /// This directory is about to be listed. A watch that is added now misses nothing.
    Entering(&'a Path),
    /// An entry of any type. A symlink has its own type, and not that of its target.
    Entry(PathBuf, FileType),
    /// Something has not been listed.
    Gap(Gap),
}

/// A directory that a walk has not listed, or not to its end.
#[derive(Debug)]
pub enum Gap {
    /// A root that is not there. A subdirectory that vanishes during the walk is no gap.
    MissingRoot(PathBuf),
    /// A mount point. A volume may hold millions of files, or hang.
    Mount(PathBuf),
    /// It lies below [`Walk::max_depth`].
    TooDeep(PathBuf),
    /// It could not be read.
    Unreadable(PathBuf, io::Error),
    /// The walk reached [`Walk::max_entries`] in this directory, and stopped.
    TooManyEntries(PathBuf),
}

/// A directory that waits to be listed.
struct Directory {
    path: PathBuf,
    depth: usize,
    /// `None` for a root, which may be a mount point itself.
    parent_mount: Option<Mount>,
}

/// How far a walk has come.
struct Progress {
    queue: VecDeque<Directory>,
    entries: usize,
}

impl Walk {
    /// Walks below `roots`, and passes on each event. This blocks on the disk.
    pub fn run(&self, roots: &[PathBuf], mut on_event: impl FnMut(WalkEvent<'_>)) {
        let mut progress = Progress {
            queue: VecDeque::new(),
            entries: 0,
        };
        for root in roots {
            progress.queue.push_back(Directory {
                path: root.clone(),
                depth: 0,
                parent_mount: None,
            });
        }
        while let Some(dir) = progress.queue.pop_front() {
            let gap = match self.list(&dir, &mut progress, &mut on_event) {
                Ok(()) => continue,
                Err(error) if !means_absent(&error) => Gap::Unreadable(dir.path, error),
                Err(_) if dir.depth == 0 => Gap::MissingRoot(dir.path),
                Err(_) => continue,
            };
            on_event(WalkEvent::Gap(gap));
        }
    }

    fn list(
        &self,
        dir: &Directory,
        progress: &mut Progress,
        on_event: &mut impl FnMut(WalkEvent<'_>),
    ) -> io::Result<()> {
        let mount = Mount::of(&dir.path)?;
        if dir
            .parent_mount
            .is_some_and(|parent_mount| parent_mount != mount)
        {
            on_event(WalkEvent::Gap(Gap::Mount(dir.path.clone())));
            return Ok(());
        }
        on_event(WalkEvent::Entering(&dir.path));
        for entry in fs::read_dir(&dir.path)? {
            progress.entries += 1;
            if progress.entries > self.max_entries {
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
                    progress.queue.push_back(Directory {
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

/// Tells one mount from another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Mount {
    /// Kernels before 5.8 leave this 0, and a bind mount of the same device then goes unseen.
    id: u64,
    device: rustix::fs::Dev,
}

impl Mount {
    fn of(path: &Path) -> io::Result<Self> {
        // Neither trigger an automount nor wait for a dead file server.
        let flags = AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
        match rustix::fs::statx(CWD, path, flags, StatxFlags::MNT_ID) {
            Ok(stat) => Ok(Self {
                id: stat.stx_mnt_id,
                device: rustix::fs::makedev(stat.stx_dev_major, stat.stx_dev_minor),
            }),
            Err(Errno::NOSYS) => Ok(Self {
                id: 0,
                device: rustix::fs::stat(path)?.st_dev,
            }),
            Err(error) => Err(error.into()),
        }
    }
}

/// Whether an error proves that a file is not there. A lack of memory or of permission does not.
pub(super) fn means_absent(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
    )
}
