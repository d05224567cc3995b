//! The read side of the registry: lookups, waits and the stream of changes.

use std::sync::Arc;

use futures_util::{Stream, StreamExt, stream};
use tokio::sync::broadcast::Receiver;

use super::shared::Shared;
use super::snapshot::{Change, Snapshot};
use super::statistics::Statistics;
use super::status::PluginStatus;
use crate::model::State;

/// A read-only view of a host's plugins, from [`Host::registry`](crate::Host::registry). Clones are
/// cheap.
///
/// After the host stops, the view keeps its last contents and the [`changes`](Self::changes) stream
/// ends. Any other method that waits for a change never returns.
///
/// ```
/// # async fn example(registry: nodeplug::Registry) {
/// // Before the registry is synced, an unlisted plugin may simply not have been found yet.
/// registry.synced().await;
///
/// for plugin in registry.snapshot().plugins() {
///     println!("{:?} is {}", plugin.path(), plugin.state());
/// }
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Registry(Arc<Shared>);

impl Registry {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Shared::new()))
    }

    pub(super) fn shared(&self) -> &Shared {
        &self.0
    }

    /// Returns a copy of the registry's current contents.
    pub fn snapshot(&self) -> Snapshot {
        self.0.lock().snapshot()
    }

    /// Returns counters for monitoring.
    pub fn statistics(&self) -> Statistics {
        self.0.lock().statistics()
    }

    /// Returns a stream that yields a snapshot, and then every change. The stream ends once the
    /// host has stopped or been dropped. As with a [`Subscription`], a reader that falls behind
    /// gets a new snapshot.
    ///
    /// ```
    /// use futures_util::StreamExt;
    ///
    /// # async fn example(registry: nodeplug::Registry) {
    /// let mut changes = registry.changes();
    /// while let Some(change) = changes.next().await {
    ///     println!("{change:?}");
    /// }
    /// # }
    /// ```
    pub fn changes(&self) -> impl Stream<Item = Change> + Send + Unpin + use<> {
        let changes = stream::unfold(self.subscribe(), async |mut subscription| {
            let stopped = subscription.registry.shared().stopped.clone();
            tokio::select! {
                // Deliver the changes from before the stop first.
                biased;
                change = tokio::task::coop::unconstrained(subscription.next()) => {
                    Some((change, subscription))
                }
                () = stopped.cancelled() => None,
            }
        });
        Box::pin(changes.fuse())
    }

    /// Like [`changes`](Self::changes), but needs no `Stream` trait, and does not end when the host
    /// stops. Use it in a `select!` loop that has its own way to stop.
    pub fn subscribe(&self) -> Subscription {
        Subscription {
            registry: self.clone(),
            changes: None,
        }
    }

    /// Returns the number of sockets that are in their first handshake.
    ///
    /// A handler can use this to batch the work for several plugins.
    pub fn handshakes(&self) -> usize {
        self.0.lock().table.handshake_count()
    }

    /// Waits until [`handshakes`](Self::handshakes) is at most `count`.
    ///
    /// The number is checked after each change, so a very brief dip can be missed. Dropping the
    /// future has no effect.
    pub async fn handshakes_at_most(&self, count: usize) {
        let mut wakeups = self.subscribe_to_wakeups();
        while self.handshakes() > count {
            wakeups.next().await;
        }
    }

    /// Returns whether every plugin that existed at startup has had its first registration attempt.
    pub fn is_synced(&self) -> bool {
        self.0.lock().first_scan.is_synced()
    }

    /// Waits until [`is_synced`](Self::is_synced) returns `true`. Dropping the future has no
    /// effect.
    pub async fn synced(&self) {
        let mut wakeups = self.subscribe_to_wakeups();
        while !self.is_synced() {
            wakeups.next().await;
        }
    }

    /// Returns the active instance of a name, which may be unreachable.
    ///
    /// If the name has no active instance, this waits until the registry is synced before it
    /// returns `None`. Dropping the future has no effect.
    pub async fn active(&self, kind: &str, name: &str) -> Option<PluginStatus> {
        let mut wakeups = self.subscribe_to_wakeups();
        loop {
            // Read both values under one lock, or the plugin could register between the two reads.
            {
                let contents = self.0.lock();
                let active = contents.table.active(kind, name);
                if active.is_some() || contents.first_scan.is_synced() {
                    return active.cloned();
                }
            }
            wakeups.next().await;
        }
    }

    /// Waits until a plugin is registered and active. There is no timeout.
    ///
    /// Dropping the future has no effect.
    pub async fn wait_for(&self, kind: &str, name: &str) -> PluginStatus {
        let mut wakeups = self.subscribe_to_wakeups();
        loop {
            if let Some(plugin) = self.0.lock().table.active(kind, name)
                && plugin.state == State::Registered
            {
                return plugin.clone();
            }
            wakeups.next().await;
        }
    }

    /// Subscribes to changes. Call this before first reading the contents, so that no change is
    /// missed.
    fn subscribe_to_wakeups(&self) -> Wakeups {
        Wakeups(self.0.subscribe())
    }
}

/// Wakes a waiting reader whenever the registry has changed.
struct Wakeups(Receiver<Arc<Change>>);

impl Wakeups {
    async fn next(&mut self) {
        // `recv` fails if changes were missed. The caller must check the registry again in that
        // case too, so ignore the error.
        let _ = self.0.recv().await;
    }
}

/// The changes to a [`Registry`], in order. A slow subscriber never delays the host.
///
/// A subscriber that falls 1,024 changes behind gets a new snapshot instead of the changes that it
/// missed. [`Change`] shows how to maintain a copy of the registry.
///
/// ```
/// use nodeplug::Change;
///
/// # async fn example(registry: nodeplug::Registry) {
/// let mut changes = registry.subscribe();
/// loop {
///     if let Change::Removed(plugin) = changes.next().await {
///         println!("{:?} is gone", plugin.path());
///     }
/// }
/// # }
/// ```
#[derive(Debug)]
pub struct Subscription {
    registry: Registry,
    /// `None` until the first snapshot has been taken.
    changes: Option<Receiver<Arc<Change>>>,
}

impl Subscription {
    /// Waits for the next change. This is cancel safe: dropping the future loses no change.
    pub async fn next(&mut self) -> Change {
        if let Some(changes) = &mut self.changes
            && let Ok(change) = changes.recv().await
        {
            return Arc::unwrap_or_clone(change);
        }

        // This is the first call, or the subscriber has fallen behind. Writers send while they hold
        // the lock, so no change is lost between the snapshot and the stream.
        let shared = self.registry.shared();
        let contents = shared.lock();
        self.changes = Some(shared.subscribe());
        Change::Snapshot(contents.snapshot())
    }
}
