//! The HTTP requests behind a watch: the pages of a list, and then the watch request itself.

use std::time::Duration;

use nodeplug_util::clock;
use nodeplug_util::token_bucket::TokenBucket;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::time::sleep_until;

use crate::api::client::Client;
use crate::api::connection::{Lines, read_lines};
use crate::api::error::Error;
use crate::api::list::{PAGE_SIZE, Page, read_page};
use crate::api::paths::{encode, with_field_selector, with_query};
use crate::api::throttle::LONGEST_DELAY;

/// The deadline for one page. It equals the API server's own request timeout, so it takes effect
/// only if the server is unresponsive.
pub(super) const PAGE_DEADLINE: Duration = Duration::from_secs(60);
/// Limits how often a list or a watch may start, because a proxy may close each one immediately.
const START_BUDGET: TokenBucket = TokenBucket::new(5, Duration::from_secs(5));

/// Selects the objects to watch, for [`Client::watch`].
#[derive(Debug, Clone)]
#[must_use]
pub struct Selection {
    /// The path of the collection, with the field selector if there is one.
    pub(super) path: String,
    page_size: u32,
    pub(super) watch_timeout: Duration,
}

impl Selection {
    /// Selects all objects of a collection.
    pub fn all(collection: &str) -> Self {
        Self {
            path: collection.into(),
            page_size: PAGE_SIZE,
            watch_timeout: Duration::from_secs(290),
        }
    }

    /// Selects the one object of a collection that has this name.
    pub fn named(collection: &str, name: &str) -> Self {
        Self::all(&with_field_selector(
            collection,
            &format!("metadata.name={name}"),
        ))
    }

    /// Sets the number of objects in one page of a list. Each page is held in memory in full. The
    /// default is 500.
    pub fn page_size(mut self, objects: u32) -> Self {
        self.page_size = objects;
        self
    }

    /// Sets the `timeoutSeconds` of each watch request. A connection that has died silently is
    /// detected after this time. The default is 290 s, because load balancers often close a
    /// connection that has been idle for 5 minutes.
    pub fn watch_timeout(mut self, duration: Duration) -> Self {
        self.watch_timeout = duration.min(LONGEST_DELAY);
        self
    }
}

/// Sends the list and watch requests for one [`Selection`], at a limited rate.
pub(super) struct Source {
    client: Client,
    pub(super) selection: Selection,
    start_budget: TokenBucket,
}

impl Source {
    pub(super) fn new(client: Client, selection: Selection) -> Self {
        Self {
            client: client.deadline(PAGE_DEADLINE),
            selection,
            start_budget: START_BUDGET,
        }
    }

    /// Fetches one page of the list. `token` is the `continue` token of the previous page, or is
    /// empty for the first page.
    pub(super) async fn fetch_page<K: DeserializeOwned>(
        &mut self,
        token: &str,
    ) -> Result<Page<K>, Error> {
        if token.is_empty() {
            self.wait_for_start_budget().await;
        }
        self.list(self.selection.page_size, token).await
    }

    /// Returns the server's current resource version.
    pub(super) async fn fetch_current_version(&mut self) -> Result<String, Error> {
        self.wait_for_start_budget().await;
        let page: Page<IgnoredAny> = self.list(1, "").await?;
        Ok(page.metadata.resource_version)
    }

    async fn list<K: DeserializeOwned>(
        &self,
        mut limit: u32,
        token: &str,
    ) -> Result<Page<K>, Error> {
        self.client.throttle().wait().await;
        read_page(&self.client, &self.selection.path, &mut limit, token).await
    }

    pub(super) async fn open_watch(&mut self, version: &str) -> Result<Lines, Error> {
        let query = format!(
            "watch=true&allowWatchBookmarks=true&timeoutSeconds={}&resourceVersion={}",
            self.selection.watch_timeout.as_secs(),
            encode(version)
        );
        let path = with_query(&self.selection.path, &query);
        self.wait_for_start_budget().await;
        self.client.throttle().wait().await;
        Ok(read_lines(self.client.open_stream(&path).await?))
    }

    async fn wait_for_start_budget(&mut self) {
        let now = clock::now();
        let allowed_at = self.start_budget.available_at(now);
        self.start_budget.spend(1, now);
        sleep_until(allowed_at.into()).await;
    }
}
