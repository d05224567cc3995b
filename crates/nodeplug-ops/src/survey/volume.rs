//! The survey's view of a volume: which pod uses it, and which plugin or driver handles it.

use nodeplug_kube::migration::{InTreePlugin, RemovedPlugin, manifest_to_csi};
use serde_json::{Map, Value};

/// One volume of a pod that is scheduled to a node and has not terminated.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct VolumeUse {
    /// The pod, as `namespace/name`.
    pub pod: String,
    /// The name of the pod's node.
    pub node: String,
    /// The PersistentVolume's name, or `namespace/pod:volume` for an inline volume.
    pub volume: String,
    /// The plugin or driver that handles the volume.
    pub source: Source,
}

/// The plugin or driver that handles a volume.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    /// An in-tree plugin, and the volume can be translated to CSI.
    InTree(InTreePlugin),
    /// An in-tree plugin, but the volume cannot be translated to CSI.
    Untranslatable(InTreePlugin),
    /// An in-tree plugin that is removed in this release or a later one.
    Removed(RemovedPlugin),
    /// The CSI driver with this name.
    Csi(String),
}

impl Source {
    /// Classifies a volume by the in-tree source among its `fields`. Returns `None` if the volume
    /// belongs to neither a migratable nor a removed plugin.
    ///
    /// `manifest` builds a Kubernetes object that contains the volume, so that its translation to
    /// CSI can be tested. It is called only for a migratable volume.
    pub(super) fn classify_in_tree(
        fields: &Map<String, Value>,
        manifest: impl FnOnce() -> Value,
    ) -> Option<Self> {
        let has_field = |field: &str| fields.get(field).is_some_and(|source| !source.is_null());
        let mut migratable = InTreePlugin::ALL.iter().copied();
        let Some(plugin) = migratable.find(|plugin| has_field(plugin.volume_field())) else {
            let mut removed = RemovedPlugin::ALL.iter().copied();
            return removed
                .find(|plugin| has_field(plugin.volume_field()))
                .map(Self::Removed);
        };

        if manifest_to_csi(&manifest()).iter().all(Result::is_ok) {
            Some(Self::InTree(plugin))
        } else {
            Some(Self::Untranslatable(plugin))
        }
    }

    /// Returns the migratable plugin, whether or not the volume can be translated.
    pub fn migratable_plugin(&self) -> Option<InTreePlugin> {
        match self {
            Self::InTree(plugin) | Self::Untranslatable(plugin) => Some(*plugin),
            Self::Removed(_) | Self::Csi(_) => None,
        }
    }
}
