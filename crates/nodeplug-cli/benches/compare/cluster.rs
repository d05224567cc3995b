//! Creates objects in the test cluster that the benchmarks run against.

use futures_util::{StreamExt, stream};
use kube::Client;
use kube::core::Request;
use serde_json::Value;

pub(crate) const NODES_PATH: &str = "/api/v1/nodes";
pub(crate) const CSINODES_PATH: &str = "/apis/storage.k8s.io/v1/csinodes";
pub(crate) const CONCURRENT_WRITES: usize = 32;

/// Creates an object, and returns its metadata.
pub(crate) async fn create(client: &Client, path: &str, object: Value) -> Value {
    let request = Request::new(path).create(&Default::default(), object.to_string().into());
    let mut created: Value = client.request(request.unwrap()).await.unwrap();
    created["metadata"].take()
}

/// Creates objects concurrently, which kubectl cannot do. Returns their metadata in the same order.
pub(crate) async fn create_all(path: &str, objects: impl Iterator<Item = Value>) -> Vec<Value> {
    let client = Client::try_default().await.unwrap();
    let requests = stream::iter(objects).map(|object| create(&client, path, object));
    requests.buffered(CONCURRENT_WRITES).collect().await
}
