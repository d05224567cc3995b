//! Lists objects one page at a time, so that a whole list is never in memory.

use std::marker::PhantomData;

use http::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::client::Client;
use super::connection::parse;
use super::error::Error;
use super::paths::{encode, resource_name, with_query};

/// The same page size as kubectl's.
pub(super) const PAGE_SIZE: u32 = 500;

/// A list in progress, from [`Client::list`]. All pages show the collection as it was at the time
/// of the first page.
#[derive(Debug)]
#[must_use]
pub struct Pages<T> {
    client: Client,
    path: String,
    /// The page size, which is halved whenever a page is too large for one response.
    limit: u32,
    /// The continue token, which is empty before the first page and `None` after the last.
    continue_token: Option<String>,
    item: PhantomData<fn() -> T>,
}

#[derive(Deserialize)]
pub(super) struct Page<T> {
    pub(super) metadata: ListMeta,
    /// The API server may send `null` for an empty list.
    pub(super) items: Option<Vec<T>>,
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

impl<T: DeserializeOwned> Pages<T> {
    pub(super) fn new(client: Client, path: &str) -> Self {
        Self {
            client,
            path: path.into(),
            limit: PAGE_SIZE,
            continue_token: Some(String::new()),
            item: PhantomData,
        }
    }

    /// Returns the next page of up to 500 objects, or `None` after the last page. If the future is
    /// dropped or fails, the next call requests the same page again.
    ///
    /// # Errors
    ///
    /// Returns an error if the request fails. Its kind is
    /// [`NotFound`](super::ErrorKind::NotFound) if the API server does not serve the resource.
    pub async fn next(&mut self) -> Result<Option<Vec<T>>, Error> {
        let Some(token) = &self.continue_token else {
            return Ok(None);
        };
        let page: Page<T> = read_page(&self.client, &self.path, &mut self.limit, token)
            .await
            .map_err(|error| error.context(format!("list {}", resource_name(&self.path))))?;
        self.continue_token = Some(page.metadata.next_page).filter(|token| !token.is_empty());
        Ok(Some(page.items.unwrap_or_default()))
    }
}

/// Reads one page of the collection at `path`. An empty `token` requests the first page. `limit`
/// is halved for as long as the response is too large.
pub(super) async fn read_page<T: DeserializeOwned>(
    client: &Client,
    path: &str,
    limit: &mut u32,
    token: &str,
) -> Result<Page<T>, Error> {
    loop {
        let mut query = format!("limit={limit}");
        if !token.is_empty() {
            query += &format!("&continue={}", encode(token));
        }
        let path = with_query(path, &query);
        match client.request(Method::GET, &path, None).await {
            Err(error) if error.is_too_large && *limit > 1 => *limit /= 2,
            response => return parse(&response?),
        }
    }
}
