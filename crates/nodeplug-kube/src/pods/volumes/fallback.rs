//! The mounts that the kubelet performs itself when a Flexvolume driver returns `Not supported`.
//!
//! The kubelet also formats a device that has no file system. nodeplug never does, because that
//! would destroy the data on a device that only appears to be empty.

use std::ffi::CStr;
use std::io;
use std::path::Path;

use nodeplug_util::disk::{self, mount_point};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, UnmountFlags};

use crate::pods::error::Error;

/// The same default as the kubelet's.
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
    let mounting = run_blocking(move || mount::mount(source, target, kind, flags, None::<&CStr>));
    match mounting.await {
        Ok(()) => Ok(()),
        Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => {
            Err(Error::invalid(format!(
                "the driver does not support mountdevice, and {device} has no {fs_type} file \
                 system. The kubelet would format it, but nodeplug never does; run mkfs yourself, \
                 or correct fsType"
            )))
        }
        Err(error) => Err(Error::node(format!(
            "the driver does not support mountdevice, and {device} cannot be mounted as \
             {fs_type}: {error}"
        ))),
    }
}

pub(super) async fn bind_mount(source: &Path, dir: &Path, is_read_only: bool) -> Result<(), Error> {
    let (from, to) = (source.to_owned(), dir.to_owned());
    let binding = run_blocking(move || {
        mount::mount_bind(&from, &to)?;
        if is_read_only && let Err(error) = mount_point::remount_read_only(&to) {
            // Undo the bind mount. Otherwise a retry would find the writable mount, and assume that
            // the work was complete.
            mount::unmount(&to, UnmountFlags::NOFOLLOW)?;
            return Err(error);
        }
        Ok(())
    });
    binding.await.map_err(|error| {
        Error::node(format!(
            "the driver does not support mount, and {} cannot be bind-mounted: {error}",
            source.display()
        ))
    })
}

pub(super) async fn unmount(dir: &Path) -> Result<(), Error> {
    let target = dir.to_owned();
    let unmounting = run_blocking(move || mount::unmount(target, UnmountFlags::NOFOLLOW));
    let result = unmounting.await;
    result.map_err(|error| Error::node(format!("cannot unmount {}: {error}", dir.display())))
}

/// Runs a mount call on a blocking thread. There is no deadline, because after a timeout the caller
/// would not know whether the call had taken effect.
async fn run_blocking<E: Into<io::Error> + Send + 'static>(
    call: impl FnOnce() -> Result<(), E> + Send + 'static,
) -> io::Result<()> {
    disk::spawn(call).await?.map_err(Into::into)
}
