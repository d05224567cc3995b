//! Registration through `kubelet.sock`, which every kubelet takes from a device plugin.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{BoxStream, StreamExt};
use nodeplug_wire::proto::device::device_plugin_server::{DevicePlugin, DevicePluginServer};
use nodeplug_wire::proto::device::registration_client::RegistrationClient;
use nodeplug_wire::proto::device::*;
use nodeplug_wire::text::printable;
use nodeplug_wire::{Connection, Listener, SocketFile};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tonic::{Code, Request, Response, Result};

use crate::socket::{self, Refusals, Tenant};
use crate::status::Reporter;
use crate::{Error, Status, StatusStream};

const KUBELET_POLL: Duration = Duration::from_millis(200);
/// The kubelet itself waits 10 s for the endpoint.
const REGISTER_DEADLINE: Duration = Duration::from_secs(15);
const STREAM_DEADLINE: Duration = Duration::from_secs(10);
/// Time for the kubelet to finish with an old stream. When one ends, it takes the resource offline by name.
const HANDOVER: Duration = Duration::from_millis(250);

/// A device plugin that registers through `kubelet.sock`, and again whenever the kubelet restarts or drops its stream.
#[must_use]
pub struct DeviceRegistration<P> {
    resource: String,
    socket_name: String,
    plugin: Arc<P>,
    status: Reporter,
}

impl<P: DevicePlugin> DeviceRegistration<P> {
    /// Offers `resource`, such as `example.com/gpu`, through `plugin`.
    pub fn new(resource: &str, plugin: P) -> Self {
        let socket_name = format!("{}.sock", resource.replace('/', "_"));
        Self {
            resource: resource.into(),
            socket_name,
            plugin: Arc::new(plugin),
            status: Reporter::new(),
        }
    }

    /// Names the socket's file. The default is the resource's name with `_` for `/`, and `.sock`.
    pub fn socket_name(mut self, name: impl Into<String>) -> Self {
        self.socket_name = name.into();
        self
    }

    /// Follows how the plugin stands with its host.
    pub fn status(&self) -> StatusStream {
        self.status.stream()
    }

    /// Serves in the directory of `kubelet.sock` until `shutdown` completes, then removes its own socket.
    ///
    /// Dropping the future leaves the file behind, as a crash does.
    pub async fn run(
        self,
        device_plugin_dir: impl AsRef<Path>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        if self.socket_name == KUBELET_SOCKET {
            return Err(Error::SocketName(self.socket_name));
        }
        let path = socket::socket_path(device_plugin_dir.as_ref(), &self.socket_name)?;
        let predecessor = Connection::dial(&path).await.ok();
        socket::keep(
            &path,
            Running {
                kubelet: path.with_file_name(KUBELET_SOCKET),
                predecessor,
                registration: self,
            },
            shutdown,
        )
        .await
    }
}

impl<P> fmt::Debug for DeviceRegistration<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceRegistration")
            .field("resource", &self.resource)
            .finish_non_exhaustive()
    }
}

struct Running<P> {
    registration: DeviceRegistration<P>,
    kubelet: PathBuf,
    /// The instance whose socket we took, until it stops.
    predecessor: Option<Connection>,
}

impl<P: DevicePlugin> Tenant for Running<P> {
    async fn serve(&mut self, listener: Listener) {
        let (streams, open_streams) = watch::channel(0);
        let service = DevicePluginServer::new(Watched {
            plugin: self.registration.plugin.clone(),
            streams,
        });
        tokio::join!(listener.serve(service), self.stay_registered(open_streams));
    }

    fn displaced(&mut self) {
        self.registration.status.set(Status::StandingBy);
    }
}

