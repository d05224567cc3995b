//! A list-and-watch loop that restarts whenever it ends, at a limited rate.
//!
//! When etcd is restored from a backup, the cluster returns to an older resource version. The API
//! server still accepts a watch from a version that was issued before the restore, but sends
//! nothing on that watch, not even an error. A watch therefore lists again whenever the server has
//! been unavailable. A load balancer can hide the outage, so a watch that failed or received no
//! event also checks the server's current resource version before it resumes.

mod cache;
mod source;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use http::StatusCode;
use nodeplug_util::backoff::{Backoff, jitter};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::client::Client;
use super::connection::{Lines, parse};
use super::error::Error;
use super::list::ListMeta;
use super::paths::resource_name;
pub use cache::Cache;
pub use source::Selection;
use source::Source;

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(10);
/// How long to wait past a watch's `timeoutSeconds` before treating the connection as dead.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(5);

/// An event of a [`Watch`]. A known object that is missing from a new list was deleted between two
/// watch requests.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event<K> {
    /// A new list of all objects begins. If the list fails, the watch sends another `ListStarted`
    /// without a `ListEnded` in between.
    ListStarted,
    /// The current list contains this object.
    Listed(K),
    /// The current list is complete.
    ListEnded,
    /// The object was added or modified.
    Changed(K),
    /// The object was deleted.
    Deleted(K),
}

impl<K> Event<K> {
    /// Converts the event's object, if it has one.
    pub fn map<T>(self, convert: impl FnOnce(K) -> T) -> Event<T> {
        match self {
            Self::ListStarted => Event::ListStarted,
            Self::Listed(object) => Event::Listed(convert(object)),
            Self::ListEnded => Event::ListEnded,
            Self::Changed(object) => Event::Changed(convert(object)),
            Self::Deleted(object) => Event::Deleted(convert(object)),
        }
    }
}

/// Lists objects and then reports their changes. Created by [`Client::watch`]. A watch never ends.
/// It retries every error with a back-off, and reports the error through
/// [`failure`](Self::failure).
#[must_use]
pub struct Watch<K> {
    source: Source,
    state: State,
    /// The resource version of the latest list or event, from which the watch resumes.
    resource_version: String,
    pending_events: VecDeque<Event<K>>,
    failure: watch::Sender<Option<Error>>,
    backoff: Backoff,
    /// A separate back-off for 403 responses, so that a single 403 after a long outage does not
    /// start at the longest delay.
    backoff_if_forbidden: Backoff,
}

enum State {
    NeedsList,
    Listing {
        next_page: String,
    },
    /// If etcd has been restored, the watch's resource version may be ahead of the server's. The
    /// two versions must be compared before the watch resumes.
    NeedsVersionCheck,
    ReadyToWatch,
    Watching {
        lines: Lines,
        /// Whether this watch request has received no line yet.
        is_silent: bool,
    },
}

/// One line of a watch response.
#[derive(Deserialize)]
struct WatchLine<T> {
    #[serde(rename = "type")]
    kind: String,
    object: T,
}

/// The fields of an event's object that are parsed first. In an `ERROR` event the object is a
/// Status, which has `code` and `message`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ObjectHeader {
    metadata: ListMeta,
    code: u16,
    message: String,
}

