//! Registration through `kubelet.sock`, which every kubelet takes from a device plugin.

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
use crate::error::Error;
use crate::socket;
use crate::status::{StatusSender, StatusStream};
use crate::warnings::{USUAL_DEVICE_PLUGIN_DIR, warn_of_own_socket};
use server::{Registrant, Server};

/// A device plugin that registers through `kubelet.sock`, and again whenever the kubelet restarts
/// or drops its stream.
///
/// It serves the plugin too: a [`device::Service`](crate::device::Service), or your own
/// implementation of the protocol. It logs each change of its status through `tracing`.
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
    /// Offers `resource`, such as `example.com/gpu`, through `plugin`.
    pub fn new(resource: &str, plugin: P) -> Self {
        Self {
            resource: resource.into(),
            socket_name: format!("{}.sock", resource.replace('/', "_")),
            plugin: Arc::new(plugin),
            status: StatusSender::new(),
            drain_deadline: DEFAULT_DRAIN_DEADLINE,
        }
    }

    /// Names the socket's file. The default is the resource's name with `_` for `/`, and `.sock`.
    pub fn socket_name(mut self, name: impl Into<String>) -> Self {
        self.socket_name = name.into();
        self
    }

    /// Lets the calls in flight, such as an `Allocate`, go on for this long at shutdown and when a
    /// new instance takes the socket. The default is 25 s. A call that is cut off fails its pod.
    pub fn drain_within(mut self, deadline: Duration) -> Self {
        self.drain_deadline = deadline;
        self
    }

    /// Follows whether the plugin is registered.
    pub fn status(&self) -> StatusStream {
        self.status.subscribe()
    }

    /// Serves in the directory of `kubelet.sock` until `shutdown` completes, then removes its own
    /// socket and waits for the calls in flight.
    ///
    /// Dropping the future leaves the file behind, as a crash does.
    ///
    /// # Errors
    ///
    /// - [`Error::SocketName`] if the socket's name is empty, starts with `.`, contains `/` or is
    ///   `kubelet.sock`.
    /// - [`Error::Bind`] if the first bind fails, or a file that is not a socket takes the path
    ///   later.
    /// - [`Error::Remove`] if the socket cannot be removed at shutdown.
    pub async fn run(
        self,
        device_plugin_dir: impl AsRef<Path>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        if self.socket_name == KUBELET_SOCKET {
            return Err(Error::SocketName(self.socket_name));
        }
        let path = socket::path_in(device_plugin_dir.as_ref(), &self.socket_name)?;
        warn_of_own_socket(&path, USUAL_DEVICE_PLUGIN_DIR);

        // An earlier instance can be reached only until our bind takes its path.
        let predecessor = Client::connect(&path).await.ok();
        let mut server = Server {
            drain: Drain::within(self.drain_deadline),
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
        server.drain.finished().await;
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
