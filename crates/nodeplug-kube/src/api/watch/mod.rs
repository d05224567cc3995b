//! A list-and-watch loop that restarts whenever it ends, at a limited rate.
//!
//! When etcd is restored from a backup, the cluster returns to an older resource version. The API
//! server accepts a watch from the newer version, but sends nothing on it, not even an error. A
//! watch therefore lists again after the server has been unavailable. A load balancer can hide such
//! an outage, so a watch that failed or received no event also checks the server's current resource
//! version before it resumes.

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
use super::paths::resource_of;
pub use cache::Cache;
pub use source::Selection;
use source::Source;

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// How long to wait past a watch's `timeoutSeconds` before treating the connection as dead.
const END_MARGIN: Duration = Duration::from_secs(5);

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
    stage: Stage,
    /// The resource version of the latest list or event, from which the watch resumes.
    version: String,
    pending_events: VecDeque<Event<K>>,
    failure: watch::Sender<Option<Error>>,
    backoff: Backoff,
    /// A separate back-off for 403 responses, so that a single 403 after a long outage does not
    /// start at the longest delay.
    backoff_if_forbidden: Backoff,
}

enum Stage {
    Unlisted,
    Listing {
        next_page: String,
    },
    /// Our resource version may be ahead of the server's, and must be checked before resuming.
    Unverified,
    Listed,
    Watching {
        lines: Lines,
        is_silent: bool,
    },
}

/// One line of a watch response.
#[derive(Deserialize)]
struct Line<T> {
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
            stage: Stage::Unlisted,
            version: String::new(),
            pending_events: VecDeque::new(),
            failure: watch::Sender::default(),
            backoff: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
            backoff_if_forbidden: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
        }
    }

    pub(crate) fn longest_retry_if_forbidden(mut self, delay: Duration) -> Self {
        self.backoff_if_forbidden = Backoff::new(FIRST_RETRY, delay);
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
                let delay = self.on_error(error);
                sleep(jitter(delay, &mut fastrand::Rng::new())).await;
            }
        }
    }

    async fn advance(&mut self) -> Result<(), Error> {
        match &mut self.stage {
            Stage::Unlisted => {
                self.pending_events.push_back(Event::ListStarted);
                let next_page = String::new();
                self.stage = Stage::Listing { next_page };
            }
            Stage::Listing { next_page } => {
                let page = self.source.page(next_page).await?;
                self.on_page(page.metadata, page.items.unwrap_or_default());
            }
            Stage::Unverified => {
                let current = self.source.current_version().await?;
                self.stage = if is_older(&current, &self.version) {
                    tracing::warn!(
                        collection = self.source.selection.path,
                        "the API server has returned to an older resource version, as happens \
                         when etcd is restored; listing again"
                    );
                    Stage::Unlisted
                } else {
                    Stage::Listed
                };
            }
            Stage::Listed => {
                let lines = self.source.changes_since(&self.version).await?;
                self.stage = Stage::Watching {
                    lines,
                    is_silent: true,
                };
                self.failure.send_replace(None);
            }
            Stage::Watching { lines, is_silent } => {
                let deadline = self.source.selection.duration + END_MARGIN;
                match timeout(deadline, lines.next()).await {
                    Ok(Some(Ok(line))) => {
                        *is_silent = false;
                        self.on_line(line.as_bytes())?;
                    }
                    Ok(Some(Err(error))) => return Err(error),
                    Ok(None) if !*is_silent => self.stage = Stage::Listed,
                    Ok(None) | Err(_) => self.stage = Stage::Unverified,
                }
            }
        }
        Ok(())
    }

    fn on_page(&mut self, metadata: ListMeta, items: Vec<K>) {
        self.pending_events
            .extend(items.into_iter().map(Event::Listed));
        if metadata.next_page.is_empty() {
            self.pending_events.push_back(Event::ListEnded);
            self.version = metadata.resource_version;
            self.stage = Stage::Listed;
        } else {
            let next_page = metadata.next_page;
            self.stage = Stage::Listing { next_page };
        }
        self.failure.send_replace(None);
        self.reset_backoff();
    }

    fn on_line(&mut self, line: &[u8]) -> Result<(), Error> {
        let Line { kind, object } = parse::<Line<ObjectHeader>>(line)?;
        if kind == "ERROR" {
            return Err(match StatusCode::from_u16(object.code) {
                Ok(status) => Error::from_status(status, &object.message),
                Err(_) => Error::unavailable(object.message),
            });
        }
        // Advance the version first, so that an object which cannot be parsed is not fetched again.
        self.version = object.metadata.resource_version;

        let event = match kind.as_str() {
            "ADDED" | "MODIFIED" => Event::Changed,
            "DELETED" => Event::Deleted,
            _ => return Ok(()),
        };
        self.pending_events
            .push_back(event(parse::<Line<K>>(line)?.object));
        self.reset_backoff();
        Ok(())
    }

    fn reset_backoff(&mut self) {
        self.backoff.reset();
        self.backoff_if_forbidden.reset();
    }

    /// Chooses the stage to resume from, and returns the delay before the next request.
    fn on_error(&mut self, error: Error) -> Duration {
        let status = error.status();
        // An expired resource version (410 Gone) is routine. It causes a new list and is not
        // reported.
        let has_expired = status == Some(StatusCode::GONE);
        let is_server_error = status.is_some_and(|status| status.is_server_error());
        self.stage = match (&self.stage, status) {
            _ if has_expired || is_server_error => Stage::Unlisted,
            (Stage::Watching { .. }, _) | (Stage::Unverified, Some(_)) => Stage::Unverified,
            (Stage::Listed, Some(_)) => Stage::Listed,
            // A list has failed, or the server could not be reached.
            _ => Stage::Unlisted,
        };

        if !has_expired {
            let resource = resource_of(&self.source.selection.path);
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

/// Compares two resource versions. Kubernetes uses decimal numbers. Other servers may use versions
/// that cannot be compared, in which case this returns `false`.
fn is_older(version: &str, other: &str) -> bool {
    match (version.parse::<u128>(), other.parse::<u128>()) {
        (Ok(version), Ok(other)) => version < other,
        _ => false,
    }
}
