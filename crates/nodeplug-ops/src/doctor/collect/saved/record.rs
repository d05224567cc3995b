//! Copies each response of the API server into the file, with only the fields that `doctor` reads.

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use nodeplug_kube::ApiClient;
use nodeplug_kube::objects::Version;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::route::Route;
use super::{FORMAT, LocalNode, SavedFacts, redact};
use crate::doctor::collect::api::suspects::SUSPICIOUS_EVENTS;
use crate::doctor::collect::api::target::Target;
use crate::doctor::facts::objects::{self, Metadata};
use crate::doctor::facts::{Scope, Snapshot};

/// Collects the facts that an examination reads. Put it in [`Access`](crate::doctor::Access).
#[derive(Clone, Default)]
pub struct Recording(Arc<Mutex<State>>);

/// Objects by namespace and name.
type Objects = BTreeMap<(String, String), Value>;

#[derive(Default)]
struct State {
    facts: SavedFacts,
    /// The objects by resource. An object may be read twice.
    objects: BTreeMap<String, Objects>,
    /// The events from the list of all warnings.
    warnings: Objects,
}

/// A transport that records what it receives.
pub(crate) struct Recorder(kube::Client, Recording);

impl Recording {
    /// Returns the text for [`examine_saved`](crate::doctor::examine_saved). It has no Secret's
    /// data, no environment values, and no arguments of containers except the paths of plugins'
    /// sockets.
    pub fn finish(self) -> String {
        let State {
            mut facts,
            mut objects,
            warnings,
        } = std::mem::take(&mut *self.lock());
        // The list also has the warnings of other nodes' pods. A node's own pods that have one have
        // been examined, so their events were read again.
        if let Some(events) = objects.get_mut("events")
            && !matches!(facts.target, Some(Target::Node(_)))
        {
            events.extend(warnings);
        }
        facts.nodeplug_doctor_facts = FORMAT;
        facts.objects = objects
            .into_iter()
            .map(|(resource, objects)| (resource, objects.into_values().collect()))
            .collect();
        redact::redact(&mut facts);
        // Serializing keeps the order of the fields, so the file starts with its format.
        serde_json::to_string(&facts).unwrap_or_default() + "\n"
    }

    pub(crate) fn wrap(&self, client: kube::Client) -> Recorder {
        Recorder(client, self.clone())
    }

