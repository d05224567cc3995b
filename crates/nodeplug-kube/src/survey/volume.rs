//! What the survey says of a volume: who uses it, and which plugin or driver serves it.

use serde_json::Value;

use crate::migration::{InTreePlugin, RemovedPlugin, manifest_to_csi};

/// One volume of a pod that is on a node and has not ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct VolumeUse {
    /// The pod, as `namespace/name`.
    pub pod: String,
    /// The name of the pod's node.
    pub node: String,
    /// The PersistentVolume's name, or `namespace/pod:volume` for an inline volume.
    pub volume: String,
    /// What serves the volume.
    pub source: Source,
}

/// What serves a volume.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    /// An in-tree plugin, and the volume can be translated to CSI.
    InTree(InTreePlugin),
    /// An in-tree plugin, but the volume cannot be translated to CSI.
    Untranslatable(InTreePlugin),
    /// An in-tree plugin that this release or a later one does not have.
    Removed(RemovedPlugin),
    /// The CSI driver of this name.
    Csi(String),
}

impl Source {
    /// Reads the spec of a PersistentVolume, or a volume of a pod. `None` means that neither a CSI
    /// driver nor a migratable or removed plugin serves it.
    ///
    /// `manifest` makes an object that holds the volume, on which to try the translation. It is
    /// called only for an in-tree volume.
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

    /// The migratable plugin, whether or not the volume can be translated.
    pub fn plugin(&self) -> Option<InTreePlugin> {
        match self {
            Self::InTree(plugin) | Self::Untranslatable(plugin) => Some(*plugin),
            Self::Removed(_) | Self::Csi(_) => None,
        }
    }
}
