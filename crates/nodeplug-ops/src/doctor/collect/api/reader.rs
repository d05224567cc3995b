//! Reads objects and logs from the API server. A failed read is stored as a value and does not
//! abort the examination, so that a user with few permissions still gets the rest of the report.

use std::time::Duration;

use hyper::body::Bytes;
use k8s_openapi::jiff::Timestamp;
pub(crate) use nodeplug_kube::api::paths::encode;
use nodeplug_kube::{ApiClient, api};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout_at};

use crate::command_client;
use crate::doctor::facts::{Read, ReadFailure};
use crate::survey::Progress;

pub(crate) struct Reader<'a> {
    pub(crate) client: api::Client,
    pub(crate) progress: Progress<'a>,
    deadline: Option<Instant>,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(transport: impl ApiClient, progress: Progress<'a>) -> Self {
        Self {
            client: command_client(transport),
            progress,
            deadline: None,
        }
    }

    /// Sets one overall deadline for all later reads.
    pub(crate) fn within(mut self, time: Duration) -> Self {
        self.deadline = Some(Instant::now() + time);
        self
    }

    /// Returns the current time by the API server's clock, to within a second.
    pub(crate) fn now(&self) -> Timestamp {
        self.client.server_time()
    }

    /// Reads an object, or returns `None` if it does not exist. `what` describes it in messages.
    pub(crate) async fn get<T: DeserializeOwned>(&self, what: &str, path: &str) -> Read<Option<T>> {
        self.with_deadline(what, self.client.get(path)).await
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
        let mut pages = self.client.list::<T>(path);
        let mut objects = Vec::new();
        while let Some(page) = self.with_deadline(what, pages.next()).await? {
            (self.progress)(page.len());
            objects.extend(page);
            if !should_continue(&mut objects) {
                break;
            }
        }
        Ok(objects)
    }

    /// Reads a raw response body, such as a log. Returns `None` for "404 Not Found".
    pub(crate) async fn bytes(&self, what: &str, path: &str) -> Read<Option<Bytes>> {
        self.with_deadline(what, self.client.get_bytes(path)).await
    }

    /// Runs `request`, which reads `what`, under the reader's overall deadline if it has one.
    pub(crate) async fn with_deadline<T>(
        &self,
        what: &str,
        request: impl Future<Output = Result<T, api::Error>>,
    ) -> Read<T> {
        let result = match self.deadline {
            Some(deadline) => timeout_at(deadline, request).await,
            None => Ok(request.await),
        };
        match result {
            Ok(result) => result.map_err(|error| unread(what, error.message())),
            Err(_) => Err(unread(what, "the API server did not respond in time")),
        }
    }
}

fn unread(what: &str, reason: &str) -> ReadFailure {
    ReadFailure {
        what: what.to_owned(),
        reason: reason.to_owned(),
    }
}
