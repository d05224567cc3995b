//! Lists objects one page at a time, so that a whole list is never in memory.

use kube::Client;
use kube::api::ListParams;
use kube::core::{ListMeta, Request};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::cluster::{Error, request};

/// The same page size as kubectl's.
const PAGE_SIZE: u32 = 500;

/// A callback that receives the number of objects in each page.
pub type Progress<'a> = &'a (dyn Fn(usize) + Sync);

/// A list request across all namespaces.
pub(super) struct List {
    /// The path of the API group and version.
    api: &'static str,
    resource: &'static str,
    field_selector: Option<String>,
}

impl List {
    fn new(api: &'static str, resource: &'static str) -> Self {
        Self {
            api,
            resource,
            field_selector: None,
        }
    }

    pub(super) fn nodes() -> Self {
        Self::new("/api/v1", "nodes")
    }

    pub(super) fn storage_classes() -> Self {
        Self::new("/apis/storage.k8s.io/v1", "storageclasses")
    }

    pub(super) fn csinodes() -> Self {
        Self::new("/apis/storage.k8s.io/v1", "csinodes")
    }

    pub(super) fn persistent_volumes() -> Self {
        Self::new("/api/v1", "persistentvolumes")
    }

    /// Lists the pods that are scheduled to a node and have not terminated.
    pub(super) fn scheduled_pods() -> Self {
        Self::live_pods("spec.nodeName!=")
    }

    /// Lists the pods that are on `node` and have not terminated.
    pub(super) fn pods_on(node: &str) -> Self {
        Self::live_pods(&format!("spec.nodeName={node}"))
    }

    fn live_pods(node_selector: &str) -> Self {
        let selector = format!("{node_selector},status.phase!=Succeeded,status.phase!=Failed");
        Self {
            field_selector: Some(selector),
            ..Self::new("/api/v1", "pods")
        }
    }

    /// Reads all pages, and passes each object to `visit`.
    pub(super) async fn for_each<T: DeserializeOwned>(
        self,
        client: &Client,
        progress: Progress<'_>,
        mut visit: impl FnMut(T),
    ) -> Result<(), Error> {
        let purpose = format!("list {}", self.resource);
        let mut params = ListParams::default().limit(PAGE_SIZE);
        params.field_selector = self.field_selector.clone();

        loop {
            let page: Page<T> = request(&purpose, self.read_page(client, &params)).await?;
            let objects = page.items.unwrap_or_default();
            progress(objects.len());
            for object in objects {
                visit(object);
            }

            match page.metadata.continue_ {
                Some(token) if !token.is_empty() => params.continue_token = Some(token),
                _ => return Ok(()),
            }
        }
    }

    async fn read_page<T: DeserializeOwned>(
        &self,
        client: &Client,
        params: &ListParams,
    ) -> kube::Result<Page<T>> {
        let builder = Request::new(format!("{}/{}", self.api, self.resource));
        let http_request = builder.list(params).map_err(kube::Error::BuildRequest)?;
        client.request(http_request).await
    }
}

#[derive(Deserialize)]
struct Page<T> {
    /// The API server may send `null` for an empty list.
    items: Option<Vec<T>>,
    metadata: ListMeta,
}
