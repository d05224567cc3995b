//! Verifies what is really at a target after the driver has reported a successful publish.

use std::path::Path;
use std::time::Duration;

use nodeplug_util::disk::mount_point;
use tokio::time::{Instant, sleep};

use crate::volume::error::{Error, ErrorKind};
use crate::volume::fs_ops::{self, Content};
use crate::volume::health::{self, Health, MountChecker};
use crate::volume::in_use;
use crate::volume::machine::MountKind;

/// How long to wait for a mount to appear. Some FUSE drivers return success shortly before it does.
const LATE_MOUNT_WAIT: Duration = Duration::from_secs(1);
const LATE_MOUNT_POLL: Duration = Duration::from_millis(50);

pub(super) async fn inspect_mount_kind(path: &Path) -> MountKind {
    match fs_ops::inspect(path).await {
        Ok(content) if content.is_mounted() => MountKind::MountPoint,
        Ok(Content::NonEmpty) => MountKind::Files,
        _ => MountKind::NotVisible,
    }
}

/// Returns an error unless the volume is really available at the target. The owner would otherwise
/// write to the node's own disk, or to a mount on which every system call fails.
pub(super) async fn check_published(
    target: &Path,
    mut kind: MountKind,
    is_first_mount: bool,
) -> Result<MountKind, Error> {
    let started = Instant::now();
    while kind == MountKind::NotVisible && started.elapsed() < LATE_MOUNT_WAIT {
        sleep(LATE_MOUNT_POLL).await;
        kind = inspect_mount_kind(target).await;
    }

    let problem = match kind {
        MountKind::MountPoint => match probe_mount_error(target, is_first_mount).await {
            Some(error) => format!(
                "the mount at {target:?} is dead: {error}. Check the volume's disk or server, and \
                 stop whatever still uses an earlier mount of it"
            ),
            None => return Ok(kind),
        },
        MountKind::Files if in_use::find_unpropagated_mount(target).await.is_none() => {
            return Ok(kind);
        }
        MountKind::Files | MountKind::NotVisible => format!(
            "the host sees no mount at {target:?}. If the driver runs in a container, mount that \
             path and the host's root directory into the container with shared mount propagation \
             (rshared, or Bidirectional)"
        ),
    };
    let message = format!("NodePublishVolume succeeded, but {problem}");
    Err(Error::new(ErrorKind::Refused, message))
}

/// Returns the error with which the mount at `target` fails, if any. A local file system that has
/// just been mounted for the first time (`is_first_mount`) is not probed.
async fn probe_mount_error(target: &Path, is_first_mount: bool) -> Option<rustix::io::Errno> {
    if is_first_mount
        && let Ok(file) = fs_ops::stat_without_server(target).await
        && !health::may_have_server(target, &file).await
    {
        return None;
    }
    match MountChecker::default().check_path(target).await {
        Ok(Health::Dead(error) | Health::Failing(error)) => Some(error),
        _ => None,
    }
}

/// Returns an error if the target is a bind mount of the empty staging directory.
///
/// `NodeStageVolume` can succeed although its mount disappears immediately, for example when a FUSE
/// daemon forks and then fails. The driver then publishes the empty staging directory, which is on
/// the node's own disk.
pub(super) async fn check_not_bound_to_empty_staging(
    target: &Path,
    staging: &Path,
) -> Result<(), Error> {
    let inode_at = async |path| {
        let file = fs_ops::stat_without_server(path).await.ok()?;
        Some((file.stx_dev_major, file.stx_dev_minor, file.stx_ino))
    };
    if matches!(fs_ops::inspect(staging).await, Ok(Content::Empty))
        && inode_at(target).await.is_some()
        && inode_at(target).await == inode_at(staging).await
    {
        return Err(Error::new(
            ErrorKind::Refused,
            "NodeStageVolume succeeded, but nothing is mounted at the staging path, and the driver \
             has published that empty directory; check the driver's log for why its mount failed",
        ));
    }
    Ok(())
}

/// Returns an error if the target is on a local file system that is read-only as a whole.
pub(super) async fn check_writable(target: &Path) -> Result<(), Error> {
    if !MountChecker::default().is_on_read_only_disk(target).await {
        return Ok(());
    }
    let message = format!(
        "Read-only file system at {target:?}. Add --read-only, or unmount every owner and check \
         the volume's disk"
    );
    Err(Error::new(ErrorKind::Refused, message))
}

/// Remounts the target read-only if it is still writable.
///
/// Some drivers ignore the read-only flag, and a remount inside a driver's container does not
/// propagate to the host. Under Kubernetes the container runtime enforces the flag. Here the host
/// has to enforce it.
pub(super) async fn ensure_read_only(target: &Path) -> Result<(), Error> {
    if fs_ops::inspect(target).await? != Content::MountPoint {
        return Ok(());
    }
    let verb = "set the read-only flag, which the driver has ignored, on";
    fs_ops::run_blocking(verb, target, mount_point::remount_read_only).await
}
