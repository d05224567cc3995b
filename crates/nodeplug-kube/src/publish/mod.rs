//! Keeps the Node and the CSINode in sync with the host's plugins.
//!
//! [`plan`] makes the decisions and does no I/O. [`apply`] does the I/O and makes no decisions. The
//! other files are the public API.

mod apply;
mod csi_handler;
mod error;
mod health;
mod plan;

use std::collections::BTreeSet;
use std::time::Duration;

use nodeplug::{Registry, csi, device};
use nodeplug_wire::names::check_node_name;

use crate::api::{ApiClient, Client};
use crate::migration::InTreePlugin;
use crate::pods::Cluster;
use apply::{Api, InputSender, Parts};
pub use csi_handler::CsiHandler;
pub use error::Error;
pub use health::Health;
use plan::Settings;

const DEFAULT_RESYNC_PERIOD: Duration = Duration::from_secs(60);
const DEFAULT_ORPHAN_GRACE: Duration = Duration::from_secs(120);
const SHORTEST_RESYNC_PERIOD: Duration = Duration::from_millis(100);
/// The upper limit for the resync period and the orphan grace period. One year is effectively
/// forever, and cannot overflow when it is added to an `Instant`.
const LONGEST_PERIOD: Duration = Duration::from_secs(365 * 86_400);

/// Keeps one node's Node and CSINode objects in sync with the plugins of its host.
///
/// Pass the publisher to a [`Node`](crate::Node). If you build your own host instead, add the
/// [`csi_handler`](Self::csi_handler) to it, then run the host and [`run`](Self::run) the
/// publisher.
///
/// The publisher does not create the Node object, and does not touch labels, annotations or fields
/// that are unrelated to plugins. It deletes a DRA driver's ResourceSlices on this node 30 s after
/// the driver's last instance is gone.
///
/// ```no_run
/// use std::future::pending;
///
/// use nodeplug::{Host, csi};
/// use nodeplug_kube::Publisher;
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let publisher = Publisher::new(nodeplug_kube::connect().await?, "node-1")?;
/// let host = Host::builder("/var/lib/kubelet/plugins_registry")
///     .handler(csi::PLUGIN_TYPE, publisher.csi_handler())
///     .build()?;
/// let registry = host.registry();
///
/// tokio::spawn(host.run(pending()));
/// publisher.run(registry, pending()).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
#[must_use]
pub struct Publisher {
    parts: Parts,
    migrated_plugins: BTreeSet<InTreePlugin>,
}

impl Publisher {
    /// Creates a publisher for the node with this name. It sends no request until it runs.
    ///
    /// [`connect`](crate::connect) returns a suitable client. If you build your own, disable
    /// `default_retry` in its `Config`. Otherwise kube retries requests automatically, which hides
    /// 429 responses and bypasses the publisher's rate limit.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NodeName`] if the name is not a valid node name.
    #[cfg(feature = "kube")]
    pub fn new(client: kube::Client, node_name: &str) -> Result<Self, Error> {
        Self::with_client(client, node_name)
    }

    /// Creates a publisher for the node with this name, using any [`ApiClient`]. It sends no
    /// request until it runs.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NodeName`] if the name is not a valid node name.
    pub fn with_client(client: impl ApiClient, node_name: &str) -> Result<Self, Error> {
        check_node_name(node_name).map_err(|error| Error::NodeName(error.to_string()))?;
        let (inputs, receiver) = InputSender::new();
        let client = Client::new(client);
        let migrated_plugins = BTreeSet::from_iter(InTreePlugin::ALL.iter().copied());
        let parts = Parts {
            health: Health::new(client.throttle().clone()),
            api: Api::new(client, node_name),
            settings: Settings {
                node_name: node_name.into(),
                resync_period: DEFAULT_RESYNC_PERIOD,
                orphan_grace: DEFAULT_ORPHAN_GRACE,
                yield_to_kubelet: false,
                migrated_plugins: migration_annotation(&migrated_plugins),
            },
            inputs,
            receiver,
            drivers: csi::Drivers::new(),
            devices: None,
        };
        Ok(Self {
            parts,
            migrated_plugins,
        })
    }

