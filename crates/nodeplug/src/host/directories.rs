//! Creates and validates the directories of a host before it runs.
#![expect(
    clippy::disallowed_methods,
    reason = "the lint bans `HostBuilder::build`"
)]

use std::io;
use std::path::{Path, PathBuf};

use nodeplug_util::disk;
use nodeplug_wire::is_listening;
use nodeplug_wire::proto::device::KUBELET_SOCKET;

/// The error returned when a [`Host`](crate::Host) cannot be built.
///
/// The message names the directory, and `source()` is an [`io::Error`] with the cause.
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

/// Creates a directory if it is missing, and returns its absolute path.
pub(super) fn create(dir: &Path) -> Result<PathBuf, BuildError> {
    let failed = |source| BuildError {
        path: dir.to_owned(),
        source,
    };
    disk::create_dir_all(dir).map_err(failed)?;
    std::path::absolute(dir).map_err(failed)
}

/// Like [`create`], but first checks the permissions. Use this for a directory in which anyone who
/// can create a socket can register a plugin.
pub(super) fn create_protected(dir: &Path) -> Result<PathBuf, BuildError> {
    check_protected(dir)?;
    create(dir)
}

/// Returns an error if every user can write to the directory or replace it.
pub(super) fn check_protected(dir: &Path) -> Result<(), BuildError> {
    disk::check_not_world_writable(dir).map_err(|error| BuildError {
        path: dir.to_owned(),
        source: io::Error::new(io::ErrorKind::PermissionDenied, error),
    })
}

/// Creates the parent directory of a socket, and returns the socket's absolute path.
pub(super) fn create_for_socket(socket: &Path) -> Result<PathBuf, BuildError> {
    match (socket.parent(), socket.file_name()) {
        (Some(dir), Some(name)) if !socket.is_dir() => {
            Ok(create(&Path::new(".").join(dir))?.join(name))
        }
        _ => Err(BuildError {
            path: socket.to_owned(),
            source: io::Error::other(
                "a CSI endpoint must be the path of the socket itself, not a directory",
            ),
        }),
    }
}

/// Returns an error if another process is listening on `kubelet.sock` in this directory.
pub(super) fn check_not_in_use(device_plugin_dir: &Path) -> Result<(), BuildError> {
    if !is_listening(&device_plugin_dir.join(KUBELET_SOCKET)) {
        return Ok(());
    }
    let reason = "its kubelet.sock is in use by a kubelet or another host; \
                  stop that process, or choose another directory";
    Err(BuildError {
        path: device_plugin_dir.to_owned(),
        source: io::Error::new(io::ErrorKind::AddrInUse, reason),
    })
}

/// Returns an error if the device plugin directory overlaps a directory that discovery watches.
pub(super) fn check_no_overlap(
    device_plugin_dir: &Path,
    roots: &[PathBuf],
) -> Result<(), BuildError> {
    let cleared = canonical(device_plugin_dir);
    for root in roots {
        let root = canonical(root);
        if root.starts_with(&cleared) || cleared.starts_with(&root) {
            let reason = "sockets in the device plugin directory are deleted at startup, \
                          so it must not overlap the registry directory";
            return Err(BuildError {
                path: device_plugin_dir.to_owned(),
                source: io::Error::new(io::ErrorKind::InvalidInput, reason),
            });
        }
    }
    Ok(())
}

/// Returns an error if a CSI driver's socket is in the device plugin directory, where the host
/// would delete it at startup.
pub(super) fn check_not_cleared(socket: &Path, device_plugin_dir: &Path) -> Result<(), BuildError> {
    if socket.parent().map(canonical) != Some(canonical(device_plugin_dir)) {
        return Ok(());
    }
    let reason = "sockets in the device plugin directory are deleted at startup, \
                  so put the CSI endpoint elsewhere";
    Err(BuildError {
        path: device_plugin_dir.to_owned(),
        source: io::Error::new(io::ErrorKind::InvalidInput, reason),
    })
}

/// Resolves symlinks and `..`, so that two paths to the same directory compare equal.
fn canonical(dir: &Path) -> PathBuf {
    dir.canonicalize().unwrap_or_else(|_| dir.to_owned())
}
