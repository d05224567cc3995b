//! The handle through which a program uses a running node's plugins.

use std::time::Duration;

use nodeplug::{Registry, csi, device, dra, flex, volume};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::pods::{Parts, Pods};
use crate::publish::Health;

/// If the node is not running after this time, the program has probably forgotten to run it.
const START_DEADLINE: Duration = Duration::from_secs(5);

/// A handle to the plugins of a [`Node`](super::Node). See `Node` for an example. Clones are cheap.
///
/// The look-up methods wait for the first scan of the plugin directories, so `None` means that
/// there is no such plugin. Dropping the future of a look-up has no effect.
///
/// # Errors
///
/// Every async method fails with [`StoppedError`] once the `Node` has stopped running or has been
/// dropped.
#[derive(Debug, Clone)]
pub struct NodeHandle {
    parts: Parts,
    pods: Pods,
    health: Option<Health>,
    /// Signals that the node has started to run. Cancelling the token sends the signal.
    started: CancellationToken,
}

/// The error that a handle returns if its `Node` has stopped running, or was dropped before it ran.
/// If the `Node` failed, its `run` method returns the reason.
///
/// ```
/// # async fn example(plugins: nodeplug_kube::NodeHandle) {
/// if let Err(stopped) = plugins.ready().await {
///     eprintln!("{stopped}");
/// }
/// # }
/// ```
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the plugin host has stopped, or was dropped before it ran")]
#[non_exhaustive]
pub struct StoppedError;

impl NodeHandle {
    pub(super) fn new(parts: Parts, pods: Pods, health: Option<Health>) -> Self {
        Self {
            parts,
            pods,
            health,
            started: CancellationToken::new(),
        }
    }

    pub(super) fn mark_started(&self) {
        self.started.cancel();
    }

    /// Waits until the node has attempted to register each plugin that was present at startup and,
    /// in a cluster, until the CSINode is written. Do not report the Node object as ready before
    /// this returns.
    pub async fn ready(&self) -> Result<(), StoppedError> {
        self.run_until_stopped(async {
            self.parts.registry.synced().await;
            if let Some(health) = &self.health {
                health.ready().await;
            }
        })
        .await
    }

    /// Returns what [`ready`](Self::ready) is still waiting for, or why a `Node` that was ready no
    /// longer works. Returns `None` if the node is ready.
    pub fn why_not_ready(&self) -> Option<String> {
        if self.parts.stopped.is_cancelled() {
            return Some(StoppedError.to_string());
        }
        if self.parts.registry.statistics().is_stalled() {
            return Some("the scan of the registry is stuck; look for a mount that hangs".into());
        }
        if let Some(health) = &self.health
            && !health.is_ready()
        {
            let mut reasons = vec!["the CSINode has not been written yet".to_owned()];
            reasons.extend(health.warnings());
            return Some(reasons.join("; "));
        }
        if !self.parts.registry.is_synced() {
            return Some("the first scan for plugins has not finished".into());
        }
        None
    }

    /// Returns the current problems with the node's state files and its cluster, as text that is
    /// safe to print. Warnings about the plugin directories are in each
    /// [`Snapshot`](nodeplug::Snapshot) of the registry instead.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.parts.devices.warning());
        warnings.extend(self.parts.volumes.warnings());
        warnings.extend(self.pods.warnings());
        if let Some(health) = &self.health {
            warnings.extend(health.warnings());
        }
        warnings
    }

    /// Returns the CSI driver with this name.
    pub async fn csi_driver(&self, name: &str) -> Result<Option<csi::Driver>, StoppedError> {
        self.wait_until_active_or_synced(csi::PLUGIN_TYPE, name)
            .await?;
        Ok(self.parts.csi.get(name))
    }

    /// Returns the DRA driver with this name, if it is reachable.
    pub async fn dra_driver(&self, name: &str) -> Result<Option<dra::Driver>, StoppedError> {
        self.wait_until_active_or_synced(dra::PLUGIN_TYPE, name)
            .await?;
        Ok(self.parts.dra.get(name))
    }

    /// Returns the Flexvolume driver with this name.
    pub async fn flex_driver(&self, name: &str) -> Result<Option<flex::Driver>, StoppedError> {
        self.run_until_stopped(self.parts.flex.get(name)).await
    }

    /// Returns the device plugin resource with this name. A resource that is known from before a
    /// restart has the availability [`Awaited`](device::Availability::Awaited) until its plugin has
    /// listed its devices.
    pub async fn resource(&self, name: &str) -> Result<Option<device::Resource>, StoppedError> {
        self.wait_until_active_or_synced(device::PLUGIN_TYPE, name)
            .await?;
        Ok(self.parts.devices.resource(name))
    }

    /// Returns the API that prepares and releases pods' volumes and devices.
    pub fn pods(&self) -> &Pods {
        &self.pods
    }

    /// Returns the registry, which lists every plugin with its state and reports changes.
    pub fn registry(&self) -> &Registry {
        &self.parts.registry
    }

    /// Returns the CSI drivers, for making individual CSI calls.
    pub fn csi(&self) -> &csi::Drivers {
        &self.parts.csi
    }

    /// Returns the manager of CSI volumes whose owners are not pods.
    pub fn volumes(&self) -> &volume::Manager {
        &self.parts.volumes
    }

    /// Returns the manager of the devices that device plugins offer.
    pub fn devices(&self) -> &device::Manager {
        &self.parts.devices
    }

    /// Returns the DRA drivers.
    pub fn dra(&self) -> &dra::Drivers {
        &self.parts.dra
    }

    /// Returns the Flexvolume drivers.
    pub fn flex(&self) -> &flex::Drivers {
        &self.parts.flex
    }

    async fn wait_until_active_or_synced(
        &self,
        kind: &str,
        name: &str,
    ) -> Result<(), StoppedError> {
        let lookup = self.parts.registry.active(kind, name);
        self.run_until_stopped(lookup).await.map(drop)
    }

    async fn run_until_stopped<T>(
        &self,
        future: impl Future<Output = T>,
    ) -> Result<T, StoppedError> {
        let waiting = async {
            if timeout(START_DEADLINE, self.started.cancelled())
                .await
                .is_err()
            {
                tracing::warn!("waiting for a node that is not running; spawn or await Node::run");
            }
            future.await
        };
        let result = self.parts.stopped.run_until_cancelled(waiting).await;
        result.ok_or(StoppedError)
    }
}
