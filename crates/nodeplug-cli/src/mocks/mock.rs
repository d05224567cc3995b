//! Serves a mock through the SDK, with its sockets where a real plugin has them.

use std::path::PathBuf;

use anyhow::ensure;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use nodeplug_sdk::{DeviceRegistration, Registration, StatusStream};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use super::{csi, device, dra};
use crate::root::{Root, make_dir};
use crate::terminal::exit::CouldNotLook;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Mock {
    /// A CSI driver whose volumes are directories
    Csi(csi::Driver),
    /// A device plugin with made-up devices
    Device(device::Plugin),
    /// A DRA driver that prepares any claim
    Dra(dra::Driver),
}

/// A mock whose directories exist, and that has no socket yet.
pub(crate) struct PreparedMock {
    /// What its host tells it, unless a registrar hears that.
    pub(crate) statuses: Option<StatusStream>,
    /// Serves from its first poll until the shutdown.
    pub(crate) serving: BoxFuture<'static, Result<(), nodeplug_sdk::Error>>,
}

impl Mock {
    /// Makes the directories that the mock needs. A `socket` is the file name of all its sockets.
    pub(crate) async fn prepare(
        self,
        root: &Root,
        socket: Option<String>,
        shutdown: CancellationToken,
    ) -> anyhow::Result<PreparedMock> {
        if let Self::Csi(driver) = &self
            && let Some(endpoint) = driver.endpoint.clone()
        {
            ensure!(
                socket.is_none(),
                CouldNotLook("give only one of --endpoint and --socket".into())
            );
            let routes = driver.clone().routes(root);
            return Ok(PreparedMock {
                statuses: None,
                serving: nodeplug_sdk::serve(endpoint, routes, shutdown.cancelled_owned()).boxed(),
            });
        }

        let name = self.name().to_owned();
        // The name of a resource has a slash.
        let stem = name.replace('/', "_");
        let endpoint_name = socket.clone().unwrap_or_else(|| format!("{stem}.sock"));
        let registration_name = socket.unwrap_or_else(|| format!("{stem}-reg.sock"));

        let endpoint = root.plugins().join(&endpoint_name);
        let (registration, routes) = match self {
            Self::Device(plugin) if plugin.kubelet_socket => {
                return prepare_for_kubelet_socket(plugin, root, endpoint_name, shutdown).await;
            }
            Self::Csi(driver) => (Registration::csi(&name, &endpoint), driver.routes(root)),
            Self::Device(plugin) => (Registration::device(&name, &endpoint), plugin.routes()),
            Self::Dra(driver) => (Registration::dra(&name, &endpoint), driver.routes()),
        };
        let registration = registration.socket_name(registration_name);

        make_dir(&root.registry()).await?;
        make_dir(&root.plugins()).await?;
        Ok(PreparedMock {
            statuses: Some(registration.status()),
            serving: serve(endpoint, routes, registration, root.registry(), shutdown).boxed(),
        })
    }

    fn name(&self) -> &str {
        match self {
            Self::Csi(driver) => &driver.name,
            Self::Device(plugin) => &plugin.name,
            Self::Dra(driver) => &driver.name,
        }
    }
}

/// A device plugin that calls `Register` has one socket, beside `kubelet.sock`.
async fn prepare_for_kubelet_socket(
    plugin: device::Plugin,
    root: &Root,
    socket_name: String,
    shutdown: CancellationToken,
) -> anyhow::Result<PreparedMock> {
    let name = plugin.name.clone();
    let registration = DeviceRegistration::new(&name, plugin).socket_name(socket_name);
    let dir = root.device_plugins.clone();
    make_dir(&dir).await?;
    Ok(PreparedMock {
        statuses: Some(registration.status()),
        serving: registration.run(dir, shutdown.cancelled_owned()).boxed(),
    })
}

/// Serves the endpoint and the registration socket.
///
/// A host calls the endpoint as soon as it finds the registration, so the endpoint is bound first
/// and removed last.
async fn serve(
    endpoint: PathBuf,
    routes: Routes,
    registration: Registration,
    registry: PathBuf,
    shutdown: CancellationToken,
) -> Result<(), nodeplug_sdk::Error> {
    let deregistered = CancellationToken::new();
    let serving_endpoint = nodeplug_sdk::serve(endpoint, routes, deregistered.cancelled());
    let registering = async {
        let result = registration.run(registry, shutdown.cancelled()).await;
        deregistered.cancel();
        // An error here must not end the join before the endpoint has removed its socket.
        Ok(result)
    };

    let ((), registered) = tokio::try_join!(biased; serving_endpoint, registering)?;
    registered
}
