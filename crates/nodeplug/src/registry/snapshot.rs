//! The values that a subscriber receives: a snapshot of the registry, and each change to it.

use super::status::PluginStatus;

/// The whole registry at one moment.
///
/// ```
/// fn is_known_to_be_absent(snapshot: &nodeplug::Snapshot, name: &str) -> bool {
///     let is_listed = snapshot.plugins().iter().any(|plugin| plugin.name() == Some(name));
///     snapshot.is_synced() && !is_listed
/// }
/// ```
#[derive(Debug, Clone)]
pub struct Snapshot {
    pub(super) plugins: Vec<PluginStatus>,
    pub(super) warnings: Vec<String>,
    pub(super) synced: bool,
}

impl Snapshot {
    /// Returns every plugin, ordered by path.
    pub fn plugins(&self) -> &[PluginStatus] {
        &self.plugins
    }

    /// Returns the problems that keep the host from working fully.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Returns whether every plugin that existed at startup has had its first registration attempt.
    ///
    /// Until then, a plugin that is not listed may still exist.
    pub fn is_synced(&self) -> bool {
        self.synced
    }
}

/// One item of a [`Subscription`](crate::Subscription).
///
/// This example maintains a copy of the registry's plugins:
///
/// ```
/// use std::collections::HashMap;
///
/// use nodeplug::{Change, PluginStatus};
///
/// fn apply(copy: &mut HashMap<u64, PluginStatus>, change: Change) {
///     match change {
///         Change::Snapshot(snapshot) => {
///             copy.clear();
///             for plugin in snapshot.plugins() {
///                 copy.insert(plugin.generation(), plugin.clone());
///             }
///         }
///         Change::Updated(plugin) | Change::Upgraded(plugin) => {
///             copy.insert(plugin.generation(), plugin);
///         }
///         Change::Removed(plugin) => {
///             copy.remove(&plugin.generation());
///         }
///         _ => {}
///     }
/// }
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Change {
    /// The whole state, which replaces everything that the subscriber knew. It is the first item,
    /// and is sent again if the subscriber falls behind.
    Snapshot(Snapshot),
    /// A plugin appeared or changed.
    Updated(PluginStatus),
    /// A loaded Flexvolume driver has changed on disk, and has been reloaded.
    Upgraded(PluginStatus),
    /// A plugin was removed. The value is its last known status.
    Removed(PluginStatus),
    /// The warnings have changed. This list replaces all earlier warnings.
    Warnings(Vec<String>),
    /// Every plugin that existed at startup has had its first registration attempt.
    Synced,
}
