//! The error message for a command that cannot connect to the host.

use std::io::{self, ErrorKind};

use nodeplug_util::disk;

use crate::root::Root;
use crate::terminal::exit::Inconclusive;

const DEFAULT_KUBELET_ROOT: &str = "/var/lib/kubelet";
/// A directory that a kubelet creates in its root, but nodeplug does not.
const KUBELET_ONLY_DIRECTORY: &str = "pod-resources";

/// Explains `error`, which came from connecting to the control socket.
pub(super) async fn explain_no_host(root: &Root, error: &io::Error) -> Inconclusive {
    let name = root.path().display();
    let reason = if disk::is_hang(error) {
        format!("cannot reach the host in {name}: {error}")
    } else if error.kind() == ErrorKind::WouldBlock {
        format!("the host in {name} has stopped accepting connections")
    } else if is_kubelet_root(root, error).await {
        format!(
            "no host is running in {name}, which is a kubelet's root; \
             to see its plugins, run `nodeplug doctor --root-dir {name}` as root"
        )
    } else if error.kind() == ErrorKind::PermissionDenied {
        format!("only the user that runs the host in {name} may connect to it")
    } else {
        format!(
            "no host is running in {name}; start one with `nodeplug run`, or pass its --root-dir"
        )
    };
    Inconclusive(reason)
}

async fn is_kubelet_root(root: &Root, error: &io::Error) -> bool {
    // Other users cannot read a kubelet's root, so they can recognise it only by its path.
    if error.kind() == ErrorKind::PermissionDenied {
        return root.path() == DEFAULT_KUBELET_ROOT;
    }
    disk::metadata(&root.path().join(KUBELET_ONLY_DIRECTORY))
        .await
        .is_ok()
}
