//! The reading side of the registry: look-ups, waits and the stream of changes.

use std::sync::Arc;

use futures_util::{Stream, StreamExt, stream};
use tokio::sync::broadcast::Receiver;

use super::shared::Shared;
use super::snapshot::{Change, Snapshot};
use super::statistics::Statistics;
use super::status::PluginStatus;
use crate::model::State;

/// A view of a host's plugins, from [`Host::registry`](crate::Host::registry). Clones are cheap.
///
/// After the host stops, the view stays as it was, and its [`changes`](Self::changes) end. Any
/// other wait for a change lasts for ever.
///
/// ```
/// # async fn example(registry: nodeplug::Registry) {
/// // Until then, a plugin that is not listed may just not have been found yet.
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

    /// A copy of all that is listed at this moment.
    pub fn snapshot(&self) -> Snapshot {
        self.0.lock().snapshot()
    }

    /// Counts for monitoring.
    pub fn statistics(&self) -> Statistics {
        self.0.lock().statistics()
    }

    /// Follows the registry: a snapshot comes first, and then every change. The stream ends once
    /// the host has stopped, or has been dropped. A slow reader is treated as a slow
    /// [`Subscription`] is.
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
                // The changes from before the stop come first.
                biased;
                change = tokio::task::coop::unconstrained(subscription.next()) => {
                    Some((change, subscription))
                }
                () = stopped.cancelled() => None,
            }
        });
        Box::pin(changes.fuse())
    }

    /// Like [`changes`](Self::changes), with no end.
    pub fn subscribe(&self) -> Subscription {
        Subscription {
            registry: self.clone(),
            changes: None,
        }
    }

    /// How many sockets are in their first handshake.
    ///
    /// This is for a handler that wants to do the work of several plugins at once.
    pub fn handshakes(&self) -> usize {
        self.0.lock().table.handshakes()
    }

    /// Waits until [`handshakes`](Self::handshakes) is at most `count`.
    ///
    /// It looks again after each change, so it can miss a dip that is over at once. Dropping the
    /// future has no effect.
    #[doc(hidden)]
    pub async fn handshakes_at_most(&self, count: usize) {
        let mut wakeups = self.wakeups();
        while self.handshakes() > count {
            wakeups.next().await;
        }
    }

    /// Whether each plugin that was there at the start has had its first try.
    pub fn is_synced(&self) -> bool {
        self.0.lock().first_scan.is_synced()
    }

    /// Waits until [`is_synced`](Self::is_synced). Dropping the future has no effect.
    pub async fn synced(&self) {
        let mut wakeups = self.wakeups();
        while !self.is_synced() {
            wakeups.next().await;
        }
    }

    /// The instance that holds a name, which may be unreachable.
    ///
    /// It returns `None` only once the registry is synced, and waits for that if need be. Dropping
    /// the future has no effect.
    pub async fn active(&self, kind: &str, name: &str) -> Option<PluginStatus> {
        let mut wakeups = self.wakeups();
        loop {
            // Both are read under one lock, or the plugin could register between the two.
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

    /// Waits until a plugin is registered and active, however long that takes.
    ///
    /// Dropping the future has no effect.
    pub async fn wait_for(&self, kind: &str, name: &str) -> PluginStatus {
        let mut wakeups = self.wakeups();
        loop {
            if let Some(plugin) = self.0.lock().table.active(kind, name)
                && plugin.state == State::Registered
            {
                return plugin.clone();
            }
            wakeups.next().await;
        }
    }

    /// Call this before the first look at the contents, so that no change falls in between.
    fn wakeups(&self) -> Wakeups {
        Wakeups(self.0.subscribe())
    }
}

/// Wakes a waiting reader whenever the registry has changed.
struct Wakeups(Receiver<Arc<Change>>);

impl Wakeups {
    async fn next(&mut self) {
        // An error means that changes were missed, which is also a reason to look again.
        let _ = self.0.recv().await;
    }
}

/// The changes of a [`Registry`], in order. A slow subscriber never holds the host back.
///
/// One that falls 1,024 changes behind gets a new snapshot instead. [`Change`] shows how to keep a
/// copy of the registry.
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
    /// Waits for the next change. Dropping the future loses none.
    pub async fn next(&mut self) -> Change {
        if let Some(changes) = &mut self.changes
            && let Ok(change) = changes.recv().await
        {
            return Arc::unwrap_or_clone(change);
        }

        // This is the first call, or the subscriber has fallen behind. Writers send under the
        // lock, so no change falls between the snapshot and the stream.
        let shared = self.registry.shared();
        let contents = shared.lock();
        self.changes = Some(shared.subscribe());
        Change::Snapshot(contents.snapshot())
    }
}
