//! Asks a controller which nodes a volume is attached to.

use std::ops::ControlFlow;

use nodeplug_wire::proto::csi::ControllerGetVolumeRequest;

use super::client::Client;
use super::error::Error;
use super::secrets::Secrets;
use super::volume::Volume;

impl Client {
    /// Returns the IDs of the nodes on which the driver reports the volume as published. The list
    /// is empty if the driver does not report nodes, or does not know the volume.
    pub(crate) async fn published_nodes(&self, volume: &Volume) -> Result<Vec<String>, Error> {
        let controller = self.controller_service().await?;
        let status = if controller.capabilities.get_volume_reports_nodes {
            let volume_id = volume.handle.clone();
            let request = ControllerGetVolumeRequest { volume_id };
            let reply = self
                .send(&controller, request, volume, &Secrets::none())
                .await;
            reply.map(|reply| reply.status)
        } else if controller.capabilities.list_volumes_reports_nodes {
            let mut status = None;
            let listing = self.visit_volumes(|entry| match entry.volume {
                Some(listed) if listed.volume_id == volume.handle => {
                    status = entry.status;
                    ControlFlow::Break(())
                }
                _ => ControlFlow::Continue(()),
            });
            listing.await.map(|()| status)
        } else {
            Ok(None)
        };

        let mut nodes = match status {
            Err(error) if error.is_not_found() || error.is_unimplemented() => Vec::new(),
            status => status?.unwrap_or_default().published_node_ids,
        };
        // The hostpath driver reports an empty ID for a volume that has never been published.
        nodes.retain(|id| !id.is_empty());
        Ok(nodes)
    }
}
