//! What to tell a user whose command has found no host.

use std::io::{self, ErrorKind};

use nodeplug_wire::disk;

use crate::root::Root;
use crate::terminal::exit::CouldNotLook;

const USUAL_KUBELET_ROOT: &str = "/var/lib/kubelet";
/// A directory that a kubelet makes in its root, and nodeplug does not.
const KUBELETS_OWN_DIRECTORY: &str = "pod-resources";

/// `error` is that of connecting to the control socket.
pub(super) async fn explain_no_host(root: &Root, error: &io::Error) -> CouldNotLook {
    let name = root.path().display();
    let reason = if disk::is_hang(error) {
        format!("cannot reach the host in {name}: {error}")
    } else if error.kind() == ErrorKind::WouldBlock {
        format!("the host in {name} has stopped accepting connections")
    } else if is_a_kubelets(root, error).await {
        format!(
            "no host is running in {name}, which is a kubelet's root; \
             to see its plugins, run `nodeplug doctor --root-dir {name}` as root"
        )
    } else if error.kind() == ErrorKind::PermissionDenied {
        format!("only the owner of the host in {name} may talk to it")
    } else {
        format!(
            "no host is running in {name}; start one with `nodeplug run`, or pass its --root-dir"
        )
    };
    CouldNotLook(reason)
}

async fn is_a_kubelets(root: &Root, error: &io::Error) -> bool {
    // A kubelet's root is closed to other users, who can then only go by its name.
    if error.kind() == ErrorKind::PermissionDenied {
        return root.path() == USUAL_KUBELET_ROOT;
    }
    disk::metadata(&root.path().join(KUBELETS_OWN_DIRECTORY))
        .await
        .is_ok()
}
