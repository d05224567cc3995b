//! The lists that many pods and claims may depend on. Each is read at most once.

use std::sync::Arc;

use nodeplug_kube::api::paths;

use super::reader::Reader;
use crate::doctor::facts::objects::{Node, PersistentVolume, Pod, StorageClass, VolumeAttachment};
use crate::doctor::facts::{ClaimUser, ReadResult};

pub(super) type Shared<T> = ReadResult<Arc<Vec<T>>>;

pub(super) const UNBOUND_VOLUMES_KEY: &str = "unbound volumes";

pub(super) fn claim_users_key(namespace: &str) -> String {
    format!("claim users in {namespace}")
}

pub(super) async fn storage_classes(reader: &Reader<'_>) -> ReadResult<Vec<StorageClass>> {
    let path = paths::STORAGE_CLASSES;
    reader
        .once(path, reader.list("the StorageClasses", path))
        .await
}

/// Returns the pods of a namespace that have a claim.
pub(super) async fn claim_users(reader: &Reader<'_>, namespace: &str) -> Shared<ClaimUser> {
    let read = async {
        let mut users = Vec::new();
        let keep = |pod: Pod| users.extend(ClaimUser::from_pod(&pod, reader.now()));
        let path = paths::in_namespace(namespace, "pods");
        reader
            .for_each(&format!("the pods of {namespace}"), &path, keep)
            .await?;
        Ok(Arc::new(users))
    };
    reader.once(&claim_users_key(namespace), read).await
}

/// Returns what decides whether a claim can be bound to the volume, unless the volume is bound.
pub(super) fn keep_if_unbound(mut volume: PersistentVolume) -> Option<PersistentVolume> {
    if volume.status.is_bound() {
        return None;
    }
    volume.spec.storage_class_name = volume.class_name().to_owned();
    volume.metadata.annotations.clear();
    volume.spec.csi = None;
    volume.spec.other.clear();
    Some(volume)
}

pub(super) async fn unbound_volumes(reader: &Reader<'_>) -> Shared<PersistentVolume> {
    let read = reader.list_filtered(
        "the PersistentVolumes",
        paths::PERSISTENT_VOLUMES,
        keep_if_unbound,
    );
    reader
        .once(UNBOUND_VOLUMES_KEY, async { read.await.map(Arc::new) })
        .await
}

/// Returns every VolumeAttachment, because no field selector can find those of a volume or a node.
pub(super) async fn attachments(reader: &Reader<'_>) -> Shared<VolumeAttachment> {
    let keep = |mut attachment: VolumeAttachment| {
        attachment.metadata.annotations.clear();
        attachment.status.attachment_metadata.clear();
        Some(attachment)
    };
    let path = paths::VOLUME_ATTACHMENTS;
    let read = reader.list_filtered("the list of VolumeAttachments", path, keep);
    reader.once(path, async { read.await.map(Arc::new) }).await
}

/// Returns every Node, with only its name, labels and taints.
pub(super) async fn nodes(reader: &Reader<'_>) -> Shared<Node> {
    let keep = |mut node: Node| {
        node.metadata.annotations.clear();
        node.status = Default::default();
        Some(node)
    };
    let read = reader.list_filtered("the Nodes", paths::NODES, keep);
    reader
        .once(paths::NODES, async { read.await.map(Arc::new) })
        .await
}
