//! The mounts that the kubelet makes itself when a Flexvolume driver answers `Not supported`.
//!
//! The kubelet also formats a device that has no file system. We never do, since a device that
//! only looks empty would lose its data.

use std::ffi::CStr;
use std::io;
use std::path::Path;

use nodeplug_wire::disk;
use rustix::fs::StatVfsMountFlags;
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, UnmountFlags};

use crate::pods::error::Error;

/// The kubelet's.
const DEFAULT_FS_TYPE: &str = "ext4";

pub(super) async fn mount_device(
    device: &str,
    dir: &Path,
    fs_type: &str,
    is_read_only: bool,
) -> Result<(), Error> {
    let fs_type = match fs_type {
        "" => DEFAULT_FS_TYPE,
        named => named,
    };
    let mut flags = MountFlags::empty();
    flags.set(MountFlags::RDONLY, is_read_only);

    let (source, target, kind) = (device.to_owned(), dir.to_owned(), fs_type.to_owned());
    let mounting = on_disk(move || mount::mount(source, target, kind, flags, None::<&CStr>));
    match mounting.await {
        Ok(()) => Ok(()),
        Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => {
            Err(Error::permanent(format!(
                "the driver leaves mountdevice to us, and {device} has no {fs_type} file system. \
                 The kubelet would format it, and nodeplug never does; run mkfs yourself, or \
                 correct fsType"
            )))
        }
        Err(error) => Err(Error::retryable(format!(
            "the driver leaves mountdevice to us, and {device} cannot be mounted as {fs_type}: {error}"
        ))),
    }
}

pub(super) async fn bind(source: &Path, dir: &Path, is_read_only: bool) -> Result<(), Error> {
    let (from, to) = (source.to_owned(), dir.to_owned());
    let binding = on_disk(move || {
        mount::mount_bind(&from, &to)?;
        if is_read_only && let Err(error) = make_read_only(&to) {
            // A later try would take the writable mount for a finished one.
            mount::unmount(&to, UnmountFlags::NOFOLLOW)?;
            return Err(error);
        }
        Ok(())
    });
    binding.await.map_err(|error| {
        Error::retryable(format!(
            "the driver leaves mount to us, and {} cannot be bind-mounted: {error}",
            source.display()
        ))
    })
}

/// A bind mount takes no flag until it is remounted, and that drops the flags which it had.
fn make_read_only(dir: &Path) -> rustix::io::Result<()> {
    let had = rustix::fs::statvfs(dir)?.f_flag;
    let mut flags = MountFlags::BIND | MountFlags::RDONLY;
    flags.set(MountFlags::NOSUID, had.contains(StatVfsMountFlags::NOSUID));
    flags.set(MountFlags::NODEV, had.contains(StatVfsMountFlags::NODEV));
    flags.set(MountFlags::NOEXEC, had.contains(StatVfsMountFlags::NOEXEC));
    mount::mount_remount(dir, flags, "")
}

pub(super) async fn unmount(dir: &Path) -> Result<(), Error> {
    let target = dir.to_owned();
    let unmounting = on_disk(move || mount::unmount(target, UnmountFlags::NOFOLLOW));
    let result = unmounting.await;
    result.map_err(|error| Error::retryable(format!("cannot unmount {}: {error}", dir.display())))
}

/// This has no deadline, since until the call ends nobody can tell what is mounted.
async fn on_disk(call: impl FnOnce() -> rustix::io::Result<()> + Send + 'static) -> io::Result<()> {
    Ok(disk::spawn(call).await??)
}
