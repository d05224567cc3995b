//! Registration through `kubelet.sock`, which every kubelet version supports for device plugins.

mod server;
mod streams;

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nodeplug_wire::Drain;
use nodeplug_wire::client::Client;
use nodeplug_wire::proto::device::KUBELET_SOCKET;
use nodeplug_wire::proto::device::device_plugin_server::DevicePlugin;

use crate::endpoint::DEFAULT_DRAIN_DEADLINE;
use crate::error::{Error, FailedStep};
use crate::socket;
use crate::status::{StatusSender, StatusStream};
use crate::warnings::{DEFAULT_DEVICE_PLUGIN_DIR, warn_if_socket_path_too_long};
use server::{Registrant, Server};

/// Registers a device plugin through `kubelet.sock`, and registers it again whenever the kubelet
/// restarts or closes the `ListAndWatch` stream.
///
/// It also serves the plugin, which is a [`device::Service`](crate::device::Service) or your own
/// implementation of the protocol. Each status change is logged through `tracing`.
///
/// ```no_run
/// use nodeplug_sdk::DeviceRegistration;
/// use nodeplug_sdk::proto::device::device_plugin_server::DevicePlugin;
///
/// # async fn example(plugin: impl DevicePlugin) -> Result<(), nodeplug_sdk::Error> {
/// DeviceRegistration::new("example.com/gpu", plugin)
///     .run("/var/lib/kubelet/device-plugins", std::future::pending())
///     .await
/// # }
/// ```
#[must_use]
pub struct DeviceRegistration<P> {
    resource: String,
    socket_name: String,
    plugin: Arc<P>,
    status: StatusSender,
    drain_deadline: Duration,
}

impl<P: DevicePlugin> DeviceRegistration<P> {
    /// Creates a registration that offers `resource`, such as `example.com/gpu`, through `plugin`.
    pub fn new(resource: &str, plugin: P) -> Self {
        Self {
            resource: resource.into(),
            socket_name: format!("{}.sock", resource.replace('/', "_")),
            plugin: Arc::new(plugin),
            status: StatusSender::new(),
            drain_deadline: DEFAULT_DRAIN_DEADLINE,
        }
    }

    /// Sets the socket's file name. The default is the resource name with `/` replaced by `_`,
    /// followed by `.sock`.
    pub fn socket_name(mut self, name: impl Into<String>) -> Self {
        self.socket_name = name.into();
        self
    }

    /// Sets how long calls in flight, such as `Allocate`, may continue at shutdown and when a new
    /// instance takes over the socket. The default is 25 s. If a call is cancelled, the pod for
    /// which the kubelet made the call fails.
    pub fn drain_within(mut self, deadline: Duration) -> Self {
        self.drain_deadline = deadline;
        self
    }

    /// Returns a stream of the plugin's registration status.
    pub fn status(&self) -> StatusStream {
        self.status.subscribe()
    }

    /// Serves the plugin on a socket in `device_plugin_dir`, the directory that contains
    /// `kubelet.sock`. When `shutdown` completes, removes the plugin's socket and waits for the
    /// calls in flight.
    ///
    /// Dropping the future leaves the socket file behind, as a crash does.
    ///
    /// # Errors
    ///
    /// The same as for [`Registration::run`](crate::Registration::run). The socket's name also must
    /// not be `kubelet.sock`.
    pub async fn run(
        self,
        device_plugin_dir: impl AsRef<Path>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        if self.socket_name == KUBELET_SOCKET {
            return Err(FailedStep::SocketName(self.socket_name).into());
        }
        let path = socket::checked_path(device_plugin_dir.as_ref(), &self.socket_name)?;
        warn_if_socket_path_too_long(&path, DEFAULT_DEVICE_PLUGIN_DIR);

        // Connect to any previous instance now. It becomes unreachable once we bind its path, and
        // we need the connection to detect when that instance stops.
        let predecessor = Client::connect(&path).await.ok();
        let mut server = Server {
            drain: Drain::with_deadline(self.drain_deadline),
            registrant: Registrant {
                resource: self.resource,
                socket_name: self.socket_name,
                plugin: self.plugin,
                status: self.status,
                kubelet_path: path.with_file_name(KUBELET_SOCKET),
                predecessor,
            },
        };
        let result = socket::keep_bound(&path, &mut server, shutdown).await;
        server.drain.wait_until_closed().await;
        result
    }
}

impl<P> fmt::Debug for DeviceRegistration<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceRegistration")
            .field("resource", &self.resource)
            .finish_non_exhaustive()
    }
}
