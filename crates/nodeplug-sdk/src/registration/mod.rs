//! Registration through a socket in `plugins_registry`.

mod server;

use std::path::Path;
use std::sync::Arc;

use nodeplug_wire::proto::registration::{CSI_PLUGIN, DEVICE_PLUGIN, DRA_PLUGIN, PluginInfo};
use nodeplug_wire::proto::{device, dra};
use tokio::sync::SetOnce;

use crate::error::Error;
use crate::socket;
use crate::status::{StatusSender, StatusStream};
use crate::warnings::{
    DEFAULT_REGISTRY_DIR, warn_if_endpoint_invalid, warn_if_socket_path_too_long,
};
use server::Server;

/// A plugin's registration socket, which tells the host what the plugin is and where it serves.
///
/// The host discovers the socket in its registry directory, calls it, and reports whether it
/// accepts the plugin. The plugin stays registered for as long as the socket file exists.
///
/// ```no_run
/// use nodeplug_sdk::Registration;
///
/// # async fn example(shutdown: impl Future<Output = ()>) -> Result<(), nodeplug_sdk::Error> {
/// let endpoint = "/var/lib/kubelet/plugins/gpu.example.com/dra.sock";
/// let registration = Registration::dra("gpu.example.com", endpoint);
///
/// let mut statuses = registration.status();
/// tokio::spawn(async move {
///     while let Some(status) = statuses.next().await {
///         println!("{status}");
///     }
/// });
///
/// registration.run("/var/lib/kubelet/plugins_registry", shutdown).await
/// # }
/// ```
#[derive(Debug)]
#[must_use]
pub struct Registration {
    info: PluginInfo,
    socket_name: String,
    status: StatusSender,
    /// Set when a host first calls `GetInfo`.
    called: Arc<SetOnce<()>>,
}

impl Registration {
    /// Describes a plugin of any type.
    ///
    /// `endpoint` is the path of the socket on which the plugin serves, as the *host* sees that
    /// path.
    pub fn new(kind: &str, name: &str, endpoint: impl AsRef<Path>, versions: &[&str]) -> Self {
        let info = PluginInfo {
            r#type: kind.into(),
            name: name.into(),
            endpoint: endpoint.as_ref().to_string_lossy().into(),
            supported_versions: versions.iter().map(|&version| version.into()).collect(),
        };
        Self {
            info,
            socket_name: format!("{name}-reg.sock"),
            status: StatusSender::new(),
            called: Arc::default(),
        }
    }

    /// Describes a CSI driver.
    pub fn csi(name: &str, endpoint: impl AsRef<Path>) -> Self {
        Self::new(CSI_PLUGIN, name, endpoint, &["1.0.0"])
    }

    /// Describes a device plugin. In the socket's name, the resource's `/` is replaced by `_`.
    pub fn device(resource: &str, endpoint: impl AsRef<Path>) -> Self {
        let socket_name = format!("{}-reg.sock", resource.replace('/', "_"));
        Self::new(DEVICE_PLUGIN, resource, endpoint, &[device::VERSION]).socket_name(socket_name)
    }

    /// Describes a DRA driver that serves both the v1 and the v1beta1 service.
    pub fn dra(name: &str, endpoint: impl AsRef<Path>) -> Self {
        let versions = [dra::v1::VERSION, dra::v1beta1::VERSION];
        Self::new(DRA_PLUGIN, name, endpoint, &versions)
    }

    /// Sets the socket's file name. The default is `<name>-reg.sock`.
    pub fn socket_name(mut self, name: impl Into<String>) -> Self {
        self.socket_name = name.into();
        self
    }

    /// Returns a stream of the plugin's registration status.
    pub fn status(&self) -> StatusStream {
        self.status.subscribe()
    }

    /// Completes when a host first calls the socket. If no host calls, the directory is probably
    /// not the host's registry directory.
    ///
    /// Dropping the future has no effect.
    pub fn called(&self) -> impl Future<Output = ()> + Send + use<> {
        let called = self.called.clone();
        async move {
            called.wait().await;
        }
    }

    /// Serves the socket in the host's registry directory until `shutdown` completes, then removes
    /// it.
    ///
    /// The socket is bound again if it is removed. It is also bound again, with back-off, after the
    /// host rejects the plugin, because the kubelet never retries a rejected socket. If another
    /// running instance has put its own socket at the path, that socket is not replaced. The
    /// plugin's endpoint must be serving before you call this.
    ///
    /// Dropping the future leaves the socket file behind, as a crash does.
    ///
    /// # Errors
    ///
    /// Returns an error in these cases, which [`Error::kind`] distinguishes:
    ///
    /// - The socket's name is empty, starts with `.` or contains `/`.
    /// - The first bind fails, or a file that is not a socket later appears at the path.
    /// - The socket cannot be removed at shutdown.
    pub async fn run(
        self,
        registry_dir: impl AsRef<Path>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let path = socket::checked_path(registry_dir.as_ref(), &self.socket_name)?;
        warn_if_socket_path_too_long(&path, DEFAULT_REGISTRY_DIR);
        warn_if_endpoint_invalid(&self.info.endpoint);

        let mut server = Server::new(self.info, self.status, self.called);
        socket::keep_bound(&path, &mut server, shutdown).await
    }
}
