//! Routes volumes on any node of a cluster, using a cache of the cluster's CSINodes.

use std::sync::Arc;

use futures_util::StreamExt;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::controller::{Controller, MigrationState, Stage};
use super::plugin::InTreePlugin;
use super::route::{Route, Volume, route_with_state};
use crate::api::{self, ApiClient, Cache, Selection, Watch, paths};
use crate::objects::CsiNode;

/// Routes volumes using a cache of all CSINodes. It needs permission to list and watch `csinodes`.
///
/// The router never bypasses its cache, so a result is never based on older data than an earlier
/// result was. Clones share the cache, and the watch stops when the last clone is dropped.
///
/// ```
/// use nodeplug_kube::k8s_openapi::api::core::v1::PersistentVolume;
/// use nodeplug_kube::kube::Client;
/// use nodeplug_kube::migration::{Controller, Router, Volume};
///
/// async fn print_routes(client: Client, volumes: &[PersistentVolume]) {
///     let router = Router::start(client, Controller::for_release(34));
///     router.synced().await;
///     for volume in volumes {
///         println!("{:?}", router.route(Volume::Persistent(volume), "node-1"));
///     }
/// }
/// ```
#[derive(Debug, Clone)]
pub struct Router {
    controller: Controller,
    csinodes: watch::Receiver<Cache<CsiNode>>,
    _watch_task: Arc<AbortOnDropHandle<()>>,
}

impl Router {
    /// Starts the watch that fills the cache. If the watch fails, the error is logged and the watch
    /// is retried.
    ///
    /// # Panics
    ///
    /// Panics outside a Tokio runtime.
    pub fn start(client: impl ApiClient, controller: Controller) -> Self {
        let events = api::Client::new(client).watch(Selection::all(paths::CSINODES));
        let (cache, csinodes) = watch::channel(Cache::default());
        let task = tokio::spawn(fill_cache(events, cache));
        Self {
            controller,
            csinodes,
            _watch_task: Arc::new(AbortOnDropHandle::new(task)),
        }
    }

    /// Waits until the initial list has been loaded into the cache. Dropping the future has no
    /// effect.
    pub async fn synced(&self) {
        // This cannot fail, because the sender lives as long as `self`.
        let _ = self.csinodes.clone().wait_for(Cache::has_been_listed).await;
    }

    /// Returns the route of a volume on a node. Until the cache has synced, any route that depends
    /// on the node is [`Route::NotKnownYet`].
    pub fn route(&self, volume: Volume<'_>, node: &str) -> Route {
        route_with_state(volume, &self.controller, |plugin| {
            self.migration_state(plugin, node)
        })
    }

    fn migration_state(&self, plugin: InTreePlugin, node: &str) -> MigrationState {
        let csinodes = self.csinodes.borrow();
        // A CSINode that is not in the cache yet must not be mistaken for one that does not exist.
        if !csinodes.has_been_listed() && self.controller.stage(plugin) != Stage::Off {
            return MigrationState::NotKnownYet;
        }
        self.controller.migration_state(plugin, csinodes.get(node))
    }
}

/// Applies the watch's events to the cache, and logs the first error of each outage.
async fn fill_cache(events: Watch<CsiNode>, cache: watch::Sender<Cache<CsiNode>>) {
    let mut failure = events.failure();
    let mut events = events.into_stream();
    let mut is_failing = false;
    loop {
        tokio::select! {
            Some(event) = events.next() => {
                cache.send_modify(|cache| drop(cache.apply(event.map(cache_entry))));
            }
            Ok(()) = failure.changed() => {
                let failure = failure.borrow_and_update();
                if let Some(error) = &*failure && !is_failing {
                    tracing::warn!("{error}");
                }
                is_failing = failure.is_some();
            }
        }
    }
}

fn cache_entry(csinode: CsiNode) -> (String, CsiNode) {
    (csinode.metadata.name.clone(), csinode)
}
