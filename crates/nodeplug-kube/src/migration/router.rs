use std::sync::Arc;

use futures_util::StreamExt;
use k8s_openapi::api::storage::v1::CSINode;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::route::route_by;
use super::{Controller, Route, Stage, Standing, Volume};

/// Routes volumes from a cache of every CSINode, which needs list and watch on `csinodes`.
///
/// It never reads past its cache, so its answers never go back in time. Clones share the cache, and the watch ends
/// with the last of them.
#[derive(Debug, Clone)]
pub struct Router {
    controller: Controller,
    csinodes: Store<CSINode>,
    synced: watch::Receiver<bool>,
    _watch: Arc<AbortOnDropHandle<()>>,
}

impl Router {
    /// Starts to fill the cache, inside a Tokio runtime.
    pub fn start(client: Client, controller: Controller) -> Self {
        let (csinodes, writer) = reflector::store();
        let (announce, synced) = watch::channel(false);
        let events =
            watcher(Api::<CSINode>::all(client), watcher::Config::default()).default_backoff();
        let mut failing = false;
        let watch = events
            .modify(|node| node.managed_fields_mut().clear())
            .reflect(writer)
            .for_each(move |event| {
                match &event {
                    Ok(watcher::Event::InitDone) => drop(announce.send_replace(true)),
                    Err(error) if !failing => tracing::warn!("cannot watch CSINodes: {error}"),
                    _ => {}
                }
                if !matches!(event, Ok(watcher::Event::Init)) {
                    failing = event.is_err();
                }
                std::future::ready(())
            });
        Self {
            controller,
            csinodes,
            synced,
            _watch: Arc::new(AbortOnDropHandle::new(tokio::spawn(watch))),
        }
    }

    /// Waits until the cache has been filled once. Dropping the future has no effect.
    pub async fn synced(&self) {
        // The sender lives as long as `self`.
        let _ = self.synced.clone().wait_for(|synced| *synced).await;
    }

    /// Routes a volume on a node. Whatever depends on the node is [`Route::NotKnownYet`] until the cache is filled.
    pub fn route(&self, volume: Volume<'_>, node: &str) -> Route {
        route_by(volume, |plugin| {
            if !*self.synced.borrow() && self.controller.stage(plugin) != Stage::Off {
                return Standing::NotKnownYet;
            }
            self.controller
                .standing(plugin, self.csinodes.get(&ObjectRef::new(node)).as_deref())
        })
    }
}
