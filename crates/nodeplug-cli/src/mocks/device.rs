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
        let device = |index| {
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
        };
        let list = ListAndWatchResponse {
            devices: (0..self.count).map(device).collect(),
        };
        Ok(Response::new(
            stream::iter([Ok(list)]).chain(stream::pending()).boxed(),
        ))
    }

    async fn allocate(
        &self,
        request: Request<AllocateRequest>,
    ) -> Result<Response<AllocateResponse>> {
        let answer = |request: ContainerAllocateRequest| ContainerAllocateResponse {
            envs: [("WIDGETS".into(), request.device_ids.join(","))].into(),
            ..Default::default()
        };
        let container_responses = request
            .into_inner()
            .container_requests
            .into_iter()
            .map(answer)
            .collect();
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
