//! Serves a mock through the SDK, with its sockets in the same places as a real plugin's.

use std::time::Duration;

use anyhow::ensure;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use nodeplug_sdk::proto::device::device_plugin_server::DevicePluginServer;
use nodeplug_sdk::{DeviceRegistration, Endpoint, Registration, StatusStream};
use tokio_util::sync::CancellationToken;

use super::{csi, device, dra};
use crate::root::{Root, create_dir};
use crate::terminal::exit::InconclusiveError;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Mock {
    /// A CSI driver whose volumes are directories
    Csi(csi::Args),
    /// A device plugin with fake devices
    Device(device::Args),
    /// A DRA driver that prepares any claim
    Dra(dra::Driver),
}

/// A mock whose directories have been created, but which has not bound its sockets yet.
pub(crate) struct PreparedMock {
    /// The registration statuses from the host. `None` if a separate registrar receives them.
    pub(crate) statuses: Option<StatusStream>,
    /// Serves the mock from its first poll until shutdown.
    pub(crate) server: BoxFuture<'static, Result<(), nodeplug_sdk::Error>>,
}

impl Mock {
    /// Creates the directories that the mock needs. If `socket` is set, both the endpoint and the
    /// registration socket use it as their file name.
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
                InconclusiveError("pass only one of --endpoint and --socket".into())
            );
            let endpoint = Endpoint::new(endpoint, driver.clone().into_service(root));
            return Ok(PreparedMock {
                statuses: None,
                server: endpoint.run(shutdown.cancelled_owned()).boxed(),
            });
        }

        let name = self.name().to_owned();
        // A resource name contains a slash, which a file name cannot.
        let stem = name.replace('/', "_");
        let endpoint_name = socket.clone().unwrap_or_else(|| format!("{stem}.sock"));
        let registration_name = socket.unwrap_or_else(|| format!("{stem}-reg.sock"));

        let path = root.plugins_dir().join(&endpoint_name);
        let registration = match self {
            Self::Device(plugin) if plugin.kubelet_socket => {
                return prepare_for_kubelet_socket(plugin, root, endpoint_name, shutdown).await;
            }
            Self::Csi(_) => Registration::csi(&name, &path),
            Self::Device(_) => Registration::device(&name, &path),
            Self::Dra(_) => Registration::dra(&name, &path),
        };
        let registration = registration.socket_name(registration_name);
        let statuses = Some(registration.status());

        create_dir(&root.registry_dir()).await?;
        create_dir(&root.plugins_dir()).await?;
        let shutdown = shutdown.cancelled_owned();
        let serving = match self {
            Self::Csi(driver) => Endpoint::new(path, driver.into_service(root))
                .register(registration, root.registry_dir())
                .run(shutdown)
                .boxed(),
            Self::Device(plugin) => Endpoint::new(path, DevicePluginServer::new(plugin.service()))
                // `ListAndWatch` never ends and the other calls are instant, so do not wait for
                // calls to finish at shutdown.
                .drain_within(Duration::ZERO)
                .register(registration, root.registry_dir())
                .run(shutdown)
                .boxed(),
            Self::Dra(driver) => Endpoint::new(path, driver.routes())
                .register(registration, root.registry_dir())
                .run(shutdown)
                .boxed(),
        };
        Ok(PreparedMock {
            statuses,
            server: serving,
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

/// Prepares a device plugin that calls `Register`. It has one socket, next to `kubelet.sock`.
async fn prepare_for_kubelet_socket(
    plugin: device::Args,
    root: &Root,
    socket_name: String,
    shutdown: CancellationToken,
) -> anyhow::Result<PreparedMock> {
    let registration =
        DeviceRegistration::new(&plugin.name, plugin.service()).socket_name(socket_name);
    let dir = root.device_plugin_dir.clone();
    create_dir(&dir).await?;
    Ok(PreparedMock {
        statuses: Some(registration.status()),
        server: registration.run(dir, shutdown.cancelled_owned()).boxed(),
    })
}
