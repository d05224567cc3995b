//! The mock's mount operations. Each one is idempotent, and blocks on the disk.
#![expect(
    clippy::disallowed_methods,
    reason = "the callers run on a blocking thread"
)]

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use nodeplug_util::disk;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::mount::{self, MountFlags, UnmountFlags};

use super::failure::error_with_path;

/// The directory or device that backs a volume.
pub(super) enum Source {
    Directory(PathBuf),
    Device(PathBuf),
}

/// Stages and publishes volumes.
#[derive(Clone)]
pub(super) struct Mounter {
    pub(super) scratch_dir: PathBuf,
    /// Whether to fall back to a symlink when mounting is not permitted.
    pub(super) allows_symlink_fallback: bool,
}

impl Mounter {
    /// Stages a volume, and creates its directory on first use. A device needs no staging.
    pub(super) fn stage(&self, source: &Source, staging: &Path) -> io::Result<()> {
        let Source::Directory(dir) = source else {
            return Ok(());
        };
        disk::create_dir_all(dir).map_err(|error| error_with_path(dir, error))?;
        match bind_mount(dir, staging) {
            Err(error) if self.should_fall_back_to_symlink(&error) => Ok(()),
            result => result,
        }
    }

    pub(super) fn publish(
        &self,
        source: &Source,
        staging: &Path,
        target: &Path,
        is_read_only: bool,
    ) -> io::Result<()> {
        if is_mount_point(target)? {
            return Ok(());
        }
        let bind_source = match source {
            Source::Directory(_) if is_mount_point(staging)? => {
                ignore_already_exists(DirBuilder::new().mode(0o755).create(target), target)?;
                staging
            }
            Source::Directory(dir) if self.allows_symlink_fallback => {
                return symlink_if_unprivileged(dir, staging, target, is_read_only);
            }
            Source::Directory(_) => return Err(not_staged_error(staging)),
            Source::Device(device) => {
                let mut options = File::options();
                options.write(true).create_new(true).mode(0o644);
                ignore_already_exists(options.open(target), target)?;
                device
            }
        };

        // The read-only flag has no effect on a device file.
        if is_read_only && matches!(source, Source::Directory(_)) {
            self.bind_read_only(bind_source, target)
        } else {
            bind_mount(bind_source, target)
        }
    }

    fn should_fall_back_to_symlink(&self, error: &io::Error) -> bool {
        self.allows_symlink_fallback && error.kind() == ErrorKind::PermissionDenied
    }

    /// Creates a read-only bind mount by way of a scratch mount. Remounting the target as read-only
    /// would not propagate out of a container. A new bind mount does propagate, and inherits the
    /// read-only flag of the scratch mount.
    fn bind_read_only(&self, source: &Path, target: &Path) -> io::Result<()> {
        disk::create_dir_all(&self.scratch_dir)
            .map_err(|error| error_with_path(&self.scratch_dir, error))?;
        // Call `keep`, because dropping a `TempDir` would delete the directory recursively,
        // including the files of the volume that is mounted on it.
        let mut builder = tempfile::Builder::new();
        builder.permissions(Permissions::from_mode(0o700));
        let scratch = builder.tempdir_in(&self.scratch_dir)?.keep();

        let result = bind_mount(source, &scratch).and_then(|()| {
            let flags = MountFlags::BIND | MountFlags::RDONLY;
            mount::mount_remount(&scratch, flags, "")
                .map_err(|error| error_with_path(&scratch, error))?;
            bind_mount(&scratch, target)
        });
        unpublish(&scratch)?;
        result
    }
}

/// Publishes a symlink, for a user that is not allowed to mount and so could not stage the volume.
fn symlink_if_unprivileged(
    dir: &Path,
    staging: &Path,
    target: &Path,
    is_read_only: bool,
) -> io::Result<()> {
    // Use `unmount` to test whether we may mount. The kernel checks that privilege before it
    // notices that nothing is mounted at the path.
    if mount::unmount(staging, UnmountFlags::NOFOLLOW) != Err(rustix::io::Errno::PERM) {
        return Err(not_staged_error(staging));
    }
    if is_read_only {
        let reason = "only a mount can make the volume read-only";
        return Err(io::Error::new(ErrorKind::PermissionDenied, reason));
    }
    unpublish(target)?;
    symlink(std::path::absolute(dir)?, target).map_err(|error| error_with_path(target, error))
}

fn not_staged_error(staging: &Path) -> io::Error {
    let error = io::Error::new(ErrorKind::InvalidInput, "nothing is staged there");
    error_with_path(staging, error)
}

pub(super) fn unstage(staging: &Path) -> io::Result<()> {
    if is_mount_point(staging)? {
        mount::unmount(staging, UnmountFlags::NOFOLLOW)
            .map_err(|error| error_with_path(staging, error))?;
    }
    Ok(())
}

/// Unmounts and removes a target. Only a symlink, an empty file or an empty directory is removed,
/// because publishing creates nothing else.
pub(super) fn unpublish(target: &Path) -> io::Result<()> {
    unstage(target)?;
    let removed = match fs::symlink_metadata(target) {
        Ok(file) if file.is_symlink() => fs::remove_file(target),
        Ok(file) if file.is_file() && file.len() == 0 => fs::remove_file(target),
        Ok(_) => fs::remove_dir(target),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    };
    removed.map_err(|error| error_with_path(target, error))
}

fn bind_mount(source: &Path, target: &Path) -> io::Result<()> {
    if is_mount_point(target)? {
        return Ok(());
    }
    fs::metadata(source).map_err(|error| error_with_path(source, error))?;
    mount::mount_bind(source, target).map_err(|error| error_with_path(target, error))
}

/// Uses `statx`, because a bind mount may have the same device number as its parent.
fn is_mount_point(path: &Path) -> io::Result<bool> {
    match rustix::fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty()) {
        Ok(file)
            if !file
                .stx_attributes_mask
                .contains(StatxAttributes::MOUNT_ROOT) =>
        {
            Err(io::Error::other(
                "the sample driver needs Linux 5.8 or later",
            ))
        }
        Ok(file) => Ok(file.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)),
        Err(rustix::io::Errno::NOENT) => Ok(false),
        // `statx` fails on a mount whose disk or server has died, so look the path up in the mount
        // table instead.
        Err(_) if disk::is_in_mount_table(path)? => Ok(true),
        Err(error) => Err(error_with_path(path, error)),
    }
}

fn ignore_already_exists<T>(result: io::Result<T>, path: &Path) -> io::Result<()> {
    match result {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error_with_path(path, error)),
        _ => Ok(()),
    }
}
