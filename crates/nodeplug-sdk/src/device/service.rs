//! Implements the device plugin gRPC service on top of a [`Plugin`].

use std::fmt;

use futures_util::stream::{self, BoxStream, StreamExt};
use nodeplug_wire::proto::device::device_plugin_server::DevicePlugin;
use nodeplug_wire::proto::device::{
    AllocateRequest, AllocateResponse, ContainerPreferredAllocationResponse, DevicePluginOptions,
    Empty, ListAndWatchResponse, PreStartContainerRequest, PreStartContainerResponse,
    PreferredAllocationRequest, PreferredAllocationResponse,
};
use tokio::sync::watch;
use tonic::{Request, Response, Result};

use super::plugin::{Device, Plugin, Preference};
use crate::failure::Failure;

/// A [`Plugin`] and its device list, for use with a
/// [`DeviceRegistration`](crate::DeviceRegistration).
pub struct Service<P> {
    plugin: P,
    devices: watch::Receiver<Vec<Device>>,
}

impl<P: Plugin> Service<P> {
    /// Creates the service. The kubelet receives the channel's current list and every later one. If
    /// the sender is dropped, the last list remains in effect.
    pub fn new(plugin: P, devices: watch::Receiver<Vec<Device>>) -> Self {
        Self { plugin, devices }
    }
}

impl<P> fmt::Debug for Service<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Service").finish_non_exhaustive()
    }
}

/// Returns the channel's latest device list, and marks it as seen.
fn read_latest_list(devices: &mut watch::Receiver<Vec<Device>>) -> ListAndWatchResponse {
    let devices = devices.borrow_and_update();
    ListAndWatchResponse {
        devices: devices.iter().map(|device| device.0.clone()).collect(),
    }
}

#[tonic::async_trait]
impl<P: Plugin> DevicePlugin for Service<P> {
    type ListAndWatchStream = BoxStream<'static, Result<ListAndWatchResponse>>;

    async fn get_device_plugin_options(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<DevicePluginOptions>> {
        Ok(Response::new(DevicePluginOptions {
            pre_start_required: P::NEEDS_PRE_START,
            // `GetPreferredAllocation` can always be advertised. If the plugin has no preference,
            // its response is empty, and the kubelet then chooses the devices.
            get_preferred_allocation_available: true,
        }))
    }

    async fn list_and_watch(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<Self::ListAndWatchStream>> {
        let mut devices = self.devices.clone();
        let first_list = read_latest_list(&mut devices);
        let later_lists = stream::unfold(devices, async |mut devices| {
            devices.changed().await.ok()?;
            Some((read_latest_list(&mut devices), devices))
        });

        // Keep the stream open. If it ended, the kubelet would take the devices offline.
        let lists = stream::iter([first_list])
            .chain(later_lists)
            .chain(stream::pending());
        Ok(Response::new(lists.map(Ok).boxed()))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<PreferredAllocationRequest>,
    ) -> Result<Response<PreferredAllocationResponse>> {
        let mut container_responses = Vec::new();
        for container in request.into_inner().container_requests {
            let result = self.plugin.prefer(Preference(container)).await;
            let device_ids = result.map_err(Failure::into_status)?;
            container_responses.push(ContainerPreferredAllocationResponse { device_ids });
        }
        Ok(Response::new(PreferredAllocationResponse {
            container_responses,
        }))
    }

    async fn allocate(
        &self,
        request: Request<AllocateRequest>,
    ) -> Result<Response<AllocateResponse>> {
        let mut container_responses = Vec::new();
        for container in request.into_inner().container_requests {
            let result = self.plugin.allocate(container.device_ids).await;
            container_responses.push(result.map_err(Failure::into_status)?.0);
        }
        Ok(Response::new(AllocateResponse {
            container_responses,
        }))
    }

    async fn pre_start_container(
        &self,
        request: Request<PreStartContainerRequest>,
    ) -> Result<Response<PreStartContainerResponse>> {
        let result = self.plugin.pre_start(request.into_inner().device_ids).await;
        result.map_err(Failure::into_status)?;
        Ok(Response::new(PreStartContainerResponse {}))
    }
}
