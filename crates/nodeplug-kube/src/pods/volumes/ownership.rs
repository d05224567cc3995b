//! Applies the pod's `fsGroup` to the files of a volume.
//!
//! Another pod may be writing to the volume, and could replace any file with a symlink to a file on
//! the node. So each file is opened once, relative to its directory and without following symlinks,
//! and is then changed through that file descriptor.
#![expect(
    clippy::disallowed_methods,
    reason = "the walk runs on a blocking thread"
)]

use std::convert::Infallible;
use std::fmt::Display;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nodeplug_util::disk;
use nodeplug_util::text::printable;
use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, StatxFlags};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::job::MountJob;
use crate::pods::error::Error;
use crate::pods::shared::LockKey;

/// Read and write permission for the owner and the group.
const FILE_MODE_BITS: u32 = 0o660;
/// Directories also get execute permission, and the setgid bit so that new files inherit the group.
const DIRECTORY_MODE_BITS: u32 = FILE_MODE_BITS | 0o110 | 0o2000;
/// The depth is limited because each level uses two file descriptors, and a pod can create
/// arbitrarily deep trees.
const MAX_DEPTH: usize = 256;
/// The deadline for a `stat` of the volume's root, which can take seconds on a busy node.
const STAT_DEADLINE: Duration = Duration::from_secs(20);

const SLOW_WALK: Duration = Duration::from_secs(30);

/// What to do when a file cannot be examined or a directory cannot be listed. The kubelet fails the
/// mount in that case for a CSI volume, but not for a Flexvolume.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum OnUnreadable {
    Fail,
    Warn,
}

struct Walk {
    group: u32,
    on_unreadable: OnUnreadable,
    cancellation: CancellationToken,
    /// The number of files that have been examined.
    visited: Arc<AtomicU64>,
    failure_count: usize,
    first_failure: Option<String>,
}

/// Applies the pod's `fsGroup` to `dir`, and returns a warning if some files could not be changed.
///
/// As with the kubelet, such files do not fail the mount, because a file server with root squashing
/// rejects every change.
pub(super) async fn apply_fs_group(
    job: &MountJob<'_>,
    dir: &Path,
    on_unreadable: OnUnreadable,
) -> Result<Option<String>, Error> {
    let Some(group) = job.pod.fs_group() else {
        return Ok(None);
    };
    let group = match u32::try_from(group) {
        Ok(group) if group != u32::MAX => group,
        _ => {
            return Err(Error::invalid(format!(
                "the fsGroup {group} is not a valid group ID"
            )));
        }
    };
    let policy = &job.pod.spec().security_context.fs_group_change_policy;
    let only_on_root_mismatch = policy == "OnRootMismatch";

    job.set_step(format!("changing the group of its files to {group}"));
    let mut walk = Walk::new(group, on_unreadable, job.request.cancellation.clone());
    let visited = walk.visited.clone();
    let lock_and_walk = async {
        let lock_key = match file_tree_lock_key(dir).await {
            Ok(key) => key,
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                return Err(unreadable_error(dir, &error));
            }
            Err(error) => return walk.handle_unreadable(dir, &error).map(|()| walk.warning()),
        };
        let guard = job.shared.lock(lock_key).await;
        let dir = dir.to_owned();
        let thread = disk::spawn(move || {
            // The thread holds the file tree's lock for as long as the thread is blocked. Later
            // walks of the same tree wait for the lock without taking a thread. A hung network file
            // system therefore ties up only one thread, no matter how many pods mount it or how
            // often the pods are recreated.
            let _guard = guard;
            walk.run(&dir, only_on_root_mismatch)
        });
        thread.await.map_err(Error::node)?
    };
    // The walk is cancellable, so that a hung mount cannot block its own unmount.
    let warning = tokio::select! {
        result = job.run_until_cancelled(lock_and_walk) => result?,
        never = report_progress(job, dir, &visited) => match never {},
    };
    // A cancelled walk has skipped files, so it must not count as a success.
    job.request.check_not_cancelled().map(|()| warning)
}

