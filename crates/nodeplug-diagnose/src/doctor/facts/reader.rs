//! Reads objects and logs from the API server. Whatever cannot be read is a value, not an error,
//! since a user with few rights still gets the rest of the answer.

use std::sync::OnceLock;
use std::time::Duration;

use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Bytes;
use k8s_openapi::jiff::Timestamp;
use k8s_openapi::jiff::fmt::rfc2822;
use kube::Client;
use nodeplug_kube::survey::Progress;
use nodeplug_wire::text::with_causes;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

pub(crate) use crate::error::Unread;

/// Each request in flight takes a connection of its own.
const MAX_IN_FLIGHT: usize = 16;
const MAX_ANSWER: usize = 64 << 20;
/// The same as kubectl's.
const PAGE_SIZE: usize = 500;
/// For one request, where the whole has no deadline.
const REQUEST_DEADLINE: Duration = Duration::from_secs(60);

const ESCAPED_IN_URL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');

pub(crate) type Read<T> = Result<T, Unread>;

/// A name or a selector as a part of a URL.
pub(crate) fn encode(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED_IN_URL).to_string()
}

pub(crate) struct Reader<'a> {
    pub(crate) client: Client,
    pub(crate) progress: Progress<'a>,
    deadline: Option<Instant>,
    in_flight: Semaphore,
    /// What the server's clock showed, and when. Ours may be wrong.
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

    /// Gives all that is read from here on one deadline.
    pub(crate) fn within(mut self, time: Duration) -> Self {
        self.deadline = Some(Instant::now() + time);
        self
    }

    /// The time by the API server's clock, to within a second.
    pub(crate) fn now(&self) -> Timestamp {
        match self.server_time.get() {
            Some(&(then, at)) => then.checked_add(at.elapsed()).unwrap_or(then),
            None => Timestamp::now(),
        }
    }

    /// `None` means that the object does not exist. `what` names it for the user.
    pub(crate) async fn get<T: DeserializeOwned>(&self, what: &str, path: &str) -> Read<Option<T>> {
        let Some(body) = self.bytes(what, path).await? else {
            return Ok(None);
        };
        serde_json::from_slice(&body).map_err(|error| unread(what, error))
    }

    /// `path` may have a query.
    pub(crate) async fn list<T: DeserializeOwned>(&self, what: &str, path: &str) -> Read<Vec<T>> {
        self.list_while(what, path, |_| true).await
    }

    /// Like [`list`](Self::list), but `go_on` sees the list after each page, and may thin it out.
    pub(crate) async fn list_while<T: DeserializeOwned>(
        &self,
        what: &str,
        path: &str,
        mut go_on: impl FnMut(&mut Vec<T>) -> bool,
    ) -> Read<Vec<T>> {
        let separator = if path.contains('?') { '&' } else { '?' };
        let first_page = format!("{path}{separator}limit={PAGE_SIZE}");
        let mut next_page = first_page.clone();
        let mut objects = Vec::new();
        loop {
            let Some(page) = self.get::<Page<T>>(what, &next_page).await? else {
                return Err(unread(what, "the API server does not serve these"));
            };
            let items = page.items.unwrap_or_default();
            (self.progress)(items.len());
            objects.extend(items);

            let token = page.metadata.continue_.unwrap_or_default();
            if !go_on(&mut objects) || token.is_empty() {
                return Ok(objects);
            }
            next_page = format!("{first_page}&continue={}", encode(&token));
        }
    }

    /// Any answer, such as a log. `None` stands for "404 Not Found".
    pub(crate) async fn bytes(&self, what: &str, path: &str) -> Read<Option<Bytes>> {
        self.in_time(what, async {
            // The semaphore is never closed.
            let _slot = self.in_flight.acquire().await;
            self.exchange(path).await
        })
        .await
    }

    /// Waits for any work that reads `what`, for as long as there is time.
    pub(crate) async fn in_time<T>(
        &self,
        what: &str,
        work: impl Future<Output = Result<T, String>>,
    ) -> Read<T> {
        let deadline = self.deadline.unwrap_or(Instant::now() + REQUEST_DEADLINE);
        match timeout_at(deadline, work).await {
            Ok(result) => result.map_err(|reason| unread(what, reason)),
            Err(_) => Err(unread(what, "the API server gave no answer in time")),
        }
    }

    async fn exchange(&self, path: &str) -> Result<Option<Bytes>, String> {
        let request = Request::get(path).body(Vec::new().into());
        let request = request.map_err(|error| with_causes(&error))?;
        let response = self.client.send(request).await;
        let (head, body) = response.map_err(|error| with_causes(&error))?.into_parts();
        self.note_time(&head.headers);

        let body = Limited::new(body, MAX_ANSWER).collect().await;
        let body = body.map_err(|error| with_causes(&*error))?.to_bytes();
        match head.status {
            status if status.is_success() => Ok(Some(body)),
            StatusCode::NOT_FOUND => Ok(None),
            status => {
                // A proxy answers in plain text.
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

fn unread(what: &str, reason: impl ToString) -> Unread {
    Unread {
        what: what.to_owned(),
        reason: reason.to_string(),
    }
}
