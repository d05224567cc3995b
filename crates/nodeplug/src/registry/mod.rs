//! What the host knows, for readers.

mod status;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex};

pub use status::{Change, PluginStatus, Snapshot, Statistics};
use tokio::sync::broadcast::{self, error::RecvError};
pub(crate) use writer::Writer;

use crate::model::State;
use crate::runtime::lock;

/// A subscriber that is further behind than this gets a snapshot instead.
const BACKLOG: usize = 1024;

/// A view of a host's plugins. Clones are cheap. Dropping any of its futures has no effect.
///
/// After the host stops, the view stays as it was, and waiting for a change never ends.
#[derive(Debug, Clone)]
pub struct Registry(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    table: Mutex<Table>,
    changes: broadcast::Sender<Arc<Change>>,
}

#[derive(Debug, Default)]
struct Table {
    plugins: HashMap<u64, PluginStatus>,
    /// The generation that holds each type and name.
    active: HashMap<(String, String), u64>,
    /// The next number for a generation or a writer.
    next_id: u64,
    sources: BTreeMap<u64, Source>,
    /// Plugins from a first scan that have not had their first try.
    untried: HashSet<u64>,
    /// The errors logged for each plugin in its present state. A broken one can alternate between several.
    logged: HashMap<u64, Vec<String>>,
    /// How many of `plugins` are in their first handshake.
    handshakes: usize,
    synced: bool,
    statistics: Statistics,
}

/// What one writer has to say beside its plugins.
#[derive(Debug, Default)]
struct Source {
    scanned: bool,
    watches: usize,
    warnings: Vec<String>,
}

impl Table {
    /// Adds a plugin, or replaces what was known of it.
    fn insert(&mut self, plugin: PluginStatus) {
        self.remove(plugin.generation);
        if plugin.is_in_first_handshake() {
            self.handshakes += 1;
        }
        self.plugins.insert(plugin.generation, plugin);
    }

    fn remove(&mut self, generation: u64) -> Option<PluginStatus> {
        let plugin = self.plugins.remove(&generation)?;
        if plugin.is_in_first_handshake() {
            self.handshakes -= 1;
        }
        Some(plugin)
    }

    fn warnings(&self) -> Vec<String> {
        self.sources
            .values()
            .flat_map(|source| source.warnings.clone())
            .collect()
    }

    fn snapshot(&self) -> Snapshot {
        let mut plugins: Vec<_> = self.plugins.values().cloned().collect();
        plugins.sort_by(|a, b| {
            (a.path.as_os_str(), a.generation).cmp(&(b.path.as_os_str(), b.generation))
        });
        Snapshot {
            plugins,
            warnings: self.warnings(),
            synced: self.synced,
        }
    }

    fn active(&self, kind: &str, name: &str) -> Option<&PluginStatus> {
        self.plugins
            .get(self.active.get(&(kind.to_owned(), name.to_owned()))?)
    }
}

impl Registry {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Shared {
            table: Mutex::default(),
            changes: broadcast::Sender::new(BACKLOG),
        }))
    }

    /// Every plugin, now.
    pub fn snapshot(&self) -> Snapshot {
        lock(&self.0.table).snapshot()
    }

    /// Counts for monitoring.
    pub fn statistics(&self) -> Statistics {
        let table = lock(&self.0.table);
        Statistics {
            watches: table.sources.values().map(|source| source.watches).sum(),
            ..table.statistics
        }
    }

    /// How many sockets are in their first handshake, for a handler that wants to do the work of several at once.
    pub fn handshakes(&self) -> usize {
        lock(&self.0.table).handshakes
    }

    /// Waits until [`handshakes`](Self::handshakes) is at most `count`.
    ///
    /// It looks again after each change, so it can miss a dip that is over at once.
    pub async fn handshakes_at_most(&self, count: usize) {
        self.until(|table| (table.handshakes <= count).then_some(()))
            .await;
    }

    /// A snapshot, and then every change.
    pub fn subscribe(&self) -> Subscription {
        Subscription {
            registry: self.clone(),
            changes: None,
        }
    }

    /// Whether each plugin that was there at the start has had its first try.
    pub fn is_synced(&self) -> bool {
        lock(&self.0.table).synced
    }

    /// Waits until [`is_synced`](Self::is_synced).
    pub async fn synced(&self) {
        self.until(|table| table.synced.then_some(())).await;
    }

    /// The instance that holds a name. It waits for the first scan rather than say too early that there is none.
    pub async fn active(&self, kind: &str, name: &str) -> Option<PluginStatus> {
        self.until(|table| {
            Some(table.active(kind, name).cloned()).filter(|found| found.is_some() || table.synced)
        })
        .await
    }

    /// Waits until a plugin is registered and active.
    pub async fn wait_for(&self, kind: &str, name: &str) -> PluginStatus {
        self.until(|table| {
            table
                .active(kind, name)
                .filter(|plugin| plugin.state == State::Registered)
                .cloned()
        })
        .await
    }

    async fn until<T>(&self, found: impl Fn(&Table) -> Option<T>) -> T {
        let mut changes = self.0.changes.subscribe();
        loop {
            if let Some(found) = found(&lock(&self.0.table)) {
                return found;
            }
            // Falling behind is as good a reason to look again as a change.
            let _ = changes.recv().await;
        }
    }
}

/// The changes of a [`Registry`]. A slow subscriber never holds the host back.
#[derive(Debug)]
pub struct Subscription {
    registry: Registry,
    changes: Option<broadcast::Receiver<Arc<Change>>>,
}

impl Subscription {
    /// Waits for the next change. Dropping the future loses none.
    pub async fn next(&mut self) -> Change {
        if let Some(changes) = &mut self.changes {
            match changes.recv().await {
                Ok(change) => return Arc::unwrap_or_clone(change),
                Err(RecvError::Lagged(_) | RecvError::Closed) => {}
            }
        }
        // Writers send under this lock, so no change falls between the snapshot and the stream.
        let table = lock(&self.registry.0.table);
        self.changes = Some(self.registry.0.changes.subscribe());
        Change::Snapshot(table.snapshot())
    }
}
