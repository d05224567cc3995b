//! Device plugins that call `Register` on `kubelet.sock`.

use std::fs;
use std::os::unix::net::UnixListener;

use nodeplug::{Host, State};
use nodeplug_testkit::{FakePlugin, eventually_async};
use nodeplug_util::text::with_causes;
use nodeplug_wire::client::{self, Client};
use nodeplug_wire::proto::device::RegisterRequest;
use tonic::Code;

use super::fixture::{DeviceCounts, GPU, gpus, wait_for_counts};
use crate::fixture::Node;

const DIR: &str = "device-plugins";
const KUBELET_SOCKET: &str = "device-plugins/kubelet.sock";

async fn start_with_kubelet_socket(node: Node) -> Node {
    let dir = node.mkdir(DIR);
    let node = node.start(|builder| builder.device_plugin_dir(&dir)).await;
    eventually_async("the host listens on kubelet.sock", || {
        node.path(KUBELET_SOCKET).exists()
    })
    .await;
    node
}

async fn register(
    node: &Node,
    version: &str,
    endpoint: &str,
    resource: &str,
) -> Result<(), client::Error> {
    let request = RegisterRequest {
        version: version.into(),
        endpoint: endpoint.into(),
        resource_name: resource.into(),
        options: None,
    };
    let client = Client::connect(&node.path(KUBELET_SOCKET)).await.unwrap();
    client.register(request).await
}

/// Starts a host and a plugin with two devices, and registers the plugin's socket, `gpu.sock`.
async fn node_with_a_registered_plugin() -> (Node, FakePlugin) {
    let node = start_with_kubelet_socket(Node::stopped()).await;
    let fake = gpus(2).serve(node.path(DIR).join("gpu.sock"));
    register(&node, "v1beta1", "gpu.sock", GPU).await.unwrap();
    node.wait_for_plugins(&[GPU]).await;
    (node, fake)
}

#[tokio::test]
async fn startup_removes_old_sockets_and_no_other_files() {
    let node = Node::stopped();
    let dir = node.mkdir(DIR);
    let old = gpus(1).serve(dir.join("old.sock"));
    let checkpoint = dir.join("kubelet_internal_checkpoint");
    fs::write(&checkpoint, "").unwrap();

    let _node = start_with_kubelet_socket(node).await;
    assert!(!old.path().exists());
    assert!(checkpoint.exists());
}

#[tokio::test]
async fn register_lists_the_devices_without_calling_get_info() {
    let (node, fake) = node_with_a_registered_plugin().await;
    wait_for_counts(&node, DeviceCounts::all_free(2)).await;
    assert_eq!(fake.call_count("GetInfo"), 0);
}

#[tokio::test]
async fn an_invalid_request_is_refused_with_the_reason() {
    let node = start_with_kubelet_socket(Node::stopped()).await;
    let dir = node.path(DIR);
    let _fake = gpus(2).serve(dir.join("gpu.sock"));
    std::os::unix::fs::symlink(node.path("registry"), dir.join("link")).unwrap();
    let full_path = dir.join("gpu.sock");

    for (version, endpoint, resource, reason) in [
        ("v1", "gpu.sock", GPU, "unsupported versions"),
        (
            "v1beta1",
            "missing.sock",
            "gpu",
            "not a valid resource name",
        ),
        ("v1beta1", "../gpu.sock", GPU, "not a plugin socket inside"),
        (
            "v1beta1",
            full_path.to_str().unwrap(),
            GPU,
            "send just the socket's file name",
        ),
        ("v1beta1", "link", GPU, "not a plugin socket inside"),
    ] {
        let error = register(&node, version, endpoint, resource)
            .await
            .unwrap_err();
        let status = error.status().unwrap();
        assert_eq!(status.code(), Code::InvalidArgument, "{status}");
        assert!(status.message().contains(reason), "{status}");
    }
}

#[tokio::test]
async fn an_endpoint_is_joined_to_the_directory_as_the_kubelet_does_it() {
    for endpoint in [
        "/gpu.sock",
        "./gpu.sock",
        "missing/../gpu.sock",
        "../device-plugins/gpu.sock",
    ] {
        let node = start_with_kubelet_socket(Node::stopped()).await;
        let _fake = gpus(2).serve(node.path(DIR).join("gpu.sock"));

        register(&node, "v1beta1", endpoint, GPU).await.unwrap();

        node.wait_for_state("device-plugins/gpu.sock", State::Registered)
            .await;
    }
}

#[tokio::test]
async fn a_plugin_can_register_after_it_was_refused() {
    let node = start_with_kubelet_socket(Node::stopped()).await;
    let _fake = gpus(2).serve(node.path(DIR).join("gpu.sock"));
    register(&node, "v1", "gpu.sock", GPU).await.unwrap_err();

    register(&node, "v1beta1", "gpu.sock", GPU).await.unwrap();
    node.wait_for_plugins(&[GPU]).await;
}

#[tokio::test]
async fn an_invalid_request_leaves_a_registered_plugin_alone() {
    let (node, _fake) = node_with_a_registered_plugin().await;
    register(&node, "v1", "gpu.sock", GPU).await.unwrap_err();
    node.wait_for_plugins(&[GPU]).await;
}

#[tokio::test]
async fn removing_the_socket_deregisters_the_plugin() {
    let (node, fake) = node_with_a_registered_plugin().await;
    fake.unlink();
    node.wait_for_plugins(&[]).await;
}

#[test]
fn a_directory_with_a_live_kubelet_socket_is_refused_and_left_untouched() {
    let node = Node::stopped();
    let dir = node.mkdir(DIR);
    let _kubelet = UnixListener::bind(dir.join("kubelet.sock")).unwrap();
    let _plugin = UnixListener::bind(dir.join("gpu.sock")).unwrap();

    let builder = Host::builder(node.path("new")).device_plugin_dir(&dir);
    let message = with_causes(&builder.build().unwrap_err());
    assert!(message.contains("kubelet.sock is in use"), "{message}");
    assert!(dir.join("gpu.sock").exists());
    assert!(!node.path("new").exists());
}
