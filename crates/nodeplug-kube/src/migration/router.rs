//! Routes volumes on any node of a cluster, using a cache of the cluster's CSINodes.

use std::pin::pin;
use std::sync::Arc;

use futures_util::{Stream, StreamExt};
use k8s_openapi::api::storage::v1::CSINode;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::controller::{Controller, MigrationState, Stage};
use super::plugin::InTreePlugin;
use super::route::{Route, Volume, route_by};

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
///     let router = Router::start(client, Controller::of_release(34));
///     router.synced().await;
///     for volume in volumes {
///         println!("{:?}", router.route(Volume::Persistent(volume), "node-1"));
///     }
/// }
/// ```
#[derive(Debug, Clone)]
pub struct Router {
    controller: Controller,
    csinodes: Store<CSINode>,
    /// Whether the initial list has been loaded into the cache.
    synced: watch::Receiver<bool>,
    _watch: Arc<AbortOnDropHandle<()>>,
}

impl Router {
    /// Starts the watch that fills the cache. If the watch fails, the error is logged and the watch
    /// is retried.
    ///
    /// # Panics
    ///
    /// Panics outside a Tokio runtime.
    pub fn start(client: Client, controller: Controller) -> Self {
        let (csinodes, writer) = reflector::store();
        let events = watcher(Api::<CSINode>::all(client), watcher::Config::default())
            .default_backoff()
            // Routing never reads the managed fields, so they would only waste memory.
            .modify(|node| node.managed_fields_mut().clear())
            .reflect(writer);
        let (synced_sender, synced) = watch::channel(false);
        let task = tokio::spawn(drive_watch(events, synced_sender));
        Self {
            controller,
            csinodes,
            synced,
            _watch: Arc::new(AbortOnDropHandle::new(task)),
        }
    }

    /// Waits until the initial list has been loaded into the cache. Dropping the future has no
    /// effect.
    pub async fn synced(&self) {
        // This cannot fail, because the sender lives as long as `self`.
        let _ = self.synced.clone().wait_for(|synced| *synced).await;
    }

    /// Returns the route of a volume on a node. Until the cache has synced, any route that depends
    /// on the node is [`Route::NotKnownYet`].
    pub fn route(&self, volume: Volume<'_>, node: &str) -> Route {
        route_by(volume, &self.controller, |plugin| {
            self.migration_state(plugin, node)
        })
    }

    fn migration_state(&self, plugin: InTreePlugin, node: &str) -> MigrationState {
        // A CSINode that is not in the cache yet must not be mistaken for one that does not exist.
        if !*self.synced.borrow() && self.controller.stage(plugin) != Stage::Off {
            return MigrationState::NotKnownYet;
        }
        let csinode = self.csinodes.get(&ObjectRef::new(node));
        self.controller.standing(plugin, csinode.as_deref())
    }
}

/// Polls the watch, which fills the cache, and logs the first error of each outage.
async fn drive_watch(
    events: impl Stream<Item = watcher::Result<watcher::Event<CSINode>>>,
    synced: watch::Sender<bool>,
) {
    let mut events = pin!(events);
    let mut is_failing = false;
    while let Some(event) = events.next().await {
        match event {
            // `Init` precedes each attempt to list, so it does not mean that an outage is over.
            Ok(watcher::Event::Init) => {}
            Ok(watcher::Event::InitDone) => {
                synced.send_replace(true);
                is_failing = false;
            }
            Ok(_) => is_failing = false,
            Err(error) => {
                if !is_failing {
                    tracing::warn!("cannot watch CSINodes: {error}");
                }
                is_failing = true;
            }
        }
    }
}
