//! Gives a volume's files to the pod's `fsGroup`.
//!
//! Another pod may be writing to the volume, and may swap any file for a symlink to one of the
//! node's. So each file is opened once, relative to its directory and without following, and is
//! changed through that descriptor.
#![expect(
    clippy::disallowed_methods,
    reason = "the walk runs on a thread for the disk"
)]

use std::fmt::Display;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use nodeplug_wire::disk;
use nodeplug_wire::text::printable;
use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, StatxFlags};
use tokio_util::sync::CancellationToken;

use super::job::Job;
use crate::pods::error::Error;
use crate::pods::shared::Subject;

/// The owner and the group may read and write.
const FILE_BITS: u32 = 0o660;
/// They may also enter, and new files get the directory's group.
const DIRECTORY_BITS: u32 = FILE_BITS | 0o110 | 0o2000;
/// Each level takes two descriptors, and a pod can make any number of levels.
const MAX_DEPTH: usize = 256;
/// For a `stat` of the volume's root, which a busy node can delay by seconds.
const STAT_DEADLINE: Duration = Duration::from_secs(20);

/// What to do about a file that cannot be examined, or a directory that cannot be listed. The
/// kubelet fails the mount of a CSI volume for that, and not that of a Flexvolume.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum OnUnreadable {
    Fail,
    Warn,
}

struct Walk {
    group: u32,
    on_unreadable: OnUnreadable,
    cancellation: CancellationToken,
    failures: usize,
    first_failure: Option<String>,
}

/// Gives a warning if some files could not be changed. As with the kubelet, that fails no mount:
/// a server that maps root to another user refuses every change.
pub(super) async fn apply(
    job: &Job<'_>,
    dir: &Path,
    on_unreadable: OnUnreadable,
) -> Result<Option<String>, Error> {
    let Some(group) = job.pod.fs_group() else {
        return Ok(None);
    };
    let group = match u32::try_from(group) {
        Ok(group) if group != u32::MAX => group,
        _ => {
            return Err(Error::permanent(format!(
                "the fsGroup {group} is no group's ID"
            )));
        }
    };
    let policy = &job.pod.spec()["securityContext"]["fsGroupChangePolicy"];
    let trusts_root = policy == "OnRootMismatch";

    job.show(format!("giving its files to the group {group}"));
    let mut walk = Walk::new(group, on_unreadable, job.request.cancellation.clone());
    let walking = async {
        let tree = match tree_at(dir).await {
            Ok(tree) => tree,
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                return Err(unreadable(dir, &error));
            }
            Err(error) => return walk.note_unreadable(dir, &error).map(|()| walk.warning()),
        };
        let guard = job.shared.lock(tree).await;
        let dir = dir.to_owned();
        let thread = disk::spawn(move || {
            // The thread holds the lock for as long as it is stuck. So a share that hangs takes one
            // thread, however many pods mount it and however often they are recreated.
            let _guard = guard;
            walk.run(&dir, trusts_root)
        });
        thread.await.map_err(Error::retryable)?
    };
    // A mount that hangs must not hold up its own unmount.
    let warning = job.interruptibly(walking).await?;
    // A walk that was cancelled has skipped files.
    job.request.check().map(|()| warning)
}

/// Identifies the files at `dir` without asking their server. All bind mounts of them are the same.
async fn tree_at(dir: &Path) -> io::Result<Subject> {
    let root = match disk::stat_cached(dir, disk::Symlink::Keep) {
        Some(root) => root,
        None => {
            let owned = dir.to_owned();
            let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
            let stat = move || Ok(rustix::fs::statx(CWD, owned, flags, StatxFlags::INO)?);
            disk::run_within(STAT_DEADLINE, dir, stat).await.flatten()
        }
    }?;
    let device = (root.stx_dev_major, root.stx_dev_minor);
    Ok(Subject::FileTree(device, root.stx_ino))
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    let path = path.display();
    Error::retryable(format!(
        "cannot read {path} to apply the pod's fsGroup: {error}"
    ))
}

impl Walk {
    fn new(group: u32, on_unreadable: OnUnreadable, cancellation: CancellationToken) -> Self {
        Self {
            group,
            on_unreadable,
            cancellation,
            failures: 0,
            first_failure: None,
        }
    }

    fn run(mut self, root: &Path, trusts_root: bool) -> Result<Option<String>, Error> {
        if trusts_root && fs::symlink_metadata(root).is_ok_and(|root| self.is_right(&root)) {
            return Ok(None);
        }
        self.visit(CWD, root, root, 0)?;
        Ok(self.warning())
    }

    fn warning(&self) -> Option<String> {
        self.first_failure.as_ref().map(|first| {
            printable(&format!(
                "{} of its files could not be given to the group {}, such as {first}",
                self.failures, self.group
            ))
        })
    }

