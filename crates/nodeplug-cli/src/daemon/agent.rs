//! The view of a running host that the control API, the probes and the systemd notifier share.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use nodeplug::Snapshot;
use nodeplug_kube::NodeHandle;

use super::cdi;
use super::classes::Classes;
use super::usage::UsageCache;

/// Handles to the parts of a running host. Clones share them.
#[derive(Debug, Clone)]
pub(super) struct Agent {
    pub(super) node: NodeHandle,
    pub(super) cdi: Option<cdi::Directory>,
    /// The sockets from `--csi-endpoint`, which belong to CSI drivers that have no registrar.
    pub(super) csi_endpoints: Arc<[PathBuf]>,
    /// The sockets on which container engines are served.
    pub(super) engine_sockets: Arc<[PathBuf]>,
    pub(super) engine_mount_wait: Duration,
    pub(super) classes: Classes,
    pub(super) usage: UsageCache,
    /// The warning about the root's permissions, if there was one at startup.
    pub(super) root_warning: Option<String>,
}

impl Agent {
    /// Returns the warnings in `snapshot`, followed by those of the host's other parts.
    pub(super) fn warnings(&self, snapshot: &Snapshot) -> Vec<String> {
        let mut warnings = snapshot.warnings().to_vec();
        warnings.extend(self.root_warning.clone());
        warnings.extend(self.node.warnings());
        warnings.extend(self.cdi.as_ref().and_then(cdi::Directory::warning));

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
}
