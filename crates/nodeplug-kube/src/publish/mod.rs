//! One reconciler, which takes the Node and the CSINode from what they are to what the host knows.

#[path = "apply/api.rs"]
mod api;
mod csi_handler;
#[path = "plan/csinode.rs"]
mod csinode;
#[path = "plan/desired.rs"]
mod desired;
#[path = "apply/devices.rs"]
mod devices;
#[path = "apply/lease.rs"]
mod lease;
#[path = "apply/limits.rs"]
mod limits;
#[path = "plan/node.rs"]
mod node;
#[path = "plan/pass.rs"]
mod pass;
mod reconciler;
#[path = "apply/slices.rs"]
mod slices;
#[path = "apply/watch.rs"]
mod watch;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

pub use csi_handler::CsiHandler;
use desired::Shared;
use nodeplug::{Registry, csi, device};
use nodeplug_wire::names::check_node_name;
use reconciler::Reconciler;

use crate::migration::InTreePlugin;

const LONGEST_PERIOD: Duration = Duration::from_secs(365 * 86_400);

/// Keeps one node's Node and CSINode true to the plugins of its host.
///
/// Give the host [`csi_handler`](Self::csi_handler), then [`run`](Self::run) both. The Node itself is somebody else's
/// to create. Labels, annotations and fields that are not about plugins are left alone. The node's ResourceSlices of
/// a DRA driver are deleted 30 s after its last instance is gone.
#[derive(Debug)]
#[must_use]
pub struct Publisher {
    api: api::Api,
    settings: Settings,
    shared: Arc<Shared>,
    drivers: csi::Drivers,
    devices: Option<device::Manager>,
}

#[derive(Debug)]
struct Settings {
    resync_period: Duration,
    orphan_grace: Duration,
    yield_to_kubelet: bool,
    migrated_plugins: String,
}

impl Publisher {
    /// A publisher for the node of this name. It makes no request until it runs.
    pub fn new(client: kube::Client, node_name: &str) -> Result<Self, Error> {
        check_node_name(node_name).map_err(|error| Error::NodeName(error.to_string()))?;
        let settings = Settings {
            resync_period: Duration::from_secs(60),
            orphan_grace: Duration::from_secs(120),
            yield_to_kubelet: false,
            migrated_plugins: annotation(InTreePlugin::ALL.iter().copied()),
        };
        Ok(Self {
            api: api::Api::new(client, node_name),
            settings,
            shared: Arc::default(),
            drivers: csi::Drivers::new(),
            devices: None,
        })
    }

    /// How often to read both objects again, give or take 20 %; at least 100 ms. The default is 60 s.
    ///
    /// A node's own identity may not watch its CSINode, so this bounds how long a damaged one stays damaged.
    pub fn resync_period(mut self, period: Duration) -> Self {
        self.settings.resync_period = period.clamp(Duration::from_millis(100), LONGEST_PERIOD);
        self
    }

    /// How long after the start to keep entries of drivers that have not come back. The default is 2 minutes, so that
    /// a reboot does not blank the node's volume limits.
    pub fn orphan_grace(mut self, grace: Duration) -> Self {
        self.settings.orphan_grace = grace.min(LONGEST_PERIOD);
        self
    }

    /// The in-tree plugins that the CSINode lists as migrated, whether or not their drivers are installed. The default
    /// is all of them, as with kubelet 1.34.
    pub fn migrated_plugins(mut self, plugins: impl IntoIterator<Item = InTreePlugin>) -> Self {
        self.settings.migrated_plugins = annotation(plugins);
        self
    }

    /// Whether to fail if the node's Lease is held, at the start or at a later resync. This is off by default, since an agent
    /// that embeds the publisher usually holds that Lease itself.
    pub fn yield_to_kubelet(mut self, enabled: bool) -> Self {
        self.settings.yield_to_kubelet = enabled;
        self
    }

    /// Also keeps the capacity and allocatable of these devices in the Node's status.
    pub fn devices(mut self, manager: device::Manager) -> Self {
        self.devices = Some(manager);
        self
    }

    /// The host's handler for [`csi::PLUGIN_TYPE`]. A driver is registered only once the cluster knows of it.
    pub fn csi_handler(&self) -> CsiHandler {
        CsiHandler {
            drivers: self.drivers.clone(),
            shared: self.shared.clone(),
        }
    }

    /// The table of the drivers that have been published.
    pub fn csi_drivers(&self) -> csi::Drivers {
        self.drivers.clone()
    }

    /// A view of how publishing goes.
    pub fn health(&self) -> Health {
        Health(self.shared.clone())
    }

    /// Publishes until `shutdown` completes. No fault of the cluster ends it.
    ///
    /// Stopping, or dropping the future, removes nothing from the cluster.
    pub async fn run(
        self,
        registry: Registry,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let Self {
            api,
            settings,
            shared,
            drivers,
            devices,
        } = self;
        tokio::select! {
            error = Reconciler::new(&api, &settings, &shared, registry.clone()).run() => Err(error),
            never = watch::report_changes(&api, &shared) => match never {},
            never = limits::refresh(&api, &shared, &drivers) => match never {},
            never = devices::follow(devices, &shared) => match never {},
            never = slices::wipe(&api, &shared, &registry, settings.orphan_grace) => match never {},
            () = shutdown => Ok(()),
        }
    }
}

fn annotation(plugins: impl IntoIterator<Item = InTreePlugin>) -> String {
    Vec::from_iter(BTreeSet::from_iter(
        plugins.into_iter().map(InTreePlugin::name),
    ))
    .join(",")
}

/// How publishing goes. Clones are cheap.
#[derive(Debug, Clone)]
pub struct Health(Arc<Shared>);

impl Health {
    /// Whether the CSINode has been brought up to date at least once.
    pub fn is_ready(&self) -> bool {
        *self.0.ready.borrow()
    }

    /// Waits until [`is_ready`](Self::is_ready). Dropping the future has no effect.
    pub async fn ready(&self) {
        self.0.until_ready().await;
    }

    /// What keeps the cluster from being up to date now.
    pub fn warnings(&self) -> Vec<String> {
        let state = self.0.lock();
        state
            .outage
            .iter()
            .chain(&state.warnings)
            .cloned()
            .collect()
    }
}

/// Why a [`Publisher`] will not publish.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No Node can have this name.
    #[error("{0}")]
    NodeName(String),
    /// The node's Lease is held; see [`Publisher::yield_to_kubelet`].
    #[error(
        "a live kubelet is renewing the Lease of node {node}; stop it and wait {seconds_left} s"
    )]
    #[non_exhaustive]
    LiveKubelet {
        /// The node's name.
        node: String,
        /// How long the Lease lasts if nobody renews it.
        seconds_left: i64,
    },
}
