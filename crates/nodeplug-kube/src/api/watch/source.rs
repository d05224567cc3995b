//! The HTTP requests behind a watch: the pages of a list, and then the watch request itself.

use std::time::Duration;

use http::{Request, Response, StatusCode};
use nodeplug_util::budget::Budget;
use nodeplug_util::text::printable;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::time::{Instant, sleep_until, timeout};

use super::lines::Lines;
use crate::api::connection::{Body, Connection, error_message, read_body};
use crate::api::throttle::{Throttle, retry_after};

/// Matches the API server's own request timeout, so it matters only if the server is unresponsive.
pub(super) const PAGE_DEADLINE: Duration = Duration::from_secs(60);
/// Limits how often a list or a watch may start, because a proxy may close each one immediately.
const START_BUDGET: Budget = Budget::new(5, Duration::from_secs(5));

/// Selects the objects to watch.
#[derive(Debug, Clone)]
pub(crate) struct Selection {
    /// The path of the collection.
    pub(crate) collection: &'static str,
    /// The name of a single object to watch, or `None` for the whole collection.
    pub(crate) name: Option<String>,
    /// The number of objects in one page of a list. Each page is held in memory in full.
    pub(crate) page_size: u32,
    /// The `timeoutSeconds` of each watch request. A connection that has died silently is detected
    /// after this time.
    pub(crate) duration: Duration,
}

impl Selection {
    pub(crate) fn all(collection: &'static str) -> Self {
        Self {
            collection,
            name: None,
            page_size: 500,
            // Load balancers often close a connection that has been idle for 5 minutes.
            duration: Duration::from_secs(290),
        }
    }
}

/// The failure of a list or a watch.
pub(super) struct WatchError {
    /// The HTTP status, or `None` if there was no usable response.
    pub(super) status: Option<StatusCode>,
    pub(super) reason: String,
}

impl From<String> for WatchError {
    fn from(reason: String) -> Self {
        let status = None;
        Self { status, reason }
    }
}

#[derive(Deserialize)]
pub(super) struct Page<K> {
    pub(super) metadata: ListMeta,
    pub(super) items: Option<Vec<K>>,
}

/// The metadata that says where a list or a watch continues.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ListMeta {
    pub(super) resource_version: String,
    /// The continue token, which is empty on the last page.
    #[serde(rename = "continue")]
    pub(super) next_page: String,
}

pub(super) struct Source {
    connection: Connection,
    throttle: Throttle,
    pub(super) selection: Selection,
    starts: Budget,
}

impl Source {
    pub(super) fn new(connection: Connection, throttle: Throttle, selection: Selection) -> Self {
        Self {
            connection,
            throttle,
            selection,
            starts: START_BUDGET,
        }
    }

    /// Fetches one page of the list. An empty `token` requests the first page.
    pub(super) async fn page<K: DeserializeOwned>(
        &mut self,
        token: &str,
    ) -> Result<Page<K>, WatchError> {
        let mut query = format!("limit={}", self.selection.page_size);
        if token.is_empty() {
            self.wait_to_start().await;
        } else {
            query += &format!("&continue={}", encode(token));
        }
        self.list(&query).await
    }

    /// Returns the server's current resource version.
    pub(super) async fn current_version(&mut self) -> Result<String, WatchError> {
        self.wait_to_start().await;
        let page: Page<IgnoredAny> = self.list("limit=1").await?;
        Ok(page.metadata.resource_version)
    }

    async fn list<K: DeserializeOwned>(&self, query: &str) -> Result<Page<K>, WatchError> {
        self.throttle.wait().await;
        let reading = async { Ok(read_body(self.get(query).await?).await?) };
        let page = within_deadline(reading).await?;
        parse(page.body())
    }

    pub(super) async fn changes_since(&mut self, version: &str) -> Result<Lines, WatchError> {
        let query = format!(
            "watch=true&allowWatchBookmarks=true&timeoutSeconds={}&resourceVersion={}",
            self.selection.duration.as_secs(),
            encode(version)
        );
        self.wait_to_start().await;
        self.throttle.wait().await;
        let response = within_deadline(self.get(&query)).await?;
        Ok(Lines::new(response.into_body()))
    }

    async fn wait_to_start(&mut self) {
        let now = Instant::now().into_std();
        let allowed_at = self.starts.available_at(now);
        self.starts.spend(1, now);
        sleep_until(allowed_at.into()).await;
    }

    async fn get(&self, query: &str) -> Result<Response<Body>, WatchError> {
        let mut uri = format!("{}?{query}", self.selection.collection);
        if let Some(name) = &self.selection.name {
            uri += &format!("&fieldSelector=metadata.name%3D{}", encode(name));
        }
        let request = Request::get(uri).body(Vec::new());
        let request = request.map_err(|error| error.to_string())?;

        let response = self.connection.open(request).await?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        if status == StatusCode::TOO_MANY_REQUESTS {
            self.throttle.pause_for(retry_after(response.headers()));
        }
        Err(WatchError {
            status: Some(status),
            reason: error_message(status, read_body(response).await?.body()),
        })
    }
}

async fn within_deadline<T>(
    request: impl Future<Output = Result<T, WatchError>>,
) -> Result<T, WatchError> {
    match timeout(PAGE_DEADLINE, request).await {
        Ok(result) => result,
        Err(_) => Err(format!("no response within the deadline of {PAGE_DEADLINE:?}").into()),
    }
}

pub(super) fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, WatchError> {
    serde_json::from_slice(json)
        .map_err(|error| printable(&format!("the response is malformed: {error}")).into())
}

fn encode(text: &str) -> impl std::fmt::Display {
    utf8_percent_encode(text, NON_ALPHANUMERIC)
}
