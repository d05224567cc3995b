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
use crate::warnings::{USUAL_REGISTRY_DIR, warn_of_endpoint, warn_of_own_socket};
use server::Server;

/// A plugin's registration socket, which tells the host what the plugin is and where it serves.
///
/// The host finds the socket in its registry directory, calls it, and says whether it accepts the
/// plugin. The plugin stays registered for as long as the socket's file is there.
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
    called: Arc<SetOnce<()>>,
}

impl Registration {
    /// Describes a plugin of any type.
    ///
    /// `endpoint` is the socket on which it serves, as the *host* sees the path.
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

    /// Describes a device plugin. In its socket's name, `_` stands for the resource's `/`.
    pub fn device(resource: &str, endpoint: impl AsRef<Path>) -> Self {
        let socket_name = format!("{}-reg.sock", resource.replace('/', "_"));
        Self::new(DEVICE_PLUGIN, resource, endpoint, &[device::VERSION]).socket_name(socket_name)
    }

    /// Describes a DRA driver that serves both the v1 and the v1beta1 service.
    pub fn dra(name: &str, endpoint: impl AsRef<Path>) -> Self {
        let versions = [dra::v1::VERSION, dra::v1beta1::VERSION];
        Self::new(DRA_PLUGIN, name, endpoint, &versions)
    }

    /// Names the socket's file. The default is `<name>-reg.sock`.
    pub fn socket_name(mut self, name: impl Into<String>) -> Self {
        self.socket_name = name.into();
        self
    }

    /// Follows whether the plugin is registered.
    pub fn status(&self) -> StatusStream {
        self.status.subscribe()
    }

    /// Completes when a host first calls. If none does, the directory is probably not the host's.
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
    /// The socket is bound again when it is removed, and with back-off after a refusal, since the
    /// kubelet never retries one. A live replacement is left alone. The endpoint must be serving
    /// already.
    ///
    /// Dropping the future leaves the file behind, as a crash does.
    ///
    /// # Errors
    ///
    /// - [`Error::SocketName`] if the socket's name is empty, starts with `.` or contains `/`.
    /// - [`Error::Bind`] if the first bind fails, or a file that is not a socket takes the path
    ///   later.
    /// - [`Error::Remove`] if the socket cannot be removed at shutdown.
    pub async fn run(
        self,
        registry_dir: impl AsRef<Path>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let path = socket::path_in(registry_dir.as_ref(), &self.socket_name)?;
        warn_of_own_socket(&path, USUAL_REGISTRY_DIR);
        warn_of_endpoint(&self.info.endpoint);

        let mut server = Server::new(self.info, self.status, self.called);
        socket::keep_bound(&path, &mut server, shutdown).await
    }
}
