//! The way to a running node's plugins.

use std::time::Duration;

use nodeplug::{Registry, csi, device, dra, flex, volume};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::pods::{Parts, Pods};
use crate::publish::Health;

/// A node that is not running after this time has likely been forgotten.
const START_DEADLINE: Duration = Duration::from_secs(5);

/// The plugins of a [`Node`](super::Node), which has an example. Clones are cheap.
///
/// Its look-ups wait for the first scan, so `None` means that there is no such plugin. Dropping the
/// future of one has no effect.
///
/// # Errors
///
/// Each wait fails with [`Stopped`] once the node has stopped, or has been dropped.
#[derive(Debug, Clone)]
pub struct NodeHandle {
    parts: Parts,
    pods: Pods,
    health: Option<Health>,
    /// Is cancelled when the node starts to run.
    started: CancellationToken,
}

/// The node has stopped, or was dropped before it ran. If it failed, its `run` has the reason.
///
/// ```
/// # async fn example(plugins: nodeplug_kube::NodeHandle) {
/// if let Err(stopped) = plugins.ready().await {
///     eprintln!("{stopped}");
/// }
/// # }
/// ```
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the node has stopped, or was dropped before it ran")]
#[non_exhaustive]
pub struct Stopped;

impl NodeHandle {
    pub(super) fn new(parts: Parts, pods: Pods, health: Option<Health>) -> Self {
        Self {
            parts,
            pods,
            health,
            started: CancellationToken::new(),
        }
    }

    pub(super) fn note_started(&self) {
        self.started.cancel();
    }

    /// Waits until each plugin that was there at the start has had its first try and, in a cluster,
    /// the CSINode is written. Report the Node as ready only then.
    pub async fn ready(&self) -> Result<(), Stopped> {
        self.while_running(async {
            self.parts.registry.synced().await;
            if let Some(health) = &self.health {
                health.ready().await;
            }
        })
        .await
    }

    /// What [`ready`](Self::ready) is still waiting for, or what has stopped the node's work since.
    pub fn why_not_ready(&self) -> Option<String> {
        if self.parts.stopped.is_cancelled() {
            return Some(Stopped.to_string());
        }
        if self.parts.registry.statistics().is_stalled() {
            return Some("the scan of the registry is stuck; look for a mount that hangs".into());
        }
        if let Some(health) = &self.health
            && !health.is_ready()
        {
            let warnings = health.warnings().join(" ");
            return Some(format!("the CSINode has not been written yet. {warnings}"));
        }
        if !self.parts.registry.is_synced() {
            return Some("the first scan is not done".into());
        }
        None
    }

    /// What is wrong with the node's stored files and its cluster, as text that is safe to print.
    /// Those about its directories are in each [`Snapshot`](nodeplug::Snapshot) of the registry.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.parts.devices.warning());
        warnings.extend(self.parts.volumes.warnings());
        warnings.extend(self.pods.warnings());
        if let Some(health) = &self.health {
            warnings.extend(health.warnings());
        }
        warnings
    }

    /// The CSI driver of this name.
    pub async fn csi_driver(&self, name: &str) -> Result<Option<csi::Driver>, Stopped> {
        self.look_for(csi::PLUGIN_TYPE, name).await?;
        Ok(self.parts.csi.get(name))
    }

    /// The DRA driver of this name, if it is reachable.
    pub async fn dra_driver(&self, name: &str) -> Result<Option<dra::Driver>, Stopped> {
        self.look_for(dra::PLUGIN_TYPE, name).await?;
        Ok(self.parts.dra.get(name))
    }

    /// The Flexvolume driver of this name.
    pub async fn flex_driver(&self, name: &str) -> Result<Option<flex::Driver>, Stopped> {
        self.while_running(self.parts.flex.get(name)).await
    }

    /// The device plugin resource of this name. One that is known from before a restart is
    /// [awaited](device::Availability::Awaited) until its plugin has listed its devices.
    pub async fn resource(&self, name: &str) -> Result<Option<device::Resource>, Stopped> {
        self.look_for(device::PLUGIN_TYPE, name).await?;
        Ok(self.parts.devices.resource(name))
    }

    /// Readies and releases pods' volumes and devices.
    pub fn pods(&self) -> &Pods {
        &self.pods
    }

    /// Every plugin with its state, and their changes.
    pub fn registry(&self) -> &Registry {
        &self.parts.registry
    }

    /// The CSI drivers, and single calls to them.
    pub fn csi(&self) -> &csi::Drivers {
        &self.parts.csi
    }

    /// CSI volumes for owners that are no pods.
    pub fn volumes(&self) -> &volume::Manager {
        &self.parts.volumes
    }

    /// The devices of device plugins.
    pub fn devices(&self) -> &device::Manager {
        &self.parts.devices
    }

    /// The DRA drivers.
    pub fn dra(&self) -> &dra::Drivers {
        &self.parts.dra
    }

    /// The Flexvolume drivers.
    pub fn flex(&self) -> &flex::Drivers {
        &self.parts.flex
    }

    async fn look_for(&self, kind: &str, name: &str) -> Result<(), Stopped> {
        let looking = self.parts.registry.active(kind, name);
        self.while_running(looking).await.map(drop)
    }

    async fn while_running<T>(&self, wait: impl Future<Output = T>) -> Result<T, Stopped> {
        let waiting = async {
            if timeout(START_DEADLINE, self.started.cancelled())
                .await
                .is_err()
            {
                tracing::warn!("waiting for a node that does not run; spawn or await Node::run");
            }
            wait.await
        };
        let result = self.parts.stopped.run_until_cancelled(waiting).await;
        result.ok_or(Stopped)
    }
}
