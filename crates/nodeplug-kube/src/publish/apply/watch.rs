//! Watches the cluster, as far as our identity may.

use std::convert::Infallible;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::CSINode;
use kube::ResourceExt;
use kube::runtime::watcher::{self, Event};

use super::api::Api;
use super::input::{Input, Inputs};
use crate::cluster::watch::Watchable;
use crate::publish::plan::ObjectKind;

/// Tells the plan of each version of the Node and of the CSINode.
pub(super) async fn report_changes(api: &Api, inputs: &Inputs) -> Infallible {
    tokio::select! {
        never = report_versions::<Node>(api, inputs, ObjectKind::Node) => never,
        never = report_versions::<CSINode>(api, inputs, ObjectKind::CsiNode) => never,
    }
}

async fn report_versions<K: Watchable>(
    api: &Api,
    inputs: &Inputs,
    object: ObjectKind,
) -> Infallible {
    let selector = format!("metadata.name={}", api.node_name());
    let mut watch = api.watch::<K>(watcher::Config::default().fields(&selector));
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
