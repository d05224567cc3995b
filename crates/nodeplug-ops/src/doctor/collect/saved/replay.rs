//! Answers the collectors' requests from a saved file, as the API server would.

use std::error::Error;

use http::{Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Bytes;
use nodeplug_kube::ApiClient;
use serde_json::{Value, json};

use super::SavedFacts;
use super::route::Route;

pub(super) struct Replay(pub(super) SavedFacts);

impl ApiClient for Replay {
    type Body = Full<Bytes>;

    async fn send(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<Response<Self::Body>, Box<dyn Error + Send + Sync>> {
        // The client does not retry after a 403, and reports its message unchanged.
        let (status, body) = match self.answer(&Route::parse(request.uri())) {
            Ok(Some(body)) => (StatusCode::OK, body),
            Ok(None) => (StatusCode::NOT_FOUND, String::new()),
            Err(message) => (
                StatusCode::FORBIDDEN,
                json!({"message": message}).to_string(),
            ),
        };
        Ok(Response::builder().status(status).body(body.into())?)
    }
}

impl Replay {
    fn answer(&self, route: &Route) -> Result<Option<String>, &str> {
        let facts = &self.0;
        if let Some(message) = facts.failures.get(&route.key) {
            return Err(message);
        }
        if route.resource == "version" {
            return Ok(Some(
                json!({"gitVersion": facts.server_version}).to_string(),
            ));
        }
        if let Some(key) = route.log_key() {
            return Ok(facts.logs.get(&key).cloned());
        }

        let objects = facts
            .objects
            .get(&route.resource)
            .ok_or("the saved facts do not include that")?;
        let has = |object: &Value, key: &str, wanted: &Option<String>| {
            wanted
                .as_ref()
                .is_none_or(|it| object["metadata"][key] == **it)
        };
        let mut matching = objects
            .iter()
            .filter(|it| has(it, "namespace", &route.namespace) && has(it, "name", &route.name));
        if route.name.is_some() {
            return Ok(matching.next().map(Value::to_string));
        }
        let items = matching.filter(|object| {
            matches(route.parameter("labelSelector"), |key| {
                object["metadata"]["labels"][key].as_str()
            }) && matches(route.parameter("fieldSelector"), |key| {
                let field = key.split('.').fold(*object, |value, part| &value[part]);
                Some(field.as_str().unwrap_or_default())
            })
        });
        let items = Vec::from_iter(items.map(Value::to_string)).join(",");
        Ok(Some(format!(r#"{{"metadata":{{}},"items":[{items}]}}"#)))
    }
}

/// Evaluates the terms `KEY`, `KEY=VALUE` and `KEY!=VALUE`, which are all that the collectors use.
fn matches<'v>(selector: Option<&str>, value_of: impl Fn(&str) -> Option<&'v str>) -> bool {
    let mut terms = selector
        .unwrap_or_default()
        .split(',')
        .filter(|term| !term.is_empty());
    terms.all(|term| match (term.split_once("!="), term.split_once('=')) {
        (Some((key, value)), _) => value_of(key) != Some(value),
        (None, Some((key, value))) => value_of(key) == Some(value),
        (None, None) => value_of(term).is_some(),
    })
}