/// Writes an Event when a walk has become slow, and then its progress, as the kubelet does.
async fn report_progress(job: &MountJob<'_>, dir: &Path, visited: &AtomicU64) -> Infallible {
    sleep(SLOW_WALK).await;
    loop {
        let (dir, count) = (dir.display(), visited.load(Ordering::Relaxed));
        let message = format!(
            "Setting volume ownership for {dir}, processed {count} files. With fsGroupChangePolicy: OnRootMismatch, later mounts skip this"
        );
        job.shared
            .events
            .warning(job.pod, "VolumePermissionChangeInProgress", message);
        sleep(2 * SLOW_WALK).await;
    }
}

/// Returns the lock key for the file tree at `dir`, without contacting the file server. All bind
/// mounts of the tree have the same key.
async fn file_tree_lock_key(dir: &Path) -> io::Result<LockKey> {
    let root = match disk::stat_cached(dir, disk::Symlink::NoFollow) {
        Some(root) => root,
        None => {
            let owned_dir = dir.to_owned();
            let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
            let stat = move || Ok(rustix::fs::statx(CWD, owned_dir, flags, StatxFlags::INO)?);
            disk::run_within(STAT_DEADLINE, dir, stat).await.flatten()
        }
    }?;
    let device = (root.stx_dev_major, root.stx_dev_minor);
    Ok(LockKey::FileTree(device, root.stx_ino))
}

fn unreadable_error(path: &Path, error: &io::Error) -> Error {
    let path = path.display();
    Error::node(format!(
        "cannot read {path} to apply the pod's fsGroup: {error}"
    ))
}

impl Walk {
    fn new(group: u32, on_unreadable: OnUnreadable, cancellation: CancellationToken) -> Self {
        Self {
            group,
            on_unreadable,
            cancellation,
            visited: Arc::default(),
            failure_count: 0,
            first_failure: None,
        }
    }

    fn run(mut self, root: &Path, only_on_root_mismatch: bool) -> Result<Option<String>, Error> {
        if only_on_root_mismatch
            && fs::symlink_metadata(root).is_ok_and(|root| self.has_correct_ownership(&root))
        {
            return Ok(None);
        }
        self.visit(CWD, root, root, 0)?;
        Ok(self.warning())
    }

    fn warning(&self) -> Option<String> {
        self.first_failure.as_ref().map(|first| {
            printable(&format!(
                "{} of the volume's files could not be changed to group {}, for example {first}",
                self.failure_count, self.group
            ))
        })
    }

    /// Sets the group and mode of one file, or of a directory and its contents. `full_path` is used
    /// only in messages.
    fn visit(
        &mut self,
        parent: impl AsFd,
        name: &Path,
        full_path: &Path,
        depth: usize,
    ) -> Result<(), Error> {
        self.visited.fetch_add(1, Ordering::Relaxed);
        let (file, metadata) = match open_no_follow(parent, name) {
            Ok(opened) => opened,
            // Another pod has deleted the file in the meantime.
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            Err(error) => return self.handle_unreadable(full_path, &error),
        };

        if metadata.is_dir() {
            if depth >= MAX_DEPTH {
                self.record_failure(full_path, format!("it is {depth} levels deep"));
                return Ok(());
            }
            self.visit_entries(&file, full_path, depth)?;
        }
        // Change a directory after its contents, so that the root is changed last. The
        // `OnRootMismatch` policy can then assume that an earlier walk has completed if the root
        // has the correct group and mode.
        if self.cancellation.is_cancelled() || self.has_correct_ownership(&metadata) {
            return Ok(());
        }
        match self.set_group_and_mode(&file, &metadata) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                self.record_failure(full_path, error)
            }
            _ => {}
        }
        Ok(())
    }

    fn visit_entries(&mut self, dir: &File, full_path: &Path, depth: usize) -> Result<(), Error> {
        let entries = match fs::read_dir(disk::proc_fd_path(dir)) {
            Ok(entries) => entries,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            Err(error) => return self.handle_unreadable(full_path, &error),
        };
        for entry in entries {
            if self.cancellation.is_cancelled() {
                break;
            }
            let name = match entry {
                Ok(entry) => entry.file_name(),
                Err(error) => return self.handle_unreadable(full_path, &error),
            };
            self.visit(
                dir.as_fd(),
                name.as_ref(),
                &full_path.join(&name),
                depth + 1,
            )?;
        }
        Ok(())
    }

    fn set_group_and_mode(&self, file: &File, metadata: &Metadata) -> io::Result<()> {
        let group = Some(Gid::from_raw(self.group));
        rustix::fs::chownat(file, "", None, group, AtFlags::EMPTY_PATH)?;
        if metadata.is_symlink() {
            return Ok(());
        }
        let mode = metadata.mode() | required_mode_bits(metadata);
        fs::set_permissions(disk::proc_fd_path(file), Permissions::from_mode(mode))
    }

    fn handle_unreadable(&mut self, path: &Path, error: &io::Error) -> Result<(), Error> {
        if self.on_unreadable == OnUnreadable::Fail {
            return Err(unreadable_error(path, error));
        }
        self.record_failure(path, error);
        Ok(())
    }

    fn record_failure(&mut self, path: &Path, reason: impl Display) {
        self.failure_count += 1;
        let failure = || format!("{}: {reason}", path.display());
        self.first_failure.get_or_insert_with(failure);
    }

    fn has_correct_ownership(&self, file: &Metadata) -> bool {
        file.gid() == self.group
            && file.mode() & required_mode_bits(file) == required_mode_bits(file)
    }
}

