//! Watches the Node and the CSINode, to the extent that the credentials allow it.

use std::convert::Infallible;

use serde::Deserialize;

use super::api::Api;
use super::input::{Input, InputSender};
use crate::api::paths::{CSINODES, NODES};
use crate::api::{Event, Selection};
use crate::objects::Metadata;
use crate::publish::plan::ObjectKind;

/// A Node or a CSINode, of which only the metadata is parsed.
#[derive(Deserialize)]
struct PartialObject {
    metadata: Metadata,
}

/// Reports each new resource version of the Node and of the CSINode to the plan (the publisher's
/// state machine).
pub(super) async fn report_changes(api: &Api, inputs: &InputSender) -> Infallible {
    tokio::select! {
        never = report_versions(api, inputs, ObjectKind::Node) => never,
        never = report_versions(api, inputs, ObjectKind::CsiNode) => never,
    }
}

async fn report_versions(api: &Api, inputs: &InputSender, object: ObjectKind) -> Infallible {
    let collection = match object {
        ObjectKind::Node => NODES,
        ObjectKind::CsiNode => CSINODES,
    };
    let mut watch = api.watch::<PartialObject>(Selection::named(collection, api.node_name()));
    // The resource version that the current list request has returned. It stays `None` if the
    // object was deleted between two watch requests.
    let mut listed_version = None;
    loop {
        let version = match watch.next().await {
            Event::ListStarted => {
                listed_version = None;
                continue;
            }
            Event::Listed(found) => {
                listed_version = Some(found.metadata.resource_version);
                continue;
            }
            Event::ListEnded => listed_version.take(),
            Event::Changed(changed) => Some(changed.metadata.resource_version),
            Event::Deleted(_) => None,
        };
        inputs.send(Input::WatchEvent { object, version }).await;
    }
}
