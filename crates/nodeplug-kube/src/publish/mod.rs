//! Keeps the Node and the CSINode true to the host's plugins.
//!
//! [`plan`] decides, and has no I/O. [`apply`] does the I/O, and decides nothing. The other files
//! are what a program sees.

mod apply;
mod csi_handler;
mod error;
mod health;
mod plan;

use std::collections::BTreeSet;
use std::time::Duration;

use nodeplug::{Registry, csi, device};
use nodeplug_wire::names::check_node_name;

use crate::api::ApiClient;
use crate::api::requests::Requests;
use crate::api::throttle::Throttle;
use crate::migration::InTreePlugin;
use crate::pods::Cluster;
use apply::{Api, Inputs, Parts};
pub use csi_handler::CsiHandler;
pub use error::Error;
pub use health::Health;
use plan::Settings;

const DEFAULT_RESYNC_PERIOD: Duration = Duration::from_secs(60);
const DEFAULT_ORPHAN_GRACE: Duration = Duration::from_secs(120);
const SHORTEST_RESYNC_PERIOD: Duration = Duration::from_millis(100);
/// A year is as good as never, and cannot overflow when it is added to the time.
const LONGEST_PERIOD: Duration = Duration::from_secs(365 * 86_400);

/// Keeps one node's Node and CSINode true to the plugins of its host.
///
/// Give it to a [`Node`](crate::Node). With a host of your own, give that the
/// [`csi_handler`](Self::csi_handler), then [`run`](Self::run) both. The Node object
/// is somebody else's to create. Labels, annotations and fields that are not about plugins are left
/// alone. The node's ResourceSlices of a DRA driver are deleted 30 s after its last instance is
/// gone.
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
}

impl Publisher {
    /// A publisher for the node of this name. It makes no request until it runs.
    ///
    /// [`connect`](crate::connect) returns a suitable client. If you build your own, turn the
    /// `default_retry` of its `Config` off. Otherwise kube repeats a request by itself, which hides
    /// a 429 and escapes the publisher's budget of requests.
    ///
    /// # Errors
    ///
    /// [`Error::NodeName`] if no Node can have this name.
    #[cfg(feature = "kube")]
    pub fn new(client: kube::Client, node_name: &str) -> Result<Self, Error> {
        Self::with_client(client, node_name)
    }

    /// A publisher for the node of this name, with any client. It makes no request until it runs.
    ///
    /// # Errors
    ///
    /// [`Error::NodeName`] if no Node can have this name.
    pub fn with_client(client: impl ApiClient, node_name: &str) -> Result<Self, Error> {
        check_node_name(node_name).map_err(|error| Error::NodeName(error.to_string()))?;
        let (inputs, receiver) = Inputs::new();
        let throttle = Throttle::default();
        let parts = Parts {
            api: Api::new(Requests::new(client, throttle.clone()), node_name),
            settings: Settings {
                node_name: node_name.into(),
                resync_period: DEFAULT_RESYNC_PERIOD,
                orphan_grace: DEFAULT_ORPHAN_GRACE,
                yield_to_kubelet: false,
                migrated_plugins: migration_annotation(InTreePlugin::ALL.iter().copied()),
            },
            health: Health::new(throttle),
            inputs,
            receiver,
            drivers: csi::Drivers::new(),
            devices: None,
        };
        Ok(Self { parts })
    }

    /// How often to read both objects again, give or take 20 %; at least 100 ms. The default is
    /// 60 s. Resyncs, repairs and changes of health share a budget of under 5 requests a second.
    ///
    /// A node's own identity may not watch its CSINode, so this bounds how long a damaged one stays
    /// damaged.
    pub fn resync_period(mut self, period: Duration) -> Self {
        self.parts.settings.resync_period = period.clamp(SHORTEST_RESYNC_PERIOD, LONGEST_PERIOD);
        self
    }

    /// How long after the start to keep entries of drivers that have not come back. The default is
    /// 2 minutes, so that a reboot does not blank the node's volume limits.
    pub fn orphan_grace(mut self, grace: Duration) -> Self {
        self.parts.settings.orphan_grace = grace.min(LONGEST_PERIOD);
        self
    }

    /// The in-tree plugins that the CSINode lists as migrated, whether or not their drivers are
    /// installed. The default is all of them, as with kubelet 1.34.
    pub fn migrated_plugins(mut self, plugins: impl IntoIterator<Item = InTreePlugin>) -> Self {
        self.parts.settings.migrated_plugins = migration_annotation(plugins);
        self
    }

    /// Whether to fail if the node's Lease is held, at the start or at any later pass. This is off
    /// by default, since an agent that embeds the publisher usually holds that Lease itself.
    pub fn yield_to_kubelet(mut self, enabled: bool) -> Self {
        self.parts.settings.yield_to_kubelet = enabled;
        self
    }

    /// Also keeps the capacity and allocatable of these devices in the Node's status.
    ///
    /// After the [`orphan_grace`](Self::orphan_grace), a count that a publisher or a kubelet wrote
    /// for any other resource goes to zero.
    pub fn devices(mut self, manager: device::Manager) -> Self {
        self.parts.devices = Some(manager);
        self
    }

    /// The host's handler for [`csi::PLUGIN_TYPE`]. A driver is registered only once the cluster
    /// knows of it.
    pub fn csi_handler(&self) -> CsiHandler {
        CsiHandler::new(self.parts.drivers.clone(), self.parts.inputs.clone())
    }

    /// The table of the drivers that have been published.
    pub fn csi_drivers(&self) -> csi::Drivers {
        self.parts.drivers.clone()
    }

    /// The same cluster, for pods, which may make this many requests a second.
    pub(crate) fn cluster(&self, api_rate: u32) -> Cluster {
        let Settings {
            node_name,
            migrated_plugins,
            ..
        } = &self.parts.settings;
        let plugins = migrated_plugins
            .split(',')
            .filter_map(|name| name.parse().ok());
        Cluster::new(
            self.parts.api.requests().rate_limited(api_rate),
            node_name.clone(),
            plugins.collect(),
        )
    }

    /// A view of how publishing goes, which stays usable while the publisher runs.
    pub fn health(&self) -> Health {
        self.parts.health.clone()
    }

    /// Publishes the plugins of the host that `registry` belongs to, until `shutdown` completes.
    ///
    /// Stopping, or dropping the future, removes nothing from the cluster.
    ///
    /// # Errors
    ///
    /// [`Error::LiveKubelet`], and only with [`yield_to_kubelet`](Self::yield_to_kubelet). A failed
    /// request is tried again for ever, and shows in [`Health::warnings`] meanwhile.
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

/// The plugins' names, sorted and joined by commas, as the kubelet writes them.
fn migration_annotation(plugins: impl IntoIterator<Item = InTreePlugin>) -> String {
    let names: BTreeSet<_> = plugins.into_iter().map(InTreePlugin::name).collect();
    Vec::from_iter(names).join(",")
}
