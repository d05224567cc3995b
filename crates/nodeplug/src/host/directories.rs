//! Makes and checks the directories of a host before it runs.

use std::path::{Path, PathBuf};
use std::{fs, io};

use nodeplug_wire::is_listening;
use nodeplug_wire::proto::device::KUBELET_SOCKET;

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
    fs::create_dir_all(dir).map_err(failed)?;
    std::path::absolute(dir).map_err(failed)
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
    for root in roots {
        if root.starts_with(device_plugin_dir) || device_plugin_dir.starts_with(root) {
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
