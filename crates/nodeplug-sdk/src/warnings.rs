//! Logs warnings about socket paths and device lists that the kubelet would reject. The kubelet
//! reports these only in its own log, which a plugin's author rarely sees.

use std::path::Path;

use nodeplug_wire::MAX_SOCKET_PATH;
use nodeplug_wire::client::limits::KUBELET_MAX_MESSAGE_BYTES;
use nodeplug_wire::proto::device::{HEALTHY, ListAndWatchResponse};
use prost::Message;
use tracing::warn;

/// The registry directory as most kubelets see it. A container often mounts it at a shorter path.
pub(crate) const DEFAULT_REGISTRY_DIR: &str = "/var/lib/kubelet/plugins_registry";
/// The directory of `kubelet.sock` as most kubelets see it.
pub(crate) const DEFAULT_DEVICE_PLUGIN_DIR: &str = "/var/lib/kubelet/device-plugins";

/// Warns if the socket's path is too long, either at `path` where we bind it, or in `default_dir`
/// where the kubelet probably sees it.
pub(crate) fn warn_if_socket_path_too_long(path: &Path, default_dir: &str) {
    let default_path = Path::new(default_dir).join(path.file_name().unwrap_or_default());
    if is_too_long(path) {
        warn_path_too_long(path);
    } else if is_too_long(&default_path) {
        warn_path_too_long(&default_path);
    }
}

/// Warns if a registration's endpoint is too long or not absolute. An empty endpoint is valid, and
/// means the registration socket itself.
pub(crate) fn warn_if_endpoint_invalid(endpoint: &str) {
    let path = Path::new(endpoint);
    if is_too_long(path) {
        warn_path_too_long(path);
    } else if !endpoint.is_empty() && !path.is_absolute() {
        warn!(
            "the kubelet cannot dial {endpoint:?}; use the socket's absolute path on the host, \
             with no unix://"
        );
    }
}

fn is_too_long(path: &Path) -> bool {
    path.as_os_str().len() > MAX_SOCKET_PATH
}

fn warn_path_too_long(path: &Path) {
    let length = path.as_os_str().len();
    warn!(
        "the kubelet cannot dial {path:?}, which has {length} bytes; shorten it to at most \
         {MAX_SOCKET_PATH}"
    );
}

/// Warns if the list is too large for the kubelet, or if a device's health is `Healthy` in the
/// wrong letter case.
pub(crate) fn warn_if_device_list_invalid(list: &ListAndWatchResponse) {
    let size = list.encoded_len();
    if size > KUBELET_MAX_MESSAGE_BYTES {
        let count = list.devices.len();
        warn!(
            "the list of {count} devices has {size} bytes, and the kubelet drops a plugin whose \
             list exceeds {KUBELET_MAX_MESSAGE_BYTES} bytes; offer fewer devices, or shorten their IDs"
        );
    }

    for device in &list.devices {
        let health = &device.health;
        if health != HEALTHY && health.eq_ignore_ascii_case(HEALTHY) {
            warn!("the kubelet treats the health {health:?} as unhealthy; write {HEALTHY:?}");
            return;
        }
    }
}
