//! The cluster-wide objects that show which plugins are installed.

use nodeplug_kube::migration::Controller;

use super::ReadResult;
use super::objects::{CsiDriver, DaemonSet};

pub(crate) struct InstalledPlugins {
    /// Only the DaemonSets that may run a plugin.
    pub(crate) daemonsets: ReadResult<Vec<DaemonSet>>,
    pub(crate) csidrivers: ReadResult<Vec<CsiDriver>>,
    /// The API server's minor version.
    pub(crate) minor_version: ReadResult<u32>,
    /// Which in-tree plugins the control plane has migrated to CSI, or removed.
    pub(crate) controller: ReadResult<Controller>,
}

impl InstalledPlugins {
    /// Returns a cluster of version 1.34 that has no plugins, for tests.
    #[cfg(test)]
    pub(crate) fn empty() -> Self {
        Self {
            daemonsets: Ok(Vec::new()),
            csidrivers: Ok(Vec::new()),
            minor_version: Ok(34),
            controller: Ok(Controller::for_release(34)),
        }
    }

    pub(crate) fn csidriver(&self, name: &str) -> Option<&CsiDriver> {
        let mut objects = self.csidrivers.iter().flatten();
        objects.find(|object| object.metadata.name == name)
    }
}