fn open_no_follow(parent: impl AsFd, name: &Path) -> io::Result<(File, Metadata)> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::openat(parent, name, flags, Mode::empty())?);
    let metadata = file.metadata()?;
    Ok((file, metadata))
}

fn required_mode_bits(file: &Metadata) -> u32 {
    if file.is_dir() {
        DIRECTORY_MODE_BITS
    } else {
        FILE_MODE_BITS
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::path::PathBuf;

    use tempfile::TempDir;

    use super::*;

    fn read_mode(path: impl AsRef<Path>) -> u32 {
        fs::metadata(path).unwrap().mode() & 0o7777
    }

    fn create_private_file(path: PathBuf) -> PathBuf {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, "").unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o500)).unwrap();
        path
    }

    /// Walks `root` with its current group, since any user is allowed to set that group.
    fn walk(root: &Path, only_on_root_mismatch: bool) -> Option<String> {
        let group = fs::metadata(root).unwrap().gid();
        let walk = Walk::new(group, OnUnreadable::Fail, CancellationToken::new());
        walk.run(root, only_on_root_mismatch).unwrap()
    }

    #[test]
    fn files_and_directories_get_the_same_mode_bits_as_with_the_kubelet() {
        let dir = TempDir::new().unwrap();
        let file = create_private_file(dir.path().join("inner/file"));
        fs::set_permissions(dir.path().join("inner"), Permissions::from_mode(0o700)).unwrap();

        assert_eq!(walk(dir.path(), false), None);

        assert_eq!(read_mode(file), 0o760);
        assert_eq!(read_mode(dir.path().join("inner")), 0o2770);
    }

    #[test]
    fn no_symlink_is_followed() {
        let (dir, outside) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        let file = create_private_file(outside.path().join("file"));
        symlink(&file, dir.path().join("to-file")).unwrap();
        symlink(outside.path(), dir.path().join("to-directory")).unwrap();

        walk(dir.path(), false);
        walk(&dir.path().join("to-directory"), false);

        assert_eq!(read_mode(file), 0o500);
    }

    #[test]
    fn the_on_root_mismatch_policy_skips_the_walk_if_the_root_is_correct() {
        let dir = TempDir::new().unwrap();
        let first = create_private_file(dir.path().join("first"));
        walk(dir.path(), true);
        let second = create_private_file(dir.path().join("second"));

        walk(dir.path(), true);

        assert_eq!([read_mode(first), read_mode(second)], [0o760, 0o500]);
    }

    #[test]
    fn a_file_that_cannot_be_examined_fails_the_walk() {
        let dir = TempDir::new().unwrap();
        let below_a_file = create_private_file(dir.path().join("file")).join("volume");

        let result =
            Walk::new(0, OnUnreadable::Fail, CancellationToken::new()).run(&below_a_file, false);

        assert!(result.unwrap_err().should_retry());
    }

    #[test]
    fn a_tree_that_is_too_deep_causes_a_warning() {
        let dir = TempDir::new().unwrap();
        create_private_file(dir.path().join("d/".repeat(MAX_DEPTH)).join("file"));

        let warning = walk(dir.path(), false).unwrap();

        assert!(warning.ends_with("it is 256 levels deep"), "{warning}");
    }
}
