//! A minimal in-memory API server. It stores objects by their paths, and applies patches.

use std::collections::BTreeMap;
use std::error::Error;
use std::future::pending;
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::Bytes;
use http::{Method, Request, Response};
use http_body_util::Full;
use nodeplug_kube::ApiClient;
use serde_json::{Value, json};

#[derive(Clone, Default)]
pub(crate) struct ApiServer(Arc<Mutex<State>>);

#[derive(Default)]
pub(crate) struct State {
    pub(crate) objects: BTreeMap<String, Value>,
    pub(crate) is_down: bool,
    /// Requests for paths that contain this text never get a response.
    pub(crate) hangs_on: Option<&'static str>,
    /// The next request for a path that contains this text gets a 429 response.
    pub(crate) throttles_once: Option<&'static str>,
    /// Requests for paths that contain this text get a 403 response.
    pub(crate) forbids: Option<&'static str>,
    /// The path of each request so far.
    pub(crate) requested_paths: Vec<String>,
    issued_token_count: usize,
}

impl ApiServer {
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Creates an object, or merges `patch` into an existing one.
    pub(crate) fn create_or_patch(&self, path: &str, patch: Value) {
        self.state().merge(path, &patch);
    }

    /// Returns each Event as `KIND REASON: MESSAGE`, where `KIND` is that of its object.
    pub(crate) fn events(&self) -> Vec<String> {
        let objects = &self.state().objects;
        let events = objects.values().filter(|object| object["kind"] == "Event");
        let describe = |event: &Value| {
            format!(
                "{} {}: {}",
                event["involvedObject"]["kind"].as_str().unwrap(),
                event["reason"].as_str().unwrap(),
                event["message"].as_str().unwrap()
            )
        };
        events.map(describe).collect()
    }

    /// Waits for an Event whose description in [`events`](Self::events) contains each of `parts`.
    pub(crate) async fn wait_for_event(&self, parts: &[&str]) {
        let exists = || {
            self.events()
                .iter()
                .any(|event| parts.iter().all(|part| event.contains(part)))
        };
        nodeplug_testkit::eventually_async(&format!("an Event has {parts:?}"), exists).await;
    }

    /// Returns the number of requests so far for paths that contain `text`.
    pub(crate) fn count_requests(&self, text: &str) -> usize {
        let requested = &self.state().requested_paths;
        requested.iter().filter(|path| path.contains(text)).count()
    }
}

impl State {
    fn merge(&mut self, path: &str, patch: &Value) -> Value {
        let name = path.rsplit('/').next().unwrap();
        let new_object = || json!({"metadata": {"name": name, "uid": format!("uid-{name}")}});
        let object = self
            .objects
            .entry(path.to_owned())
            .or_insert_with(new_object);
        json_patch::merge(object, patch);
        object["metadata"]["resourceVersion"] = fastrand::u64(..).to_string().into();
        object.clone()
    }

    fn handle_request(&mut self, method: &Method, path: &str, body: &Value) -> Option<Value> {
        match *method {
            Method::GET => self.objects.get(path).cloned(),
            Method::POST if path.ends_with("/token") => {
                self.issued_token_count += 1;
                let status = json!({"token": format!("token-number-{}", self.issued_token_count)});
                Some(json!({"metadata": {}, "status": status}))
            }
            Method::POST => {
                let name = body["metadata"]["name"].as_str()?;
                Some(self.merge(&format!("{path}/{name}"), body))
            }
            _ if body.is_array() => {
                let path = path.trim_end_matches("/status");
                let patch: json_patch::Patch = serde_json::from_value(body.clone()).unwrap();
                json_patch::patch(self.objects.get_mut(path)?, &patch).unwrap();
                Some(self.merge(path, &json!({})))
            }
            _ => Some(self.merge(path.trim_end_matches("/status"), body)),
        }
    }
}

impl ApiClient for ApiServer {
    type Body = Full<Bytes>;

    async fn send(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<Response<Self::Body>, Box<dyn Error + Send + Sync>> {
        let path = request.uri().path();
        self.state().requested_paths.push(path.to_owned());
        let path_contains = |text: &str| path.contains(text);
        if self.state().hangs_on.is_some_and(path_contains) {
            return pending().await;
        }

        let mut state = self.state();
        if state.is_down {
            return Err("connection refused".into());
        }
        if state
            .throttles_once
            .take_if(|text| path_contains(text))
            .is_some()
        {
            return Ok(Response::builder().status(429).body(Full::default())?);
        }
        if state.forbids.is_some_and(path_contains) {
            return Ok(Response::builder().status(403).body(Full::default())?);
        }
        let body = serde_json::from_slice(request.body()).unwrap_or_default();
        Ok(match state.handle_request(request.method(), path, &body) {
            Some(object) => Response::new(object.to_string().into()),
            None => Response::builder().status(404).body(Full::default())?,
        })
    }
}