impl<K: DeserializeOwned + Send + 'static> Watch<K> {
    pub(super) fn new(client: Client, selection: Selection) -> Self {
        Self {
            source: Source::new(client, selection),
            state: State::NeedsList,
            resource_version: String::new(),
            pending_events: VecDeque::new(),
            failure: watch::Sender::default(),
            backoff: Backoff::new(FIRST_RETRY_DELAY, LONGEST_RETRY_DELAY),
            backoff_if_forbidden: Backoff::new(FIRST_RETRY_DELAY, LONGEST_RETRY_DELAY),
        }
    }

    pub(crate) fn longest_retry_delay_if_forbidden(mut self, delay: Duration) -> Self {
        self.backoff_if_forbidden = Backoff::new(FIRST_RETRY_DELAY, delay);
        self
    }

    /// Returns a receiver of the error that currently keeps the watch from running. Its value is
    /// `None` at first, and again after each successful list page or watch request.
    pub fn failure(&self) -> watch::Receiver<Option<Error>> {
        self.failure.subscribe()
    }

    /// Converts the watch into a stream. Unlike [`next`](Self::next), the stream can be polled in a
    /// `select!` without cutting a retry delay short.
    pub fn into_stream(self) -> impl Stream<Item = Event<K>> + Send + Unpin {
        let next = async |mut watch: Self| Some((watch.next().await, watch));
        futures_util::stream::unfold(self, next).boxed()
    }

    /// Returns the next event. Dropping the future loses no event, but cuts a retry delay short.
    pub async fn next(&mut self) -> Event<K> {
        loop {
            if let Some(event) = self.pending_events.pop_front() {
                return event;
            }
            if let Err(error) = self.advance().await {
                let delay = self.handle_error(error);
                sleep(jitter(delay, &mut fastrand::Rng::new())).await;
            }
        }
    }

    async fn advance(&mut self) -> Result<(), Error> {
        match &mut self.state {
            State::NeedsList => {
                self.pending_events.push_back(Event::ListStarted);
                let next_page = String::new();
                self.state = State::Listing { next_page };
            }
            State::Listing { next_page } => {
                let page = self.source.fetch_page(next_page).await?;
                self.handle_page(page.metadata, page.items.unwrap_or_default());
            }
            State::NeedsVersionCheck => {
                let current = self.source.fetch_current_version().await?;
                self.state = if is_older(&current, &self.resource_version) {
                    tracing::warn!(
                        collection = self.source.selection.path,
                        "the API server has returned to an older resource version, as happens \
                         when etcd is restored; listing again"
                    );
                    State::NeedsList
                } else {
                    State::ReadyToWatch
                };
            }
            State::ReadyToWatch => {
                let lines = self.source.open_watch(&self.resource_version).await?;
                self.state = State::Watching {
                    lines,
                    is_silent: true,
                };
                self.failure.send_replace(None);
            }
            State::Watching { lines, is_silent } => {
                let deadline = self.source.selection.watch_timeout + TIMEOUT_MARGIN;
                match timeout(deadline, lines.next()).await {
                    Ok(Some(Ok(line))) => {
                        *is_silent = false;
                        self.handle_line(line.as_bytes())?;
                    }
                    Ok(Some(Err(error))) => return Err(error),
                    Ok(None) if !*is_silent => self.state = State::ReadyToWatch,
                    Ok(None) | Err(_) => self.state = State::NeedsVersionCheck,
                }
            }
        }
        Ok(())
    }

    fn handle_page(&mut self, metadata: ListMeta, items: Vec<K>) {
        self.pending_events
            .extend(items.into_iter().map(Event::Listed));
        if metadata.next_page.is_empty() {
            self.pending_events.push_back(Event::ListEnded);
            self.resource_version = metadata.resource_version;
            self.state = State::ReadyToWatch;
        } else {
            let next_page = metadata.next_page;
            self.state = State::Listing { next_page };
        }
        self.failure.send_replace(None);
        self.reset_backoff();
    }

    fn handle_line(&mut self, line: &[u8]) -> Result<(), Error> {
        let WatchLine { kind, object } = parse::<WatchLine<ObjectHeader>>(line)?;
        if kind == "ERROR" {
            return Err(match StatusCode::from_u16(object.code) {
                Ok(status) => Error::from_status(status, &object.message),
                Err(_) => Error::unavailable(object.message),
            });
        }
        // Advance the resource version before parsing the object. If parsing fails, the watch then
        // resumes after this event instead of receiving it again.
        self.resource_version = object.metadata.resource_version;

        let make_event = match kind.as_str() {
            "ADDED" | "MODIFIED" => Event::Changed,
            "DELETED" => Event::Deleted,
            _ => return Ok(()),
        };
        self.pending_events
            .push_back(make_event(parse::<WatchLine<K>>(line)?.object));
        self.reset_backoff();
        Ok(())
    }

    fn reset_backoff(&mut self) {
        self.backoff.reset();
        self.backoff_if_forbidden.reset();
    }

    /// Chooses the state to resume from, and returns the delay before the next request.
    fn handle_error(&mut self, error: Error) -> Duration {
        let status = error.status();
        // An expired resource version (410 Gone) is routine. It causes a new list and is not
        // reported.
        let has_expired = status == Some(StatusCode::GONE);
        let is_server_error = status.is_some_and(|status| status.is_server_error());
        self.state = match (&self.state, status) {
            _ if has_expired || is_server_error => State::NeedsList,
            (State::Watching { .. }, _) | (State::NeedsVersionCheck, Some(_)) => {
                State::NeedsVersionCheck
            }
            (State::ReadyToWatch, Some(_)) => State::ReadyToWatch,
            // A list has failed, or the server could not be reached.
            _ => State::NeedsList,
        };

        if !has_expired {
            let resource = resource_name(&self.source.selection.path);
            let failure = error.context(format!("watch {resource}"));
            tracing::debug!("{failure}");
            self.failure.send_replace(Some(failure));
        }
        match status {
            Some(StatusCode::FORBIDDEN) => self.backoff_if_forbidden.next_delay(),
            _ => self.backoff.next_delay(),
        }
    }
}

impl<K> fmt::Debug for Watch<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch")
            .field("selection", &self.source.selection)
            .finish_non_exhaustive()
    }
}

/// Returns whether the resource version `version` is older than `other`. Kubernetes uses decimal
/// numbers. Other servers may use versions that cannot be compared, and then this returns `false`.
fn is_older(version: &str, other: &str) -> bool {
    match (version.parse::<u128>(), other.parse::<u128>()) {
        (Ok(version), Ok(other)) => version < other,
        _ => false,
    }
}
