//! The file of `doctor --save` and `doctor --from`.
//!
//! The file has the Kubernetes objects that an examination has read, and not the conclusions that the
//! collectors drew from them. `--from` runs the same collectors against those objects, so a later
//! version can still read the file, and a test can write one by hand.
//!
//! | Module | Job |
//! | --- | --- |
//! | `record` | Copies each response of the API server into the file |
//! | `redact` | Removes what could be secret |
//! | `replay` | Answers requests from the file |
//! | `route` | Parses a request's path |

mod record;
mod redact;
mod replay;
mod route;

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::api::node_objects;
use super::api::reader::Reader;
use super::api::target::{self, Target};
use super::host;
use crate::doctor::error::FailedStep;
use crate::doctor::facts::host::HostFacts;
use crate::doctor::facts::{Scope, Snapshot};
pub use record::Recording;

/// The version of the format. Adding a key does not change it.
const FORMAT: u64 = 1;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SavedFacts {
    nodeplug_doctor_facts: u64,
    /// The time of the examination, by the API server's clock.
    time: Option<Timestamp>,
    /// `None` if `doctor` has examined the node that it ran on.
    target: Option<Target>,
    local_node: Option<LocalNode>,
    server_version: String,
    /// The objects of each resource that was read, such as `pods`.
    objects: BTreeMap<String, Vec<Value>>,
    /// Keyed by `namespace/pod/container`.
    logs: BTreeMap<String, String>,
    /// The error of each request that failed, keyed by the request's path.
    failures: BTreeMap<String, String>,
    /// The [`HostFacts`], if the node itself was examined.
    host: Option<Value>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct LocalNode {
    name: Option<String>,
    /// Why the cluster could not be read.
    cluster_failure: Option<String>,
}

/// Collects the snapshot from the text of a file.
pub(crate) async fn collect(text: &str) -> Result<Snapshot, FailedStep> {
    let mut facts: SavedFacts = serde_json::from_str(text).map_err(FailedStep::ParseSavedFacts)?;
    let (FORMAT, Some(now)) = (facts.nodeplug_doctor_facts, facts.time) else {
        return Err(match facts.nodeplug_doctor_facts {
            0 | FORMAT => FailedStep::NotSavedFacts,
            version => FailedStep::NewerSavedFacts(version),
        });
    };
    let host = facts.host.take().map(serde_json::from_value::<HostFacts>);
    let host = host.transpose().map_err(FailedStep::ParseSavedFacts)?;
    let (target, local_node) = (facts.target.take(), facts.local_node.take());
    let reader = Reader::new(replay::Replay(facts), &|_| {}).at_time(now);

    match (target, local_node, host) {
        (Some(target), _, host) => {
            let mut snapshot = target::read(&reader, &target).await?;
            if let Scope::Pod { node, .. } | Scope::Node { node, .. } = &mut snapshot.scope {
                node.host = host.map(Box::new);
            }
            Ok(snapshot)
        }
        (
            None,
            Some(LocalNode {
                name,
                cluster_failure,
            }),
            Some(host),
        ) => {
            let objects = match cluster_failure {
                Some(reason) => Err(reason),
                None => node_objects::read_by_name(&reader, name.as_deref().unwrap_or_default())
                    .await
                    .map_err(|error| error.to_string()),
            };
            Ok(host::build_snapshot(name.as_deref(), host, objects, now))
        }
        _ => Err(FailedStep::NotSavedFacts),
    }
}