    /// Records what the API server's responses do not show. `target` is `None` for the local node.
    pub(crate) fn describe(&self, target: Option<Target>, snapshot: &Snapshot) {
        let facts = &mut self.lock().facts;
        (facts.target, facts.time) = (target, Some(snapshot.now));
        if let Scope::Pod { node, .. } | Scope::Node { node, .. } | Scope::Host { node } =
            &snapshot.scope
        {
            facts.host = node.host.as_ref().map(|host| json!(host));
        }
        if let Scope::Host { node } = &snapshot.scope {
            facts.local_node = Some(LocalNode {
                name: Some(node.name.clone()).filter(|name| !name.is_empty()),
                cluster_failure: node
                    .node
                    .as_ref()
                    .err()
                    .map(|failure| failure.reason.clone()),
            });
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn record_failure(&self, route: &Route, message: String) {
        self.lock()
            .facts
            .failures
            .insert(route.key.clone(), message);
    }

    fn record_response(&self, route: &Route, status: StatusCode, body: &[u8]) {
        let mut json: Value = serde_json::from_slice(body).unwrap_or_default();
        let is_absent_object = status == StatusCode::NOT_FOUND && route.name.is_some();
        if !status.is_success() && !is_absent_object {
            return self.record_failure(
                route,
                json["message"]
                    .as_str()
                    .map_or(status.to_string(), String::from),
            );
        }

        let state = &mut *self.lock();
        state.facts.failures.remove(&route.key);
        if route.resource == "version" {
            state.facts.server_version = serde_json::from_value::<Version>(json)
                .unwrap_or_default()
                .git_version;
        } else if let Some(key) = route.log_key() {
            state.facts.logs.extend(
                (!is_absent_object).then(|| (key, String::from_utf8_lossy(body).into_owned())),
            );
        } else {
            let objects = match (&route.name, json["items"].take()) {
                (Some(_), _) => Vec::from_iter((!is_absent_object).then_some(json)),
                (None, Value::Array(items)) => items,
                (None, _) => Vec::new(),
            };
            // The list of all warnings has many that no rule reads, such as the URL of a failing probe.
            let is_list_of_warnings = route.parameter("fieldSelector") == Some("type=Warning");
            let is_read = |object: &Value| {
                !is_list_of_warnings || SUSPICIOUS_EVENTS.iter().any(|it| object["reason"] == *it)
            };
            let mut known = state.objects.entry(route.resource.clone()).or_default();
            if is_list_of_warnings {
                known = &mut state.warnings;
            }
            for object in objects
                .into_iter()
                .filter(is_read)
                .filter_map(|object| keep_known_fields(&route.resource, object))
            {
                let text = |key: &str| {
                    object["metadata"][key]
                        .as_str()
                        .unwrap_or_default()
                        .to_owned()
                };
                known.insert((text("namespace"), text("name")), object);
            }
        }
    }
}

impl ApiClient for Recorder {
    type Body = Full<Bytes>;

    async fn send(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<Response<Self::Body>, Box<dyn Error + Send + Sync>> {
        let (Self(client, recording), route) = (self, Route::parse(request.uri()));
        // This entry remains if the request is cancelled.
        recording.record_failure(&route, "the API server did not respond in time".into());
        let receive = async {
            let (head, body) = ApiClient::send(client, request).await?.into_parts();
            Ok::<_, Box<dyn Error + Send + Sync>>((head, body.collect().await?.to_bytes()))
        };
        let (head, body) = receive
            .await
            .inspect_err(|error| recording.record_failure(&route, error.to_string()))?;
        recording.record_response(&route, head.status, &body);
        Ok(Response::from_parts(head, Full::new(body)))
    }
}

/// Drops every field that `doctor` does not read, such as a probe's headers.
fn keep_known_fields(resource: &str, object: Value) -> Option<Value> {
    fn through<T: Serialize + DeserializeOwned>(object: Value) -> Option<Value> {
        Some(json!(serde_json::from_value::<T>(object).ok()?))
    }

    match resource {
        "pods" => through::<objects::Pod>(object),
        "nodes" => through::<objects::Node>(object),
        "events" => through::<objects::Event>(object),
        "leases" => through::<objects::Lease>(object),
        "persistentvolumeclaims" => through::<objects::Claim>(object),
        "persistentvolumes" => through::<objects::PersistentVolume>(object),
        "storageclasses" => through::<objects::StorageClass>(object),
        "csidrivers" => through::<objects::CsiDriver>(object),
        "csinodes" => through::<objects::CsiNode>(object),
        "volumeattachments" => through::<objects::VolumeAttachment>(object),
        "volumesnapshots" => through::<objects::VolumeSnapshot>(object),
        "resourceclaims" => through::<objects::ResourceClaim>(object),
        "resourceslices" => through::<objects::ResourceSlice>(object),
        "deviceclasses" => through::<objects::DeviceClass>(object),
        "deployments" | "replicasets" | "statefulsets" | "jobs" => {
            through::<objects::PodOwner>(object)
        }
        // A DaemonSet is read as two types.
        "daemonsets" => {
            let owner = through::<objects::PodOwner>(object.clone())?;
            let mut daemonset = through::<objects::DaemonSet>(object)?;
            daemonset["spec"]["selector"] = owner["spec"]["selector"].clone();
            for field in [
                "currentNumberScheduled",
                "desiredNumberScheduled",
                "observedGeneration",
            ] {
                daemonset["status"][field] = owner["status"][field].clone();
            }
            Some(daemonset)
        }
        _ => Some(json!({"metadata": through::<Metadata>(object.get("metadata")?.clone())?})),
    }
}
