//! Reads where a volume is attached, for a pod that is waiting for the volume.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use nodeplug_kube::api::paths;

use super::node_objects::read_node;
use super::reader::Reader;
use super::{claim_facts, controller_facts, lists};
use crate::doctor::facts::objects::VolumeAttachment;
use crate::doctor::facts::{
    AttachmentFacts, ControllerFacts, CsiVolume, InstalledPlugins, Sidecar, VolumeFacts,
};

/// A volume that can be attached to many nodes is not held up by any of them, so a few are enough.
const MAX_OTHER_NODES: usize = 3;

/// Adds the volume's VolumeAttachment on `node`. If the volume is not attached, also adds what it is
/// waiting for. `has_multi_attach_event` covers the volumes that have no VolumeAttachments.
pub(super) async fn add(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    volume: &mut VolumeFacts,
    node: &str,
    has_multi_attach_event: bool,
) {
    let mut may_be_elsewhere = has_multi_attach_event;
    if let Some(CsiVolume {
        driver,
        handle: Some(handle),
        ..
    }) = volume.csi()
    {
        // No field selector can find a VolumeAttachment, so compute its name.
        let name = nodeplug_kube::pods::attachment_name(handle, driver, node);
        let driver = driver.clone();
        volume.attachment = reader
            .get(
                "the VolumeAttachments",
                &paths::object(paths::VOLUME_ATTACHMENTS, &name),
            )
            .await;
        match &volume.attachment {
            Ok(Some(it)) if it.status.attached && !it.metadata.is_being_deleted() => return,
            Ok(Some(_)) => {
                // Kubernetes stops counting an attachment once its Node has been deleted.
                may_be_elsewhere = true;
                volume.controller =
                    controller_facts::read(reader, installed, &driver, Sidecar::Attacher).await;
            }
            _ => {
                may_be_elsewhere |= installed
                    .csidriver(&driver)
                    .is_none_or(|it| it.requires_attachment())
            }
        }
    }
    if may_be_elsewhere {
        add_other_nodes(reader, installed, volume, node).await;
    }
}

async fn add_other_nodes(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    volume: &mut VolumeFacts,
    node: &str,
) {
    let name = volume.name_in_events().to_owned();
    let is_csi = volume.csi().is_some();
    let Some(claim) = &mut volume.claim else {
        return;
    };
    let ((), attachments) = tokio::join!(
        claim_facts::add_users(reader, claim),
        lists::attachments(reader)
    );

    let mut nodes = BTreeMap::new();
    match attachments {
        Ok(attachments) if is_csi => {
            let of_volume = attachments
                .iter()
                .filter(|it| it.spec.source.persistent_volume_name == name);
            nodes.extend(of_volume.map(|it| (it.spec.node_name.clone(), Some(it.clone()))));
        }
        _ => {
            let users = claim.users.iter().flatten().filter(|user| user.is_active());
            nodes.extend(users.map(|user| (user.node.clone(), None)));
        }
    }
    nodes.remove(node);
    let nodes = nodes.into_iter().take(MAX_OTHER_NODES);
    volume.other_nodes =
        join_all(nodes.map(|(node, attachment)| read(reader, installed, node, attachment))).await;
}

/// Reads the state of a node that a volume is attached to.
pub(super) async fn read(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    node_name: String,
    attachment: Option<VolumeAttachment>,
) -> AttachmentFacts {
    let controller = async {
        match attachment
            .as_ref()
            .filter(|it| it.metadata.is_being_deleted())
        {
            Some(it) => {
                controller_facts::read(reader, installed, &it.spec.attacher, Sidecar::Attacher)
                    .await
            }
            None => ControllerFacts::NotRead,
        }
    };
    let (node, controller) = tokio::join!(read_node(reader, &node_name), controller);
    AttachmentFacts {
        node_name,
        node,
        attachment,
        controller,
    }
}
