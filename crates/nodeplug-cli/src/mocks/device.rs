//! A mock device plugin. It names the devices of an allocation in the variable `WIDGETS`.

use futures_util::stream::{self, BoxStream, StreamExt};
use nodeplug_sdk::proto::device::device_plugin_server::{DevicePlugin, DevicePluginServer};
use nodeplug_sdk::proto::device::*;
use tonic::service::Routes;
use tonic::{Request, Response, Result, Status};

#[derive(Debug, Clone, clap::Args)]
pub(crate) struct Plugin {
    /// The resource's name
    #[arg(long, default_value = "example.com/widget")]
    pub(super) name: String,
    /// How many devices there are
    #[arg(long, value_name = "N", default_value_t = 4)]
    count: u32,
    /// How many of them are unhealthy
    #[arg(long, value_name = "N", default_value_t = 0)]
    unhealthy: u32,
    /// Register through kubelet.sock, as most real plugins do
    #[arg(long)]
    pub(super) kubelet_socket: bool,
}

impl Plugin {
    pub(super) fn routes(self) -> Routes {
        Routes::new(DevicePluginServer::new(self))
    }

    /// The unhealthy devices are the first ones.
    fn device(&self, index: u32) -> Device {
        let health = if index < self.unhealthy {
            UNHEALTHY
        } else {
            HEALTHY
        };
        Device {
            id: format!("widget-{index}"),
            health: health.into(),
            topology: None,
        }
    }
}

#[tonic::async_trait]
impl DevicePlugin for Plugin {
    type ListAndWatchStream = BoxStream<'static, Result<ListAndWatchResponse>>;

    async fn get_device_plugin_options(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<DevicePluginOptions>> {
        Ok(Response::new(DevicePluginOptions::default()))
    }

    async fn list_and_watch(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<Self::ListAndWatchStream>> {
        let list = ListAndWatchResponse {
            devices: (0..self.count).map(|index| self.device(index)).collect(),
        };
        // The stream stays open, since a host takes its end for the end of the plugin.
        let lists = stream::iter([Ok(list)]).chain(stream::pending());
        Ok(Response::new(lists.boxed()))
    }

    async fn allocate(
        &self,
        request: Request<AllocateRequest>,
    ) -> Result<Response<AllocateResponse>> {
        let mut container_responses = Vec::new();
        for container in request.into_inner().container_requests {
            container_responses.push(ContainerAllocateResponse {
                envs: [("WIDGETS".into(), container.device_ids.join(","))].into(),
                ..Default::default()
            });
        }
        Ok(Response::new(AllocateResponse {
            container_responses,
        }))
    }

    async fn get_preferred_allocation(
        &self,
        _: Request<PreferredAllocationRequest>,
    ) -> Result<Response<PreferredAllocationResponse>> {
        Err(Status::unimplemented("the options do not offer this call"))
    }

    async fn pre_start_container(
        &self,
        _: Request<PreStartContainerRequest>,
    ) -> Result<Response<PreStartContainerResponse>> {
        Err(Status::unimplemented(
            "the options do not ask for this call",
        ))
    }
}
