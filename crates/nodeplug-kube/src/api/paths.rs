//! The URL paths of the collections that nodeplug uses, and functions that build paths from them.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// The Nodes.
pub const NODES: &str = "/api/v1/nodes";
/// The Pods of all namespaces.
pub const PODS: &str = "/api/v1/pods";
/// The PersistentVolumes.
pub const PERSISTENT_VOLUMES: &str = "/api/v1/persistentvolumes";
/// The CSINodes.
pub const CSINODES: &str = "/apis/storage.k8s.io/v1/csinodes";
/// The CSIDrivers.
pub const CSIDRIVERS: &str = "/apis/storage.k8s.io/v1/csidrivers";
/// The StorageClasses.
pub const STORAGE_CLASSES: &str = "/apis/storage.k8s.io/v1/storageclasses";
/// The VolumeAttachments.
pub const VOLUME_ATTACHMENTS: &str = "/apis/storage.k8s.io/v1/volumeattachments";
/// The Leases that kubelets renew, each named after its node.
pub const NODE_LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

/// The versions of the `resource.k8s.io` API, which DRA uses, newest first.
pub(crate) const RESOURCE_API_VERSIONS: [&str; 3] = ["v1", "v1beta2", "v1beta1"];

const ESCAPED_CHARS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');

/// Returns the path of the collection of a core resource, such as `pods`, in one namespace.
pub fn in_namespace(namespace: &str, resource: &str) -> String {
    format!("/api/v1/namespaces/{}/{resource}", encode(namespace))
}

/// Returns the path of the object `name` in a collection.
pub fn object(collection: &str, name: &str) -> String {
    format!("{collection}/{}", encode(name))
}

/// Returns a collection's path with a field selector, such as `spec.nodeName=node-1`.
pub fn with_field_selector(collection: &str, selector: &str) -> String {
    with_query(collection, &format!("fieldSelector={}", encode(selector)))
}

/// Percent-encodes a name or a selector for use in a URL.
pub fn encode(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED_CHARS).to_string()
}

/// Appends parameters to a path that may already have a query.
pub(super) fn with_query(path: &str, parameters: &str) -> String {
    let separator = if path.contains('?') { '&' } else { '?' };
    format!("{path}{separator}{parameters}")
}

/// Returns the resource that a collection holds, such as `pods`, for use in messages.
pub(super) fn resource_name(collection: &str) -> &str {
    let path = collection.split('?').next().unwrap_or_default();
    path.rsplit('/').next().unwrap_or_default()
}
