//! Watches the cluster, as far as our identity may.

use std::convert::Infallible;
use std::fmt::Debug;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::CSINode;
use kube::runtime::watcher::{self, Event};
use kube::{Resource, ResourceExt};
use nodeplug_wire::backoff::{Backoff, jitter};
use serde::de::DeserializeOwned;

use super::api::Api;
use super::input::{Input, Inputs};
use crate::publish::plan::ObjectKind;

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// A node's own identity is refused for good, and thousands of nodes should not keep asking.
const LONGEST_RETRY_IF_FORBIDDEN: Duration = Duration::from_secs(600);

/// Tells the plan of each version of the Node and of the CSINode.
pub(super) async fn report_changes(api: &Api, inputs: &Inputs) -> Infallible {
    tokio::select! {
        never = report_versions::<Node>(api, inputs, ObjectKind::Node) => never,
        never = report_versions::<CSINode>(api, inputs, ObjectKind::CsiNode) => never,
    }
}

async fn report_versions<K>(api: &Api, inputs: &Inputs, object: ObjectKind) -> Infallible
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let selector = format!("metadata.name={}", api.node_name());
    let mut watch = Watch::<K>::new(api, watcher::Config::default().fields(&selector));
    // What the list at the start of a watch has found. The object may have gone between watches.
    let mut listed = None;
    loop {
        let version = match watch.next().await {
            Event::Init => {
                listed = None;
                continue;
            }
            Event::InitApply(found) => {
                listed = found.resource_version();
                continue;
            }
            Event::InitDone => listed.take(),
            Event::Apply(changed) => changed.resource_version(),
            Event::Delete(_) => None,
        };
        inputs.send(Input::WatchEvent { object, version }).await;
    }
}

/// A watch that starts again whenever it fails.
pub(super) struct Watch<K> {
    events: BoxStream<'static, watcher::Result<Event<K>>>,
    backoff: Backoff,
    /// Counted apart, so that one refusal after a long outage does not cost ten minutes.
    backoff_if_forbidden: Backoff,
}

impl<K> Watch<K>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    pub(super) fn new(api: &Api, config: watcher::Config) -> Self {
        Self {
            events: watcher::watcher(kube::Api::all(api.client()), config).boxed(),
            backoff: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
            backoff_if_forbidden: Backoff::new(FIRST_RETRY, LONGEST_RETRY_IF_FORBIDDEN),
        }
    }

    pub(super) async fn next(&mut self) -> Event<K> {
        loop {
            let error = match self.events.next().await {
                // This comes before any request is made, so it is no sign of success.
                Some(Ok(Event::Init)) => return Event::Init,
                Some(Ok(event)) => {
                    self.backoff.reset();
                    self.backoff_if_forbidden.reset();
                    return event;
                }
                Some(Err(error)) => error,
                // kube's stream has no end.
                None => return std::future::pending().await,
            };
            tracing::debug!("cannot watch {}: {error}", K::plural(&()));
            let delay = if is_forbidden(&error) {
                self.backoff_if_forbidden.next_delay()
            } else {
                self.backoff.next_delay()
            };
            tokio::time::sleep(jitter(delay, &mut fastrand::Rng::new())).await;
        }
    }
}

fn is_forbidden(error: &watcher::Error) -> bool {
    match error {
        watcher::Error::InitialListFailed(kube::Error::Api(status)) => status.code == 403,
        _ => false,
    }
}