impl<P: DevicePlugin> Running<P> {
    async fn stay_registered(&mut self, mut open_streams: watch::Receiver<usize>) {
        let status = &self.registration.status;
        status.set(Status::Waiting);
        if let Some(predecessor) = &self.predecessor {
            let _ = timeout(HANDOVER, predecessor.closed()).await;
            sleep(HANDOVER).await;
        }
        let mut refusals = Refusals::default();
        loop {
            self.predecessor
                .take_if(|predecessor| predecessor.is_closed());
            match self.register().await {
                Ok(kubelet) => {
                    status.set(Status::Registered);
                    refusals = Refusals::default();
                    tokio::select! {
                        () = kubelet.displaced() => {}
                        () = streams_end(&mut open_streams) => {}
                        Some(()) = async { self.predecessor.as_ref()?.closed().await; Some(()) } => {}
                    }
                    status.set(Status::Waiting);
                    sleep(HANDOVER).await;
                }
                Err(Some(reason)) => {
                    status.set(Status::Refused(reason));
                    sleep(refusals.next_delay()).await;
                }
                Err(None) => {
                    status.set(Status::Waiting);
                    sleep(KUBELET_POLL).await;
                }
            }
        }
    }

    /// Gives the socket of the kubelet that said yes. The error is a refusal, or `None` if no kubelet answered.
    async fn register(&self) -> Result<SocketFile, Option<String>> {
        let DeviceRegistration {
            resource,
            socket_name,
            plugin,
            ..
        } = &self.registration;
        let kubelet = SocketFile::at(&self.kubelet).map_err(|_| None)?;
        let mut client =
            RegistrationClient::new(Connection::dial(&self.kubelet).await.map_err(|_| None)?);
        let call = async {
            let options = plugin
                .get_device_plugin_options(Request::new(Empty {}))
                .await
                .ok()
                .map(Response::into_inner);
            client
                .register(RegisterRequest {
                    version: VERSION.into(),
                    endpoint: socket_name.clone(),
                    resource_name: resource.clone(),
                    options,
                })
                .await
        };
        match timeout(REGISTER_DEADLINE, call).await {
            Ok(Ok(_)) => Ok(kubelet),
            // Only a status made on our side has a source.
            Ok(Err(status))
                if std::error::Error::source(&status).is_none()
                    && status.code() != Code::Aborted =>
            {
                Err(Some(printable(status.message())))
            }
            _ => Err(None),
        }
    }
}

async fn streams_end(open: &mut watch::Receiver<usize>) {
    // A stream that never opens is as bad as one that was dropped.
    if timeout(STREAM_DEADLINE, open.changed()).await.is_ok() || *open.borrow() > 0 {
        let _ = open.wait_for(|&count| count == 0).await;
    }
}

/// The author's plugin, with a count of its open streams.
struct Watched<P> {
    plugin: Arc<P>,
    streams: watch::Sender<usize>,
}

struct OpenStream(watch::Sender<usize>);

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

#[tonic::async_trait]
impl<P: DevicePlugin> DevicePlugin for Watched<P> {
    type ListAndWatchStream = BoxStream<'static, Result<ListAndWatchResponse>>;

    async fn list_and_watch(
        &self,
        request: Request<Empty>,
    ) -> Result<Response<Self::ListAndWatchStream>> {
        self.streams.send_modify(|count| *count += 1);
        let open = OpenStream(self.streams.clone());
        let counted = |lists: P::ListAndWatchStream| lists.inspect(move |_| _ = &open).boxed();
        Ok(self.plugin.list_and_watch(request).await?.map(counted))
    }

    async fn get_device_plugin_options(
        &self,
        request: Request<Empty>,
    ) -> Result<Response<DevicePluginOptions>> {
        self.plugin.get_device_plugin_options(request).await
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<PreferredAllocationRequest>,
    ) -> Result<Response<PreferredAllocationResponse>> {
        self.plugin.get_preferred_allocation(request).await
    }

    async fn allocate(
        &self,
        request: Request<AllocateRequest>,
    ) -> Result<Response<AllocateResponse>> {
        self.plugin.allocate(request).await
    }

    async fn pre_start_container(
        &self,
        request: Request<PreStartContainerRequest>,
    ) -> Result<Response<PreStartContainerResponse>> {
        self.plugin.pre_start_container(request).await
    }
}
