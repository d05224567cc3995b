//! Reads objects and logs from the API server. A failed read is stored as a value and does not
//! abort the examination, so that a user with few permissions still gets the rest of the report.

use std::sync::OnceLock;
use std::time::Duration;

use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Bytes;
use k8s_openapi::jiff::Timestamp;
use k8s_openapi::jiff::fmt::rfc2822;
use kube::Client;
use nodeplug_kube::survey::Progress;
use nodeplug_util::text::with_causes;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

pub(crate) use crate::doctor::error::ReadFailure;

/// Each request in flight takes a connection of its own.
const MAX_IN_FLIGHT: usize = 16;
const MAX_RESPONSE_BYTES: usize = 64 << 20;
/// The page size that kubectl uses.
const PAGE_SIZE: usize = 500;
/// The deadline for one request, when the reader has no overall deadline.
const REQUEST_DEADLINE: Duration = Duration::from_secs(60);

const ESCAPED_IN_URL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');

pub(crate) type Read<T> = Result<T, ReadFailure>;

/// Percent-encodes a name or a selector for use in a URL.
pub(crate) fn encode(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED_IN_URL).to_string()
}

pub(crate) struct Reader<'a> {
    pub(crate) client: Client,
    pub(crate) progress: Progress<'a>,
    deadline: Option<Instant>,
    in_flight: Semaphore,
    /// The time that the server reported, and when we received it. The local clock may be wrong.
    server_time: OnceLock<(Timestamp, Instant)>,
}

#[derive(Deserialize)]
struct Page<T> {
    items: Option<Vec<T>>,
    metadata: kube::core::ListMeta,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(client: Client, progress: Progress<'a>) -> Self {
        Self {
            client,
            progress,
            deadline: None,
            in_flight: Semaphore::new(MAX_IN_FLIGHT),
            server_time: OnceLock::new(),
        }
    }

    /// Sets one overall deadline for all later reads.
    pub(crate) fn within(mut self, time: Duration) -> Self {
        self.deadline = Some(Instant::now() + time);
        self
    }

    /// Returns the current time by the API server's clock, to within a second.
    pub(crate) fn now(&self) -> Timestamp {
        match self.server_time.get() {
            Some(&(then, at)) => then.checked_add(at.elapsed()).unwrap_or(then),
            None => Timestamp::now(),
        }
    }

    /// Reads an object, or returns `None` if it does not exist. `what` describes it in messages.
    pub(crate) async fn get<T: DeserializeOwned>(&self, what: &str, path: &str) -> Read<Option<T>> {
        let Some(body) = self.bytes(what, path).await? else {
            return Ok(None);
        };
        serde_json::from_slice(&body).map_err(|error| unread(what, error))
    }

    /// Reads all pages of a list. `path` may include a query.
    pub(crate) async fn list<T: DeserializeOwned>(&self, what: &str, path: &str) -> Read<Vec<T>> {
        self.list_while(what, path, |_| true).await
    }

    /// Like [`list`](Self::list), but calls `should_continue` with the objects so far after each
    /// page. The callback may remove objects, and stops the listing by returning `false`.
    pub(crate) async fn list_while<T: DeserializeOwned>(
        &self,
        what: &str,
        path: &str,
        mut should_continue: impl FnMut(&mut Vec<T>) -> bool,
    ) -> Read<Vec<T>> {
        let separator = if path.contains('?') { '&' } else { '?' };
        let first_page = format!("{path}{separator}limit={PAGE_SIZE}");
        let mut next_page = first_page.clone();
        let mut objects = Vec::new();
        loop {
            let Some(page) = self.get::<Page<T>>(what, &next_page).await? else {
                return Err(unread(what, "the API server does not serve this resource"));
            };
            let items = page.items.unwrap_or_default();
            (self.progress)(items.len());
            objects.extend(items);

            let token = page.metadata.continue_.unwrap_or_default();
            if !should_continue(&mut objects) || token.is_empty() {
                return Ok(objects);
            }
            next_page = format!("{first_page}&continue={}", encode(&token));
        }
    }

    /// Reads a raw response body, such as a log. Returns `None` for "404 Not Found".
    pub(crate) async fn bytes(&self, what: &str, path: &str) -> Read<Option<Bytes>> {
        self.with_deadline(what, async {
            // The semaphore is never closed.
            let _slot = self.in_flight.acquire().await;
            self.exchange(path).await
        })
        .await
    }

    /// Runs `work`, which reads `what`, under the reader's deadline.
    pub(crate) async fn with_deadline<T>(
        &self,
        what: &str,
        work: impl Future<Output = Result<T, String>>,
    ) -> Read<T> {
        let deadline = self.deadline.unwrap_or(Instant::now() + REQUEST_DEADLINE);
        match timeout_at(deadline, work).await {
            Ok(result) => result.map_err(|reason| unread(what, reason)),
            Err(_) => Err(unread(what, "the API server did not respond in time")),
        }
    }

    async fn exchange(&self, path: &str) -> Result<Option<Bytes>, String> {
        let request = Request::get(path).body(Vec::new().into());
        let request = request.map_err(|error| with_causes(&error))?;
        let response = self.client.send(request).await;
        let (head, body) = response.map_err(|error| with_causes(&error))?.into_parts();
        self.note_time(&head.headers);

        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await;
        let body = body.map_err(|error| with_causes(&*error))?.to_bytes();
        match head.status {
            status if status.is_success() => Ok(Some(body)),
            StatusCode::NOT_FOUND => Ok(None),
            status => {
                // An error from a proxy is plain text, and not a Status object.
                let refusal: Value = serde_json::from_slice(&body).unwrap_or_default();
                Err(refusal["message"]
                    .as_str()
                    .map_or(status.to_string(), String::from))
            }
        }
    }

    fn note_time(&self, headers: &http::HeaderMap) {
        if let Some(date) = headers.get(header::DATE)
            && let Ok(time) = rfc2822::DateTimeParser::new().parse_timestamp(date)
        {
            self.server_time.get_or_init(|| (time, Instant::now()));
        }
    }
}

fn unread(what: &str, reason: impl ToString) -> ReadFailure {
    ReadFailure {
        what: what.to_owned(),
        reason: reason.to_string(),
    }
}
