//! Collects the drivers that a cluster's nodes have and the volumes that its pods use.
//!
//! [`Survey::collect`] reads the whole cluster, and [`list_volume_uses_on_node`] reads the pods of
//! one node. A cluster may have a hundred thousand pods, so lists are paginated and only a few
//! fields of each object are kept.

mod one_node;
mod pod_volume;
mod volume;
mod whole_cluster;

use nodeplug_kube::api::{Client, Error, paths};
use serde::de::DeserializeOwned;

pub use one_node::list_volume_uses_on_node;
pub(crate) use one_node::read_volume_uses_of;
pub use volume::{Source, VolumeUse};
pub use whole_cluster::{Node, Survey, list_csinodes, list_provisioners};
pub(crate) use whole_cluster::{PersistentVolumes, PodVolumes, Volumes};

/// A callback that receives the number of objects in each page.
pub type Progress<'a> = &'a (dyn Fn(usize) + Sync);

/// Lists the collection at `path`, and passes each object to `visit`.
async fn list_each<T: DeserializeOwned>(
    client: &Client,
    path: &str,
    progress: Progress<'_>,
    visit: impl FnMut(T),
) -> Result<(), Error> {
    list_each_up_to(usize::MAX, client, path, progress, visit).await
}

/// Like [`list_each`], but requests no further page once `count` objects have been visited.
pub(crate) async fn list_each_up_to<T: DeserializeOwned>(
    count: usize,
    client: &Client,
    path: &str,
    progress: Progress<'_>,
    mut visit: impl FnMut(T),
) -> Result<(), Error> {
    let mut pages = client.list::<T>(path);
    let mut visited = 0;
    while visited < count
        && let Some(page) = pages.next().await?
    {
        visited += page.len();
        progress(page.len());
        page.into_iter().for_each(&mut visit);
    }
    Ok(())
}

/// Returns the API path that lists the pods that match `node_selector` and have not terminated.
fn live_pods_path(node_selector: &str) -> String {
    let selector = format!("{node_selector},status.phase!=Succeeded,status.phase!=Failed");
    paths::with_field_selector(paths::PODS, &selector)
}
