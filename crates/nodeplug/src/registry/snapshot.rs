//! What a subscriber gets: the whole registry, and each change to it.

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
    /// Every plugin, ordered by path.
    pub fn plugins(&self) -> &[PluginStatus] {
        &self.plugins
    }

    /// What keeps the host from working fully.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Whether each plugin that was there at the start has had its first try.
    ///
    /// Until then, one that is not listed is not known yet, rather than absent.
    pub fn is_synced(&self) -> bool {
        self.synced
    }
}

/// One item of a [`Subscription`](crate::Subscription).
///
/// This keeps a copy of the registry's plugins:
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
    /// The whole state, which replaces what the subscriber knew. It comes first, and again after
    /// falling behind.
    Snapshot(Snapshot),
    /// A plugin appeared or changed.
    Updated(PluginStatus),
    /// A Flexvolume driver that was loaded has changed on disk, and has been loaded again.
    Upgraded(PluginStatus),
    /// A plugin is gone. This is how it was last seen.
    Removed(PluginStatus),
    /// The warnings have changed. These replace all earlier ones.
    Warnings(Vec<String>),
    /// Each plugin that was there at the start has had its first try.
    Synced,
}
