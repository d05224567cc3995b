//! Asks a controller which nodes a volume is attached to.

use nodeplug_wire::proto::csi::{ControllerGetVolumeRequest, ListVolumesRequest, VolumeStatus};

use super::capabilities::ControllerCapabilities;
use super::client::{Client, Service};
use super::error::Error;
use super::secrets::Secrets;
use super::volume::Volume;

const PAGE_SIZE: i32 = 500;
/// Limits the pages of `ListVolumes`. Otherwise a driver that never stops returning page tokens
/// would keep the volume locked forever.
const MAX_PAGES: usize = 2000;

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
            self.find_status_in_volume_list(&controller, volume).await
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

    async fn find_status_in_volume_list(
        &self,
        controller: &Service<ControllerCapabilities>,
        volume: &Volume,
    ) -> Result<Option<VolumeStatus>, Error> {
        let mut starting_token = String::new();
        for _ in 0..MAX_PAGES {
            let request = ListVolumesRequest {
                max_entries: PAGE_SIZE,
                starting_token,
            };
            let page = self
                .send(controller, request, volume, &Secrets::none())
                .await?;
            for entry in page.entries {
                if entry
                    .volume
                    .is_some_and(|listed| listed.volume_id == volume.handle)
                {
                    return Ok(entry.status);
                }
            }
            if page.next_token.is_empty() {
                return Ok(None);
            }
            starting_token = page.next_token;
        }
        Err(self.final_error(format!("ListVolumes has more than {MAX_PAGES} pages")))
    }
}
