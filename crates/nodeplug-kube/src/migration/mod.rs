//! CSI migration. This module determines whether an in-tree volume uses its in-tree plugin or CSI,
//! and translates the volume to its CSI form.
//!
//! The result depends on three independent facts. A plugin is *migratable* if a translator exists
//! for it. It is *migrated* on a node, or in the attach/detach controller, if an administrator has
//! turned its migration on there. And its CSI driver may or may not be installed on a node.
//!
//! To *route* a volume is to decide whether it uses its in-tree plugin or CSI on a given node.
//!
//! | To | Use |
//! | --- | --- |
//! | Route a volume on a node whose CSINode you have | [`route()`] |
//! | Route volumes on any node of a cluster | [`Router`] |
//! | Get a plugin's state on a node, without a volume | [`Controller::migration_state`] |
//! | Translate a manifest | [`manifest_to_csi`], [`manifest_to_in_tree`] |

mod controller;
#[cfg(feature = "kube")]
mod node_state;
mod plugin;
mod removed;
#[cfg(feature = "kube")]
mod route;
#[cfg(feature = "kube")]
mod router;
mod translate;

pub use controller::{Controller, MIGRATED_PLUGINS, MigrationState, Stage};
pub use plugin::{InTreePlugin, UnknownPluginError};
pub use removed::RemovedPlugin;
#[cfg(feature = "kube")]
pub use route::{Route, Volume, route};
#[cfg(feature = "kube")]
pub use router::Router;
pub use translate::{
    POD_VOLUME_POINTERS, TranslateError, Translated, manifest_to_csi, manifest_to_in_tree,
    repair_volume_handle,
};
pub(crate) use translate::{inline_to_csi, volume_to_csi};
