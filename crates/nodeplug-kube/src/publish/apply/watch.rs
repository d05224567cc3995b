//! Hearing of changes in the cluster, where we are allowed to.

use std::convert::Infallible;
use std::fmt::Debug;
use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::CSINode;
use kube::Resource;
use kube::runtime::watcher::{self, Event};
use serde::de::DeserializeOwned;

use super::api::Api;
use super::desired::Shared;

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// A node's own identity is refused for good, and thousands of nodes should not keep asking.
const FORBIDDEN_RETRY: Duration = Duration::from_secs(600);

pub(super) async fn report_changes(api: &Api, shared: &Shared) -> Infallible {
    tokio::select! {
        never = report::<Node>(api, shared, 0) => never,
        never = report::<CSINode>(api, shared, 1) => never,
    }
}

async fn report<K>(api: &Api, shared: &Shared, slot: usize) -> Infallible
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let config = watcher::Config::default().fields(&format!("metadata.name={}", api.node));
    let mut listed = false;
    follow(api, shared, config, |event: Event<K>| {
        let version = match event {
            Event::Init => return listed = false,
            Event::InitDone if listed => return,
            Event::Apply(object) | Event::InitApply(object) => {
                object.meta().resource_version.clone()
            }
            Event::Delete(_) | Event::InitDone => Some("none".into()),
        };
        listed = true;
        shared.lock().observed[slot] = version;
        shared.wake.notify_one();
    })
    .await
}

/// Passes on every event of a watch, which is started again whenever it fails.
pub(super) async fn follow<K>(
    api: &Api,
    shared: &Shared,
    config: watcher::Config,
    mut handle: impl FnMut(Event<K>),
) -> Infallible
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    // A server that is still starting refuses everybody. This also keeps us away from a kubelet's node.
    shared.until_ready().await;
    let mut events = watcher::watcher(kube::Api::<K>::all(api.client.clone()), config).boxed();
    let mut retry = FIRST_RETRY;
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => handle(Event::Init),
            Ok(event) => {
                retry = FIRST_RETRY;
                handle(event);
            }
            Err(error) => {
                tracing::debug!("cannot watch {}: {error}", K::plural(&()));
                let forbidden = matches!(&error, watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.code == 403);
                tokio::time::sleep(retry.mul_f64(0.5 + fastrand::f64())).await;
                retry = (retry * 2).min(if forbidden {
                    FORBIDDEN_RETRY
                } else {
                    LONGEST_RETRY
                });
            }
        }
    }
    std::future::pending().await
}