    /// `shown` is the file's whole path, for a message.
    fn visit(
        &mut self,
        parent: impl AsFd,
        name: &Path,
        shown: &Path,
        depth: usize,
    ) -> Result<(), Error> {
        let (file, metadata) = match open(parent, name) {
            Ok(opened) => opened,
            // Another pod has deleted it meanwhile.
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            Err(error) => return self.note_unreadable(shown, &error),
        };

        if metadata.is_dir() {
            if depth >= MAX_DEPTH {
                self.note_failure(shown, format!("it is {depth} levels deep"));
                return Ok(());
            }
            self.visit_entries(&file, shown, depth)?;
        }
        // A directory comes after all that is in it, so that a right root shows a finished walk.
        if self.cancellation.is_cancelled() || self.is_right(&metadata) {
            return Ok(());
        }
        match self.change(&file, &metadata) {
            Err(error) if error.kind() != ErrorKind::NotFound => self.note_failure(shown, error),
            _ => {}
        }
        Ok(())
    }

    fn visit_entries(&mut self, dir: &File, shown: &Path, depth: usize) -> Result<(), Error> {
        let entries = match fs::read_dir(disk::alias(dir)) {
            Ok(entries) => entries,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            Err(error) => return self.note_unreadable(shown, &error),
        };
        for entry in entries {
            if self.cancellation.is_cancelled() {
                break;
            }
            let name = match entry {
                Ok(entry) => entry.file_name(),
                Err(error) => return self.note_unreadable(shown, &error),
            };
            self.visit(dir.as_fd(), name.as_ref(), &shown.join(&name), depth + 1)?;
        }
        Ok(())
    }

    fn change(&self, file: &File, metadata: &Metadata) -> io::Result<()> {
        let group = Some(Gid::from_raw(self.group));
        rustix::fs::chownat(file, "", None, group, AtFlags::EMPTY_PATH)?;
        if metadata.is_symlink() {
            return Ok(());
        }
        let mode = metadata.mode() | bits_for(metadata);
        fs::set_permissions(disk::alias(file), Permissions::from_mode(mode))
    }

    fn note_unreadable(&mut self, path: &Path, error: &io::Error) -> Result<(), Error> {
        if self.on_unreadable == OnUnreadable::Fail {
            return Err(unreadable(path, error));
        }
        self.note_failure(path, error);
        Ok(())
    }

    fn note_failure(&mut self, path: &Path, reason: impl Display) {
        self.failures += 1;
        let failure = || format!("{}: {reason}", path.display());
        self.first_failure.get_or_insert_with(failure);
    }

    fn is_right(&self, file: &Metadata) -> bool {
        file.gid() == self.group && file.mode() & bits_for(file) == bits_for(file)
    }
}

fn open(parent: impl AsFd, name: &Path) -> io::Result<(File, Metadata)> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::openat(parent, name, flags, Mode::empty())?);
    let metadata = file.metadata()?;
    Ok((file, metadata))
}

fn bits_for(file: &Metadata) -> u32 {
    if file.is_dir() {
        DIRECTORY_BITS
    } else {
        FILE_BITS
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::path::PathBuf;

    use tempfile::TempDir;

    use super::*;

    fn mode_of(path: impl AsRef<Path>) -> u32 {
        fs::metadata(path).unwrap().mode() & 0o7777
    }

    fn private_file(path: PathBuf) -> PathBuf {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, "").unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o500)).unwrap();
        path
    }

    /// Any user may give files to the group that they have already.
    fn walk(root: &Path, trusts_root: bool) -> Option<String> {
        let group = fs::metadata(root).unwrap().gid();
        let walk = Walk::new(group, OnUnreadable::Fail, CancellationToken::new());
        walk.run(root, trusts_root).unwrap()
    }

    #[test]
    fn files_and_directories_get_the_kubelets_bits() {
        let dir = TempDir::new().unwrap();
        let file = private_file(dir.path().join("inner/file"));
        fs::set_permissions(dir.path().join("inner"), Permissions::from_mode(0o700)).unwrap();

        assert_eq!(walk(dir.path(), false), None);

        assert_eq!(mode_of(file), 0o760);
        assert_eq!(mode_of(dir.path().join("inner")), 0o2770);
    }

    #[test]
    fn no_symlink_is_followed() {
        let (dir, outside) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        let file = private_file(outside.path().join("file"));
        symlink(&file, dir.path().join("to-file")).unwrap();
        symlink(outside.path(), dir.path().join("to-directory")).unwrap();

        walk(dir.path(), false);
        walk(&dir.path().join("to-directory"), false);

        assert_eq!(mode_of(file), 0o500);
    }

    #[test]
    fn on_root_mismatch_a_root_that_is_right_ends_the_walk() {
        let dir = TempDir::new().unwrap();
        let first = private_file(dir.path().join("first"));
        walk(dir.path(), true);
        let second = private_file(dir.path().join("second"));

        walk(dir.path(), true);

        assert_eq!([mode_of(first), mode_of(second)], [0o760, 0o500]);
    }

    #[test]
    fn a_file_that_cannot_be_examined_fails_the_walk() {
        let dir = TempDir::new().unwrap();
        let below_a_file = private_file(dir.path().join("file")).join("volume");

        let result =
            Walk::new(0, OnUnreadable::Fail, CancellationToken::new()).run(&below_a_file, false);

        assert!(result.unwrap_err().should_retry());
    }

    #[test]
    fn a_tree_that_is_too_deep_gives_a_warning() {
        let dir = TempDir::new().unwrap();
        private_file(dir.path().join("d/".repeat(MAX_DEPTH)).join("file"));

        let warning = walk(dir.path(), false).unwrap();

        assert!(warning.ends_with("it is 256 levels deep"), "{warning}");
    }
}
