//! Routing on any node of a cluster, from a cache of its CSINodes.

use std::pin::pin;
use std::sync::Arc;

use futures_util::{Stream, StreamExt};
use k8s_openapi::api::storage::v1::CSINode;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::controller::{Controller, Stage, Standing};
use super::plugin::InTreePlugin;
use super::route::{Route, Volume, route_by};

/// Routes volumes from a cache of every CSINode, which needs list and watch on `csinodes`.
///
/// It never reads past its cache, so its answers never go back in time. Clones share the cache,
/// and the watch ends with the last of them.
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
    /// Whether the cache has been filled once.
    synced: watch::Receiver<bool>,
    _watch: Arc<AbortOnDropHandle<()>>,
}

impl Router {
    /// Starts to fill the cache. A watch that fails is logged and retried.
    ///
    /// # Panics
    ///
    /// Panics outside a Tokio runtime.
    pub fn start(client: Client, controller: Controller) -> Self {
        let (csinodes, writer) = reflector::store();
        let events = watcher(Api::<CSINode>::all(client), watcher::Config::default())
            .default_backoff()
            // Routing never reads these, so they would only take memory.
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

    /// Waits until the cache has been filled once. Dropping the future has no effect.
    pub async fn synced(&self) {
        // The sender lives as long as `self`.
        let _ = self.synced.clone().wait_for(|synced| *synced).await;
    }

    /// Routes a volume on a node. Whatever depends on the node is [`Route::NotKnownYet`] until the
    /// cache is filled.
    pub fn route(&self, volume: Volume<'_>, node: &str) -> Route {
        route_by(volume, &self.controller, |plugin| {
            self.standing(plugin, node)
        })
    }

    fn standing(&self, plugin: InTreePlugin, node: &str) -> Standing {
        // A CSINode that is not in the cache yet must not pass for one that does not exist.
        if !*self.synced.borrow() && self.controller.stage(plugin) != Stage::Off {
            return Standing::NotKnownYet;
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
            // This comes before each attempt to list, so it does not show that an outage is over.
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
