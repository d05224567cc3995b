//! A whole device plugin, which shares `/dev/null` out as four devices: `device_plugin [DIR]`.

use futures_util::stream::{self, BoxStream, StreamExt};
use nodeplug_sdk::DeviceRegistration;
use nodeplug_sdk::proto::device::device_plugin_server::DevicePlugin;
use nodeplug_sdk::proto::device::*;
use nodeplug_sdk::tonic::{self, Request, Response, Result};
use tokio::signal::unix::{SignalKind, signal};

struct Null;

#[tonic::async_trait]
impl DevicePlugin for Null {
    type ListAndWatchStream = BoxStream<'static, Result<ListAndWatchResponse>>;

    async fn list_and_watch(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<Self::ListAndWatchStream>> {
        let devices = (0..4)
            .map(|n| Device {
                id: format!("null-{n}"),
                health: HEALTHY.into(),
                topology: None,
            })
            .collect();
        // The stream stays open: to the kubelet, its end means that the devices are gone.
        Ok(Response::new(
            stream::iter([Ok(ListAndWatchResponse { devices })])
                .chain(stream::pending())
                .boxed(),
        ))
    }

    async fn allocate(
        &self,
        request: Request<AllocateRequest>,
    ) -> Result<Response<AllocateResponse>> {
        let null = DeviceSpec {
            container_path: "/dev/void".into(),
            host_path: "/dev/null".into(),
            permissions: "rw".into(),
        };
        let answer = ContainerAllocateResponse {
            devices: vec![null],
            ..Default::default()
        };
        Ok(Response::new(AllocateResponse {
            container_responses: vec![answer; request.get_ref().container_requests.len()],
        }))
    }

    async fn get_device_plugin_options(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<DevicePluginOptions>> {
        Ok(Response::new(Default::default()))
    }

    async fn get_preferred_allocation(
        &self,
        _: Request<PreferredAllocationRequest>,
    ) -> Result<Response<PreferredAllocationResponse>> {
        Ok(Response::new(Default::default()))
    }

    async fn pre_start_container(
        &self,
        _: Request<PreStartContainerRequest>,
    ) -> Result<Response<PreStartContainerResponse>> {
        Ok(Response::new(Default::default()))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let dir = std::env::args()
        .nth(1)
        .unwrap_or("/var/lib/kubelet/device-plugins".into());
    let registration = DeviceRegistration::new("example.com/null", Null);
    tokio::spawn(
        registration
            .status()
            .for_each(async |status| println!("{status}")),
    );
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(registration
        .run(dir, async { _ = terminate.recv().await })
        .await?)
}
