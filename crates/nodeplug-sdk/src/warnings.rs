//! Warns of what a kubelet cannot take. The kubelet says so only in its own log, which the author
//! of a plugin seldom sees.

use std::path::Path;

use nodeplug_wire::MAX_SOCKET_PATH;
use nodeplug_wire::client::limits::KUBELET_MAX_MESSAGE;
use nodeplug_wire::proto::device::{HEALTHY, ListAndWatchResponse};
use prost::Message;
use tracing::warn;

/// Where most kubelets see the registry. A container often has it at a shorter path.
pub(crate) const USUAL_REGISTRY_DIR: &str = "/var/lib/kubelet/plugins_registry";
/// The same for the directory of `kubelet.sock`.
pub(crate) const USUAL_DEVICE_PLUGIN_DIR: &str = "/var/lib/kubelet/device-plugins";

/// For a socket that we bind at `path`, and that the kubelet may see in `usual_dir`.
pub(crate) fn warn_of_own_socket(path: &Path, usual_dir: &str) {
    let usual_path = Path::new(usual_dir).join(path.file_name().unwrap_or_default());
    if is_too_long(path) {
        warn_of_length(path);
    } else if is_too_long(&usual_path) {
        warn_of_length(&usual_path);
    }
}

/// For the endpoint that a registration names. An empty one means the registration's own socket.
pub(crate) fn warn_of_endpoint(endpoint: &str) {
    let path = Path::new(endpoint);
    if is_too_long(path) {
        warn_of_length(path);
    } else if !endpoint.is_empty() && !path.is_absolute() {
        warn!(
            "the kubelet cannot dial {endpoint:?}; give the socket's absolute path on the host, \
             with no unix://"
        );
    }
}

fn is_too_long(path: &Path) -> bool {
    path.as_os_str().len() > MAX_SOCKET_PATH
}

fn warn_of_length(path: &Path) {
    let length = path.as_os_str().len();
    warn!(
        "the kubelet cannot dial {path:?}, which has {length} bytes; \
         shorten it to {MAX_SOCKET_PATH}"
    );
}

pub(crate) fn warn_of_device_list(list: &ListAndWatchResponse) {
    let size = list.encoded_len();
    if size > KUBELET_MAX_MESSAGE {
        let count = list.devices.len();
        warn!(
            "the list of {count} devices has {size} bytes, and the kubelet drops a plugin whose \
             list has over {KUBELET_MAX_MESSAGE}; offer fewer devices, or shorten their IDs"
        );
    }

    for device in &list.devices {
        let health = &device.health;
        if health != HEALTHY && health.eq_ignore_ascii_case(HEALTHY) {
            warn!("the kubelet takes the health {health:?} for unhealthy; write {HEALTHY:?}");
            return;
        }
    }
}
