//! The error message for a command that cannot connect to the host.

use std::io::{self, ErrorKind};

use nodeplug_util::disk;

use crate::root::Root;
use crate::terminal::exit::InconclusiveError;

const DEFAULT_KUBELET_ROOT: &str = "/var/lib/kubelet";
/// A directory that a kubelet or a node agent creates in its root, but `nodeplug run` does not.
const KUBELET_ONLY_DIRECTORY: &str = "pod-resources";

/// Explains `error`, which came from connecting to the control socket.
pub(super) async fn explain_no_host(root: &Root, error: &io::Error) -> InconclusiveError {
    let root_path = root.path().display();
    let reason = if disk::is_hang(error) {
        format!("cannot reach the host in {root_path}: {error}")
    } else if error.kind() == ErrorKind::WouldBlock {
        format!("the host in {root_path} has stopped accepting connections")
    } else if is_kubelet_root(root, error).await {
        format!(
            "no host is running in {root_path}, which is a kubelet's root or a node agent's; \
             to see its plugins, run `nodeplug doctor --root-dir {root_path}` as root"
        )
    } else if error.kind() == ErrorKind::PermissionDenied {
        format!("only the user that runs the host in {root_path} may connect to it")
    } else {
        format!(
            "no host is running in {root_path}; start one with `nodeplug run`, \
             or pass the --root-dir of a running host"
        )
    };
    InconclusiveError(reason)
}

async fn is_kubelet_root(root: &Root, error: &io::Error) -> bool {
    // Only the root user can read a kubelet's root directory, so other users can recognise it only
    // by its path.
    if error.kind() == ErrorKind::PermissionDenied {
        return root.path() == DEFAULT_KUBELET_ROOT;
    }
    disk::metadata(&root.path().join(KUBELET_ONLY_DIRECTORY))
        .await
        .is_ok()
}
