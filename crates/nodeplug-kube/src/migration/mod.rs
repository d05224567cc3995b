//! CSI migration: whether an in-tree volume goes through its old plugin or through CSI, and how it looks there.
//!
//! A plugin is *migratable* where a translator exists, and *migrated* where an administrator has turned that on.
//! Whether its driver is installed is a third fact.

mod controller;
mod plugin;
mod route;
mod router;
mod translate;

pub use controller::{Controller, Stage, Standing};
pub use plugin::{InTreePlugin, UnknownPlugin};
pub use route::{Route, Volume, route};
pub use router::Router;
pub use translate::{
    TranslateError, Translated, manifest_to_csi, manifest_to_in_tree, repair_volume_handle,
};

/// The CSINode annotation that lists the plugins which are migrated on that node.
pub const MIGRATED_PLUGINS: &str = "storage.alpha.kubernetes.io/migrated-plugins";
