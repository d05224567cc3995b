//! What the control API, the probes and systemd's notice see of a running host.

use std::path::PathBuf;
use std::sync::Arc;

use nodeplug::{Registry, Snapshot, csi, device, dra, volume};
use nodeplug_kube::Health;

use super::cdi;

/// Handles on the parts of a running host. Clones share them.
#[derive(Debug, Clone)]
pub(super) struct Agent {
    pub(super) registry: Registry,
    pub(super) csi: csi::Drivers,
    pub(super) devices: device::Manager,
    pub(super) dra: dra::Drivers,
    pub(super) volumes: volume::Manager,
    pub(super) cdi: Option<cdi::Directory>,
    /// The sockets of the drivers that have no registrar.
    pub(super) csi_endpoints: Arc<[PathBuf]>,
    /// How publishing goes, if the host is in a cluster.
    pub(super) cluster: Option<Health>,
    /// What was wrong with the root at the start.
    pub(super) root_warning: Option<String>,
}

impl Agent {
    /// The warnings in `snapshot`, with those of the other parts.
    pub(super) fn warnings(&self, snapshot: &Snapshot) -> Vec<String> {
        let mut warnings = snapshot.warnings().to_vec();
        warnings.extend(self.root_warning.clone());
        if let Some(warning) = self.devices.warning() {
            warnings.push(warning);
        }
        warnings.extend(self.volumes.warnings());
        warnings.extend(self.cdi.as_ref().and_then(cdi::Directory::warning));
        if let Some(cluster) = &self.cluster {
            warnings.extend(cluster.warnings());
        }

        for socket in self.csi_endpoints.iter() {
            let mut plugins = snapshot.plugins().iter();
            if snapshot.is_synced() && !plugins.any(|plugin| plugin.path() == socket) {
                warnings.push(format!(
                    "there is no socket at {socket:?}; start its driver, or correct --csi-endpoint"
                ));
            }
        }
        warnings
    }

    /// What [`Self::ready`] is still waiting for, or what has stopped discovery since.
    pub(super) fn why_not_ready(&self) -> Option<String> {
        if self.registry.statistics().is_stalled() {
            return Some("the scan of the registry is stuck; look for a mount that hangs".into());
        }
        if let Some(cluster) = &self.cluster
            && !cluster.is_ready()
        {
            let warnings = cluster.warnings().join(" ");
            return Some(format!("the CSINode has not been written yet. {warnings}"));
        }
        if !self.registry.is_synced() {
            return Some("the first scan is not done".into());
        }
        None
    }

    /// Waits until the first scan is done and, in a cluster, the CSINode is written.
    pub(super) async fn ready(&self) {
        self.registry.synced().await;
        if let Some(cluster) = &self.cluster {
            cluster.ready().await;
        }
    }
}
