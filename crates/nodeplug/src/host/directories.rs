//! Makes and checks the directories of a host before it runs.
#![expect(
    clippy::disallowed_methods,
    reason = "the lint bans `HostBuilder::build`"
)]

use std::io;
use std::path::{Path, PathBuf};

use nodeplug_wire::proto::device::KUBELET_SOCKET;
use nodeplug_wire::{disk, is_listening};

/// A [`Host`](crate::Host) could not be set up.
///
/// The message names the directory, and `source()` is an [`io::Error`] that says why.
///
/// ```
/// use std::error::Error;
///
/// let error = nodeplug::Host::builder("/dev/null/plugins").build().unwrap_err();
/// assert_eq!(error.to_string(), "cannot use the directory /dev/null/plugins");
/// assert!(error.source().is_some());
/// ```
#[derive(Debug, thiserror::Error)]
#[error("cannot use the directory {}", path.display())]
pub struct BuildError {
    path: PathBuf,
    source: io::Error,
}

/// Makes a directory if it is missing, and returns its absolute path.
pub(super) fn make(dir: &Path) -> Result<PathBuf, BuildError> {
    let failed = |source| BuildError {
        path: dir.to_owned(),
        source,
    };
    disk::create_dir_all(dir).map_err(failed)?;
    std::path::absolute(dir).map_err(failed)
}

/// Like [`make`], for a directory in which a socket is enough to register a plugin.
pub(super) fn make_protected(dir: &Path) -> Result<PathBuf, BuildError> {
    check_protected(dir)?;
    make(dir)
}

/// Fails if every user can write to the directory, or can replace it.
pub(super) fn check_protected(dir: &Path) -> Result<(), BuildError> {
    disk::check_not_world_writable(dir).map_err(|error| BuildError {
        path: dir.to_owned(),
        source: io::Error::new(io::ErrorKind::PermissionDenied, error),
    })
}

/// Makes the directory of a socket, and returns the socket's absolute path.
pub(super) fn make_for_socket(socket: &Path) -> Result<PathBuf, BuildError> {
    match (socket.parent(), socket.file_name()) {
        (Some(dir), Some(name)) if !socket.is_dir() => {
            Ok(make(&Path::new(".").join(dir))?.join(name))
        }
        _ => Err(BuildError {
            path: socket.to_owned(),
            source: io::Error::other("an endpoint has to be the path of the socket itself"),
        }),
    }
}

/// Fails if another process serves device plugins from this directory.
pub(super) fn check_not_in_use(device_plugin_dir: &Path) -> Result<(), BuildError> {
    if !is_listening(&device_plugin_dir.join(KUBELET_SOCKET)) {
        return Ok(());
    }
    let reason = "its kubelet.sock answers, so a kubelet or another host owns it; \
                  stop that, or choose another";
    Err(BuildError {
        path: device_plugin_dir.to_owned(),
        source: io::Error::new(io::ErrorKind::AddrInUse, reason),
    })
}

/// Fails if the device plugin directory overlaps one in which sockets are discovered.
pub(super) fn check_apart(device_plugin_dir: &Path, roots: &[PathBuf]) -> Result<(), BuildError> {
    let cleared = real(device_plugin_dir);
    for root in roots {
        let root = real(root);
        if root.starts_with(&cleared) || cleared.starts_with(&root) {
            let reason = "the sockets in a device plugin directory are cleared, \
                          so keep it apart from the registry";
            return Err(BuildError {
                path: device_plugin_dir.to_owned(),
                source: io::Error::new(io::ErrorKind::InvalidInput, reason),
            });
        }
    }
    Ok(())
}

/// Fails if the host would remove a driver's socket at its start.
pub(super) fn check_not_cleared(socket: &Path, device_plugin_dir: &Path) -> Result<(), BuildError> {
    if socket.parent().map(real) != Some(real(device_plugin_dir)) {
        return Ok(());
    }
    let reason = "the sockets in a device plugin directory are cleared, \
                  so put the CSI endpoint elsewhere";
    Err(BuildError {
        path: device_plugin_dir.to_owned(),
        source: io::Error::new(io::ErrorKind::InvalidInput, reason),
    })
}

/// A symlink or `..` can give one directory two paths.
fn real(dir: &Path) -> PathBuf {
    dir.canonicalize().unwrap_or_else(|_| dir.to_owned())
}
