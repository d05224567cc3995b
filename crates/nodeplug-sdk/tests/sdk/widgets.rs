//! A device plugin whose device list is set by the test, and whose responses echo the request.

use futures_util::stream::{self, BoxStream, StreamExt};
use nodeplug_sdk::proto::device::device_plugin_server::DevicePlugin;
use nodeplug_sdk::proto::device::*;
use nodeplug_sdk::tonic::{self, Request, Response, Result, Status};
use tokio::sync::watch;

pub(crate) const OPTIONS: DevicePluginOptions = DevicePluginOptions {
    pre_start_required: true,
    get_preferred_allocation_available: true,
};

/// Clones share the list, which is empty at first.
#[derive(Clone, Default)]
pub(crate) struct WidgetPlugin {
    list: watch::Sender<ListAndWatchResponse>,
}

impl WidgetPlugin {
    /// Sends this list on every open stream.
    pub(crate) fn set_devices(&self, devices: &[Device]) {
        self.list
            .send_modify(|list| list.devices = devices.to_vec());
    }
}

#[tonic::async_trait]
impl DevicePlugin for WidgetPlugin {
    type ListAndWatchStream = BoxStream<'static, Result<ListAndWatchResponse>>;

    async fn list_and_watch(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<Self::ListAndWatchStream>> {
        let mut changes = self.list.subscribe();
        changes.mark_changed();
        let lists = stream::unfold(changes, async |mut changes| {
            changes.changed().await.ok()?;
            let list = changes.borrow_and_update().clone();
            Some((Ok(list), changes))
        });
        Ok(Response::new(lists.boxed()))
    }

    async fn get_device_plugin_options(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<DevicePluginOptions>> {
        Ok(Response::new(OPTIONS))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<PreferredAllocationRequest>,
    ) -> Result<Response<PreferredAllocationResponse>> {
        let container = request.into_inner().container_requests.remove(0);
        let preference = ContainerPreferredAllocationResponse {
            device_ids: container.available_device_ids,
        };
        Ok(Response::new(PreferredAllocationResponse {
            container_responses: vec![preference],
        }))
    }

    async fn allocate(
        &self,
        request: Request<AllocateRequest>,
    ) -> Result<Response<AllocateResponse>> {
        let container = request.into_inner().container_requests.remove(0);
        let response = ContainerAllocateResponse {
            envs: [("IDS".into(), container.device_ids.join(","))].into(),
            ..Default::default()
        };
        Ok(Response::new(AllocateResponse {
            container_responses: vec![response],
        }))
    }

    async fn pre_start_container(
        &self,
        request: Request<PreStartContainerRequest>,
    ) -> Result<Response<PreStartContainerResponse>> {
        let ids = request.into_inner().device_ids.join(",");
        Err(Status::internal(format!("cannot reset {ids}")))
    }
}
