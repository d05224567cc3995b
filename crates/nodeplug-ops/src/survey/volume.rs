//! The survey's view of a volume: which pod uses it, and which plugin or driver handles it.

use serde_json::Value;

use crate::migration::{InTreePlugin, RemovedPlugin, manifest_to_csi};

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
    /// Classifies the spec of a PersistentVolume, or a volume of a pod. Returns `None` if the
    /// volume belongs to neither a CSI driver nor a migratable or removed plugin.
    ///
    /// `manifest` builds an object that contains the volume, which is used to test the translation.
    /// It is called only for an in-tree volume.
    pub(super) fn of(volume: &Value, manifest: impl FnOnce() -> Value) -> Option<Self> {
        let Some(plugin) = crate::migration::plugin_of(volume) else {
            if let Some(plugin) = RemovedPlugin::of(volume) {
                return Some(Self::Removed(plugin));
            }
            let driver = volume["csi"]["driver"].as_str()?;
            return Some(Self::Csi(driver.into()));
        };

        if manifest_to_csi(&manifest()).iter().all(Result::is_ok) {
            Some(Self::InTree(plugin))
        } else {
            Some(Self::Untranslatable(plugin))
        }
    }

    /// Returns the migratable plugin, whether or not the volume can be translated.
    pub fn plugin(&self) -> Option<InTreePlugin> {
        match self {
            Self::InTree(plugin) | Self::Untranslatable(plugin) => Some(*plugin),
            Self::Removed(_) | Self::Csi(_) => None,
        }
    }
}
