//! A whole device plugin, which shares `/dev/null` out as four devices: `device_plugin [DIR]`.

use futures_util::stream::{self, BoxStream, StreamExt};
use nodeplug_sdk::DeviceRegistration;
use nodeplug_sdk::proto::device::device_plugin_server::DevicePlugin;
use nodeplug_sdk::proto::device::*;
use nodeplug_sdk::tonic::{self, Request, Response, Result};
use tokio::signal::unix::{SignalKind, signal};

const DEFAULT_DIR: &str = "/var/lib/kubelet/device-plugins";
const DEVICE_COUNT: usize = 4;

struct Null;

#[tonic::async_trait]
impl DevicePlugin for Null {
    type ListAndWatchStream = BoxStream<'static, Result<ListAndWatchResponse>>;

    async fn list_and_watch(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<Self::ListAndWatchStream>> {
        let mut devices = Vec::new();
        for number in 0..DEVICE_COUNT {
            devices.push(Device {
                id: format!("null-{number}"),
                health: HEALTHY.into(),
                topology: None,
            });
        }
        let first_list = stream::iter([Ok(ListAndWatchResponse { devices })]);

        // The stream stays open: to the kubelet, its end means that the devices are gone.
        Ok(Response::new(first_list.chain(stream::pending()).boxed()))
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

        // Each container gets the same, whichever devices the kubelet has chosen for it.
        let containers = request.get_ref().container_requests.len();
        Ok(Response::new(AllocateResponse {
            container_responses: vec![answer; containers],
        }))
    }

    /// The default options tell the kubelet not to make the two calls below.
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
    let dir = std::env::args().nth(1).unwrap_or(DEFAULT_DIR.into());
    let registration = DeviceRegistration::new("example.com/null", Null);

    let mut statuses = registration.status();
    tokio::spawn(async move {
        while let Some(status) = statuses.next().await {
            println!("{status}");
        }
    });

    // Kubernetes stops a container with SIGTERM.
    let mut terminate = signal(SignalKind::terminate())?;
    let shutdown = async {
        terminate.recv().await;
    };
    registration.run(dir, shutdown).await?;
    Ok(())
}