    /// Sets how often to read the Node and the CSINode again. The minimum is 100 ms and the default
    /// is 60 s. Each interval varies randomly by up to 20 % either way. Resyncs, repairs of changes
    /// that another writer made, and updates of device health share a budget of under 5 requests
    /// per second.
    ///
    /// A node's own credentials are not allowed to watch its CSINode. With those credentials, an
    /// incorrect CSINode is repaired only at the next resync.
    pub fn resync_period(mut self, period: Duration) -> Self {
        self.parts.settings.resync_period = period.clamp(SHORTEST_RESYNC_PERIOD, LONGEST_PERIOD);
        self
    }

    /// Sets how long after startup to keep orphans, which are the CSINode entries of drivers that
    /// have not registered again. The default is 2 minutes, so that a reboot does not erase the
    /// node's volume limits.
    pub fn orphan_grace(mut self, grace: Duration) -> Self {
        self.parts.settings.orphan_grace = grace.min(LONGEST_PERIOD);
        self
    }

    /// Sets the in-tree plugins that the CSINode lists as migrated, whether or not their drivers
    /// are installed. The default is all of them, as with kubelet 1.34.
    pub fn migrated_plugins(mut self, plugins: impl IntoIterator<Item = InTreePlugin>) -> Self {
        self.migrated_plugins = plugins.into_iter().collect();
        self.parts.settings.migrated_plugins = migration_annotation(&self.migrated_plugins);
        self
    }

    /// Sets whether to stop with an error if the node's Lease is held, which is taken to mean that
    /// a kubelet is running the node. The Lease is checked at startup and repeatedly afterwards.
    /// This is off by default. An agent that holds the Lease itself must also set
    /// [`lease_field_manager`](Self::lease_field_manager).
    pub fn yield_to_kubelet(mut self, enabled: bool) -> Self {
        self.parts.settings.yield_to_kubelet = enabled;
        self
    }

    /// Sets the field manager with which the agent renews its node's Lease. A Lease that this manager
    /// has renewed last is the agent's own, so [`yield_to_kubelet`](Self::yield_to_kubelet) ignores it.
    pub fn lease_field_manager(mut self, name: impl Into<String>) -> Self {
        self.parts.api.lease_field_manager = Some(name.into());
        self
    }

    /// Also publishes the capacity and allocatable counts of this manager's devices in the Node's
    /// status.
    ///
    /// After the [`orphan_grace`](Self::orphan_grace), the publisher zeroes the counts of each
    /// resource that this manager does not have. It does so only for counts that a publisher or a
    /// kubelet wrote.
    pub fn devices(mut self, manager: device::Manager) -> Self {
        self.parts.devices = Some(manager);
        self
    }

    /// Returns the host's handler for [`csi::PLUGIN_TYPE`]. It registers a driver only after the
    /// driver has been published.
    pub fn csi_handler(&self) -> CsiHandler {
        CsiHandler::new(self.parts.drivers.clone(), self.parts.inputs.clone())
    }

    /// Returns the table of published CSI drivers.
    pub fn csi_drivers(&self) -> csi::Drivers {
        self.parts.drivers.clone()
    }

    /// Returns a client of the same cluster for the `pods` module, limited to `api_rate` requests
    /// per second.
    pub(crate) fn cluster_client(&self, api_rate: u32) -> Cluster {
        Cluster::new(
            self.parts.api.client(),
            api_rate,
            self.parts.settings.node_name.clone(),
            self.migrated_plugins.clone(),
        )
    }

    /// Returns a handle to the publisher's status. The handle stays usable after [`run`](Self::run)
    /// has consumed the publisher.
    pub fn health(&self) -> Health {
        self.parts.health.clone()
    }

    /// Publishes the plugins of the host that `registry` belongs to, until `shutdown` completes.
    ///
    /// Stopping, or dropping the future, removes nothing from the cluster.
    ///
    /// # Errors
    ///
    /// Returns [`Error::LiveKubelet`] if [`yield_to_kubelet`](Self::yield_to_kubelet) is enabled
    /// and the node's Lease is held. Failed requests are retried indefinitely, and are reported in
    /// [`Health::warnings`] meanwhile.
    pub async fn run(
        self,
        registry: Registry,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        tokio::select! {
            error = apply::run(self.parts, registry) => Err(error),
            () = shutdown => Ok(()),
        }
    }
}

/// Returns the plugins' names, sorted and joined by commas, as the kubelet writes them.
fn migration_annotation(plugins: &BTreeSet<InTreePlugin>) -> String {
    let names: BTreeSet<_> = plugins.iter().map(|plugin| plugin.name()).collect();
    Vec::from_iter(names).join(",")
}
