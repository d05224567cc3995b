//! The mock's mounts. Each step may be repeated, and blocks on the disk.
#![expect(
    clippy::disallowed_methods,
    reason = "the callers run on a thread for the disk"
)]

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use nodeplug_wire::disk;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::mount::{self, MountFlags, UnmountFlags};

/// The directory that has a directory for each volume.
pub(super) struct Volumes {
    dir: PathBuf,
}

/// What a volume is on the node.
pub(super) enum Source {
    Directory(PathBuf),
    Device(PathBuf),
}

impl Volumes {
    pub(super) fn in_dir(dir: PathBuf) -> Self {
        Self { dir }
    }

    /// `None` for an ID that would lead elsewhere.
    pub(super) fn directory(&self, volume_id: &str) -> Option<Source> {
        if Path::new(volume_id).file_name()? != volume_id {
            return None;
        }
        Some(Source::Directory(self.dir.join(volume_id)))
    }
}

/// A volume's directory is made when it is first used. A device needs no staging.
pub(super) fn stage(source: &Source, staging: &Path) -> io::Result<()> {
    let Source::Directory(dir) = source else {
        return Ok(());
    };
    disk::create_dir_all(dir).map_err(|error| at(dir, error))?;
    bind(dir, staging)
}

pub(super) fn unstage(staging: &Path) -> io::Result<()> {
    if is_mount_point(staging)? {
        mount::unmount(staging, UnmountFlags::NOFOLLOW).map_err(|error| at(staging, error))?;
    }
    Ok(())
}

pub(super) fn publish(
    source: &Source,
    staging: &Path,
    target: &Path,
    is_read_only: bool,
) -> io::Result<()> {
    match source {
        Source::Directory(_) => {
            if !is_mount_point(staging)? {
                let error = io::Error::new(ErrorKind::NotFound, "nothing is staged there");
                return Err(at(staging, error));
            }
            unless_it_exists(fs::create_dir(target), target)?;
            bind(staging, target)?;
        }
        Source::Device(device) => {
            unless_it_exists(File::create_new(target), target)?;
            bind(device, target)?;
        }
    }
    // A remount does not propagate, so from a container this reaches only the driver's own copy.
    // The kubelet mounts the volume into the pod read-only by itself.
    if is_read_only {
        let flags = MountFlags::BIND | MountFlags::RDONLY;
        mount::mount_remount(target, flags, "").map_err(|error| at(target, error))?;
    }
    Ok(())
}

/// This removes only what is empty, which is all that [`publish`] makes.
pub(super) fn unpublish(target: &Path) -> io::Result<()> {
    unstage(target)?;
    let removed = match fs::symlink_metadata(target) {
        Ok(file) if file.is_file() && file.len() == 0 => fs::remove_file(target),
        Ok(_) => fs::remove_dir(target),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    };
    removed.map_err(|error| at(target, error))
}

fn bind(source: &Path, target: &Path) -> io::Result<()> {
    if is_mount_point(target)? {
        return Ok(());
    }
    fs::metadata(source).map_err(|error| at(source, error))?;
    mount::mount_bind(source, target).map_err(|error| at(target, error))
}

/// A bind mount may have the device of its parent, so only the kernel can tell.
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
        Err(error) => Err(at(path, error)),
    }
}

fn unless_it_exists<T>(made: io::Result<T>, path: &Path) -> io::Result<()> {
    match made {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(at(path, error)),
        _ => Ok(()),
    }
}

/// Adds the path to an error.
fn at(path: &Path, error: impl Into<io::Error>) -> io::Error {
    let error = error.into();
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
