//! A client for the CSI driver under test, which sends the same requests as a real host.

use std::future::pending;
use std::path::Path;
use std::time::Duration;

use futures_util::FutureExt;
use nodeplug::{Host, csi};
use nodeplug_util::text::with_causes;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tracing::instrument::WithSubscriber;
use tracing::subscriber::NoSubscriber;

/// A connection to the driver under test, through a private [`Host`] that has no other plugin.
/// Create a new connection after the driver restarts.
pub(super) struct DriverConnection {
    pub(super) client: csi::Client,
    pub(super) node_id: String,
    pub(super) capabilities: csi::Capabilities,
    _host: AbortOnDropHandle<()>,
}

impl DriverConnection {
    pub(super) async fn connect(
        name: &str,
        endpoint: &Path,
        wait: Duration,
    ) -> Result<Self, String> {
        let drivers = csi::Drivers::new();
        let host = Host::builder_without_registry()
            .handler(csi::PLUGIN_TYPE, drivers.clone())
            .csi_endpoint(endpoint)
            .build()
            .map_err(|error| with_causes(&error))?;
        let registry = host.registry();
        // Silence the host's log, because its messages would suggest that the plugin had
        // registered. The host's result is ignored: if the host fails, the driver is not found, and
        // that is reported below.
        let running = host.run(pending()).with_subscriber(NoSubscriber::new());
        let host = AbortOnDropHandle::new(tokio::spawn(running.map(drop)));

        let _ = timeout(wait, registry.wait_for(csi::PLUGIN_TYPE, name)).await;
        let Some(driver) = drivers.get(name) else {
            return Err(format!(
                "{} does not answer as the driver {name}",
                endpoint.display()
            ));
        };
        let client = drivers.client(name);
        Ok(Self {
            capabilities: client
                .capabilities()
                .await
                .map_err(|error| error.to_string())?,
            node_id: driver.node_id().to_owned(),
            client,
            _host: host,
        })
    }
}
