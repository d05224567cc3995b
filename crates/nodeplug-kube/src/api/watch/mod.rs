//! A watch that starts again whenever it ends, within a budget.
//!
//! When etcd is restored from a backup, the cluster goes back to an older resource version. The API
//! server accepts a watch from the newer version and sends nothing on it, not even an error. So a
//! watch lists again after the server has been unavailable. A load balancer can hide such an
//! outage, so a watch that broke or stayed silent also checks the server's version first.

mod lines;
mod source;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use http::StatusCode;
use nodeplug_wire::backoff::{Backoff, jitter};
use nodeplug_wire::text::printable;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

use super::connection::Connection;
use super::throttle::Throttle;
use lines::Lines;
pub(crate) use source::Selection;
use source::{Interruption, Position, Source, parse};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// How long after its duration the server has to have ended a watch.
const END_MARGIN: Duration = Duration::from_secs(5);

/// What a watch shows. An object that a list lacks has been deleted between two watches.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Event<K> {
    ListStarted,
    Listed(K),
    ListEnded,
    /// It is new, or has been changed.
    Changed(K),
    Deleted(K),
}

/// Why a watch does not run. It is `None` at first, and again once a request has been granted.
pub(crate) type Failure = tokio::sync::watch::Sender<Option<String>>;

pub(crate) struct Watch<K> {
    source: Source,
    stage: Stage,
    /// The version that the events so far have led to.
    version: String,
    unread: VecDeque<Event<K>>,
    failure: Failure,
    backoff: Backoff,
    /// Counted apart, so that one refusal after a long outage does not cost its longest delay.
    backoff_if_forbidden: Backoff,
}

enum Stage {
    Unlisted,
    Listing {
        next_page: String,
    },
    /// Our version may be ahead of the server's.
    Unverified,
    Listed,
    Following {
        lines: Lines,
        is_silent: bool,
    },
}

/// One line of a watch.
#[derive(Deserialize)]
struct Line<T> {
    #[serde(rename = "type")]
    kind: String,
    object: T,
}

/// What is read first of a line's object, which is a Status if the line is an error.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Outline {
    metadata: Position,
    code: u16,
    message: String,
}

impl<K: DeserializeOwned + Send + 'static> Watch<K> {
    pub(super) fn new(connection: Connection, throttle: Throttle, selection: Selection) -> Self {
        Self {
            source: Source::new(connection, throttle, selection),
            stage: Stage::Unlisted,
            version: String::new(),
            unread: VecDeque::new(),
            failure: Failure::default(),
            backoff: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
            backoff_if_forbidden: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
        }
    }

    pub(crate) fn longest_retry_if_forbidden(mut self, delay: Duration) -> Self {
        self.backoff_if_forbidden = Backoff::new(FIRST_RETRY, delay);
        self
    }

    #[cfg(feature = "kube")]
    pub(crate) fn failure(&self) -> Failure {
        self.failure.clone()
    }

    /// Unlike [`next`](Self::next), a stream may be polled beside others with no delay cut short.
    #[cfg(feature = "kube")]
    pub(crate) fn into_stream(self) -> futures_util::stream::BoxStream<'static, Event<K>> {
        let next = async |mut watch: Self| Some((watch.next().await, watch));
        Box::pin(futures_util::stream::unfold(self, next))
    }

    /// Dropping the future loses no event, but cuts the delay after a failure short.
    pub(crate) async fn next(&mut self) -> Event<K> {
        loop {
            if let Some(event) = self.unread.pop_front() {
                return event;
            }
            if let Err(interruption) = self.advance().await {
                let delay = self.on_interruption(&interruption);
                sleep(jitter(delay, &mut fastrand::Rng::new())).await;
            }
        }
    }

    async fn advance(&mut self) -> Result<(), Interruption> {
        match &mut self.stage {
            Stage::Unlisted => {
                self.unread.push_back(Event::ListStarted);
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
                        collection = self.source.selection.collection,
                        "the API server has gone back to an older resource version, as it does \
                         when etcd is restored; listing again"
                    );
                    Stage::Unlisted
                } else {
                    Stage::Listed
                };
            }
            Stage::Listed => {
                let lines = self.source.changes_since(&self.version).await?;
                self.stage = Stage::Following {
                    lines,
                    is_silent: true,
                };
                self.failure.send_replace(None);
            }
            Stage::Following { lines, is_silent } => {
                let deadline = self.source.selection.duration + END_MARGIN;
                match timeout(deadline, lines.next()).await {
                    Ok(Ok(Some(line))) => {
                        *is_silent = false;
                        self.on_line(&line)?;
                    }
                    Ok(Err(reason)) => return Err(reason.into()),
                    Ok(Ok(None)) if !*is_silent => self.stage = Stage::Listed,
                    Ok(Ok(None)) | Err(_) => self.stage = Stage::Unverified,
                }
            }
        }
        Ok(())
    }

    fn on_page(&mut self, position: Position, items: Vec<K>) {
        self.unread.extend(items.into_iter().map(Event::Listed));
        if position.next_page.is_empty() {
            self.unread.push_back(Event::ListEnded);
            self.version = position.resource_version;
            self.stage = Stage::Listed;
        } else {
            let next_page = position.next_page;
            self.stage = Stage::Listing { next_page };
        }
        self.failure.send_replace(None);
        self.reset_backoff();
    }

    fn on_line(&mut self, line: &[u8]) -> Result<(), Interruption> {
        let Line { kind, object } = parse::<Line<Outline>>(line)?;
        if kind == "ERROR" {
            return Err(Interruption {
                status: StatusCode::from_u16(object.code).ok(),
                reason: printable(&object.message),
            });
        }
        // This comes first, so that an object which cannot be read is not asked for again.
        self.version = object.metadata.resource_version;

        let event = match kind.as_str() {
            "ADDED" | "MODIFIED" => Event::Changed,
            "DELETED" => Event::Deleted,
            _ => return Ok(()),
        };
        self.unread.push_back(event(parse::<Line<K>>(line)?.object));
        self.reset_backoff();
        Ok(())
    }

    fn reset_backoff(&mut self) {
        self.backoff.reset();
        self.backoff_if_forbidden.reset();
    }

    /// Gives the delay before the next request.
    fn on_interruption(&mut self, interruption: &Interruption) -> Duration {
        // A version that has expired leads to a new list, as a matter of course.
        let has_expired = interruption.status == Some(StatusCode::GONE);
        let is_server_error = interruption.status.is_some_and(|one| one.is_server_error());
        self.stage = match (&self.stage, interruption.status) {
            _ if has_expired || is_server_error => Stage::Unlisted,
            (Stage::Following { .. }, _) | (Stage::Unverified, Some(_)) => Stage::Unverified,
            (Stage::Listed, Some(_)) => Stage::Listed,
            // A list has failed, or the server could not be reached.
            _ => Stage::Unlisted,
        };

        if !has_expired {
            let kind = self.source.selection.collection.rsplit('/').next();
            let (kind, reason) = (kind.unwrap_or_default(), &interruption.reason);
            let failure = format!("cannot watch {kind}: {reason}");
            tracing::debug!("{failure}");
            self.failure.send_replace(Some(failure));
        }
        match interruption.status {
            Some(StatusCode::FORBIDDEN) => self.backoff_if_forbidden.next_delay(),
            _ => self.backoff.next_delay(),
        }
    }
}

/// Kubernetes' resource versions are decimal numbers. Other servers' may not be comparable.
fn is_older(version: &str, other: &str) -> bool {
    match (version.parse::<u128>(), other.parse::<u128>()) {
        (Ok(version), Ok(other)) => version < other,
        _ => false,
    }
}
