//! Watches the Node and the CSINode, to the extent that the credentials allow it.

use std::convert::Infallible;

use serde_json::Value;

use super::api::Api;
use super::input::{Input, Inputs};
use crate::api::requests::{CSINODES, NODES};
use crate::api::watch::{Event, Selection};
use crate::publish::plan::ObjectKind;

/// Reports each new resource version of the Node and of the CSINode to the plan.
pub(super) async fn report_changes(api: &Api, inputs: &Inputs) -> Infallible {
    tokio::select! {
        never = report_versions(api, inputs, ObjectKind::Node) => never,
        never = report_versions(api, inputs, ObjectKind::CsiNode) => never,
    }
}

async fn report_versions(api: &Api, inputs: &Inputs, object: ObjectKind) -> Infallible {
    let collection = match object {
        ObjectKind::Node => NODES,
        ObjectKind::CsiNode => CSINODES,
    };
    let mut watch = api.watch(Selection {
        name: Some(api.node_name().to_owned()),
        ..Selection::all(collection)
    });
    // The version in the current list. It stays `None` if the object was deleted between two watch
    // requests.
    let mut listed = None;
    loop {
        let version = match watch.next().await {
            Event::ListStarted => {
                listed = None;
                continue;
            }
            Event::Listed(found) => {
                listed = version_of(&found);
                continue;
            }
            Event::ListEnded => listed.take(),
            Event::Changed(changed) => version_of(&changed),
            Event::Deleted(_) => None,
        };
        inputs.send(Input::WatchEvent { object, version }).await;
    }
}

fn version_of(object: &Value) -> Option<String> {
    let version = object["metadata"]["resourceVersion"].as_str()?;
    Some(version.to_owned())
}
