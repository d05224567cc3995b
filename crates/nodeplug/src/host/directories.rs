//! Creates and validates the directories of a host before it runs.
#![expect(
    clippy::disallowed_methods,
    reason = "only `HostBuilder::build` calls these functions, and the lint already bans it"
)]

use std::io;
use std::path::{Path, PathBuf};

use nodeplug_util::disk;
use nodeplug_wire::proto::device::KUBELET_SOCKET;
use nodeplug_wire::{ErrorKind, is_listening};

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
    kind: ErrorKind,
    path: PathBuf,
    source: io::Error,
}

impl BuildError {
    fn new(kind: ErrorKind, path: &Path, source: io::Error) -> Self {
        Self {
            kind,
            path: path.to_owned(),
            source,
        }
    }

    fn invalid(path: &Path, reason: &str) -> Self {
        let source = io::Error::new(io::ErrorKind::InvalidInput, reason);
        Self::new(ErrorKind::Invalid, path, source)
    }

    /// Returns the kind of failure.
    ///
    /// | Kind | Meaning |
    /// | --- | --- |
    /// | [`Invalid`](ErrorKind::Invalid) | A directory is world-writable, or the paths overlap or are malformed |
    /// | [`InUse`](ErrorKind::InUse) | A kubelet or another host serves `kubelet.sock` in the directory |
    /// | [`Disk`](ErrorKind::Disk) | The directory cannot be created |
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Returns whether building the same host may succeed later, for example after the previous
    /// host has exited.
    pub fn should_retry(&self) -> bool {
        self.kind.is_transient() || disk::is_transient(&self.source)
    }
}

/// Creates a directory if it is missing, and returns its absolute path.
pub(super) fn create(dir: &Path) -> Result<PathBuf, BuildError> {
    let to_build_error = |source| BuildError::new(ErrorKind::Disk, dir, source);
    disk::create_dir_all(dir).map_err(to_build_error)?;
    std::path::absolute(dir).map_err(to_build_error)
}

/// Like [`create`], but first checks the permissions. Use this for a directory in which anyone who
/// can create a socket can register a plugin.
pub(super) fn check_permissions_and_create(dir: &Path) -> Result<PathBuf, BuildError> {
    check_permissions(dir)?;
    create(dir)
}

/// Returns an error if every user can write to the directory or replace it.
pub(super) fn check_permissions(dir: &Path) -> Result<(), BuildError> {
    disk::check_not_world_writable(dir).map_err(|error| {
        let source = io::Error::new(io::ErrorKind::PermissionDenied, error);
        BuildError::new(ErrorKind::Invalid, dir, source)
    })
}

/// Creates the parent directory of a socket, and returns the socket's absolute path.
pub(super) fn create_socket_dir(socket: &Path) -> Result<PathBuf, BuildError> {
    match (socket.parent(), socket.file_name()) {
        (Some(dir), Some(name)) if !socket.is_dir() => {
            Ok(create(&Path::new(".").join(dir))?.join(name))
        }
        _ => Err(BuildError::invalid(
            socket,
            "a CSI endpoint must be the path of the socket itself, not a directory",
        )),
    }
}

/// Returns an error if another process is listening on `kubelet.sock` in this directory.
pub(super) fn check_not_in_use(device_plugin_dir: &Path) -> Result<(), BuildError> {
    if !is_listening(&device_plugin_dir.join(KUBELET_SOCKET)) {
        return Ok(());
    }
    let reason = "its kubelet.sock is in use by a kubelet or another host; \
                  stop that process, or choose another directory";
    let source = io::Error::new(io::ErrorKind::AddrInUse, reason);
    Err(BuildError::new(ErrorKind::InUse, device_plugin_dir, source))
}

/// Returns an error if the device plugin directory overlaps a directory that discovery watches.
pub(super) fn check_no_overlap(
    device_plugin_dir: &Path,
    roots: &[PathBuf],
) -> Result<(), BuildError> {
    let canonical_dir = canonical(device_plugin_dir);
    for root in roots {
        let root = canonical(root);
        if root.starts_with(&canonical_dir) || canonical_dir.starts_with(&root) {
            let reason = "sockets in the device plugin directory are deleted at startup, \
                          so it must not overlap the registry directory";
            return Err(BuildError::invalid(device_plugin_dir, reason));
        }
    }
    Ok(())
}

/// Returns an error if a CSI driver's socket is in the device plugin directory, where the host
/// would delete it at startup.
pub(super) fn check_outside_device_plugin_dir(
    socket: &Path,
    device_plugin_dir: &Path,
) -> Result<(), BuildError> {
    if socket.parent().map(canonical) != Some(canonical(device_plugin_dir)) {
        return Ok(());
    }
    let reason = "sockets in the device plugin directory are deleted at startup, \
                  so put the CSI endpoint elsewhere";
    Err(BuildError::invalid(device_plugin_dir, reason))
}

/// Resolves symlinks and `..`, so that two paths to the same directory compare equal.
fn canonical(dir: &Path) -> PathBuf {
    dir.canonicalize().unwrap_or_else(|_| dir.to_owned())
}
