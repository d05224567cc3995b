//! The cluster-wide objects that show which plugins are installed.

use nodeplug_kube::migration::Controller;

use super::plugin_spec::PluginSpec;
use crate::doctor::facts::cluster::read_release;
use crate::doctor::facts::objects::{CsiDriver, DaemonSet};
use crate::doctor::facts::reader::{Read, Reader};

pub(crate) struct Installed {
    /// Only the DaemonSets that may run a plugin.
    pub(crate) daemonsets: Read<Vec<DaemonSet>>,
    pub(crate) csidrivers: Read<Vec<CsiDriver>>,
    /// The API server's minor version.
    pub(crate) release: Read<u32>,
}

impl Installed {
    pub(crate) async fn read(reader: &Reader<'_>) -> Self {
        let keep_plugins = |daemonsets: &mut Vec<DaemonSet>| {
            daemonsets.retain(|daemonset| PluginSpec(daemonset.template()).kind().is_some());
            true
        };
        let (daemonsets, csidrivers, release) = tokio::join!(
            reader.list_while("the DaemonSets", "/apis/apps/v1/daemonsets", keep_plugins),
            reader.list("the CSIDrivers", "/apis/storage.k8s.io/v1/csidrivers"),
            read_release(reader),
        );
        Self {
            daemonsets,
            csidrivers,
            release,
        }
    }

    pub(crate) fn csidriver(&self, name: &str) -> Option<&CsiDriver> {
        let mut objects = self.csidrivers.iter().flatten();
        objects.find(|object| object.metadata.name == name)
    }

    pub(crate) fn controller(&self) -> Read<Controller> {
        self.release.clone().map(Controller::of_release)
    }

    /// Returns the path of the DRA API, in the newest version that the server can serve.
    pub(super) fn dra_api(&self) -> &'static str {
        match self.release {
            Ok(..=33) => "/apis/resource.k8s.io/v1beta1",
            _ => "/apis/resource.k8s.io/v1",
        }
    }
}
