//! The host queries a plugin again when a different process may be serving its endpoint.

use std::fs;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use nodeplug::{State, csi};
use nodeplug_testkit::{FakePlugin, Script, eventually_async};

use crate::fixture::Node;

const ENDPOINT: &str = "driver.sock";
const REGISTRAR: &str = "registry/registrar";
const GPU: &str = "example.com/gpu";

/// Starts a node with a registered plugin whose registrar has a separate socket. Returns the node,
/// the plugin and the registrar.
async fn node_with_registrar(script: Script) -> (Node, FakePlugin, FakePlugin) {
    let node = Node::running().await;
    let name = script.info.name.clone();
    let driver = script.clone().serve(node.path(ENDPOINT));
    let registrar = script.endpoint(driver.path()).serve(node.path(REGISTRAR));
    node.wait_for_plugins(&[&name]).await;
    (node, driver, registrar)
}

async fn wait_for_node_id(node: &Node, id: &str) -> csi::Driver {
    eventually_async(&format!("the driver's node ID is {id}"), || {
        node.csi
            .get("a")
            .is_some_and(|driver| driver.node_id() == id)
    })
    .await;
    node.csi.get("a").unwrap()
}

#[tokio::test]
async fn a_driver_that_replaces_a_live_endpoint_is_queried() {
    let (node, _old, registrar) = node_with_registrar(Script::csi("a").max_volumes(1)).await;

    let script = Script::csi("a").node_id("new").max_volumes(2);
    let _new = script.serve(node.path(ENDPOINT));

    assert_eq!(wait_for_node_id(&node, "new").await.max_volumes(), Some(2));
    assert_eq!(registrar.call_count("GetInfo"), 1);
}

#[tokio::test]
async fn a_driver_that_replaces_the_endpoint_just_before_the_old_one_exits_is_queried() {
    let (node, old, _registrar) = node_with_registrar(Script::csi("a")).await;

    let _new = Script::csi("a").node_id("new").serve(node.path(ENDPOINT));
    drop(old);

    wait_for_node_id(&node, "new").await;
}

#[tokio::test]
async fn a_device_plugin_that_replaces_a_live_endpoint_has_its_devices_listed() {
    let (node, old, _registrar) = node_with_registrar(Script::device(GPU).devices(1)).await;

    let new = Script::device(GPU).devices(3).serve(node.path(ENDPOINT));

    eventually_async("the new devices are listed", || {
        node.devices.resource(GPU).unwrap().allocatable() == 3
    })
    .await;
    node.devices.allocate(GPU, "a", 3).await.unwrap();
    assert_eq!(
        [old.call_count("Allocate"), new.call_count("Allocate")],
        [0, 1]
    );
}

#[tokio::test]
async fn a_standby_is_queried_again_when_it_takes_over() {
    let node = Node::running().await;
    // The older instance replies only after the newer one is active, so it has never been active.
    let older = Script::csi("a")
        .hanging("GetInfo")
        .serve(node.path("registry/1"));
    eventually_async("GetInfo is called", || older.call_count("GetInfo") > 0).await;
    let newer = Script::csi("a").serve(node.path("registry/2"));
    node.wait_for_state("registry/2", State::Registered).await;
    older.edit(|script| script.hanging.clear());
    node.wait_for_plugins(&["a", "a"]).await;

    older.edit(|script| script.node_info.node_id = "changed".into());
    newer.shut_down();

    wait_for_node_id(&node, "changed").await;
}

/// Replaces `old` with a driver that hangs in `NodeGetInfo`. Then advances the clock through
/// several retries, until the deadline of the current call is longer than any wait in a test.
async fn restart_and_hang(node: &Node, old: FakePlugin) -> FakePlugin {
    drop(old);
    node.wait_for_state(REGISTRAR, State::Unreachable).await;
    let hung = Script::csi("a")
        .hanging("NodeGetInfo")
        .serve(node.path(ENDPOINT));

    // The deadline triples with each call.
    eventually_async("NodeGetInfo is called", || {
        hung.call_count("NodeGetInfo") > 0
    })
    .await;
    while hung.call_count("NodeGetInfo") < 4 {
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(1)).await;
        tokio::time::resume();
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    hung
}

#[tokio::test]
async fn a_new_instance_takes_over_from_a_driver_that_hangs_after_a_restart() {
    let (node, old, _registrar) = node_with_registrar(Script::csi("a")).await;
    let _hung = restart_and_hang(&node, old).await;

    let _newcomer = Script::csi("a")
        .node_id("new")
        .serve(node.path("registry/new"));

    wait_for_node_id(&node, "new").await;
}

#[tokio::test]
async fn a_driver_that_replaces_the_endpoint_takes_over_from_one_that_hangs_in_node_get_info() {
    let (node, old, _registrar) = node_with_registrar(Script::csi("a")).await;
    let _hung = restart_and_hang(&node, old).await;

    let _new = Script::csi("a").node_id("new").serve(node.path(ENDPOINT));

    wait_for_node_id(&node, "new").await;
}

#[tokio::test]
async fn a_successor_that_never_accepts_connections_does_not_block_the_next_successor() {
    let (node, old, _registrar) = node_with_registrar(Script::csi("a")).await;
    let _silent = UnixListener::bind(node.path("silent")).unwrap();
    fs::rename(node.path("silent"), node.path(ENDPOINT)).unwrap();
    drop(old);
    node.wait_for_state(REGISTRAR, State::Unreachable).await;

    let _new = Script::csi("a").node_id("new").serve(node.path(ENDPOINT));

    wait_for_node_id(&node, "new").await;
}

#[tokio::test]
async fn a_slow_standby_takes_over_without_a_retry() {
    let node = Node::running().await;
    let older = Script::csi("a").serve(node.path("registry/1"));
    node.wait_for_plugins(&["a"]).await;
    let newer = Script::csi("a")
        .node_id("newer")
        .serve(node.path("registry/2"));
    wait_for_node_id(&node, "newer").await;
    older.edit(|script| script.delay = Duration::from_millis(1500));

    newer.shut_down();

    wait_for_node_id(&node, "node-1").await;
    assert_eq!(older.call_count("NodeGetInfo"), 2);
}

/// Greets each plugin at its endpoint, in a protocol that is not gRPC.
struct Greeter;

impl nodeplug::Handler for Greeter {
    type Instance = ();

    async fn register(&self, plugin: &nodeplug::Plugin) -> Result<(), nodeplug::HandlerError> {
        let mut stream = plugin.connect().await?;
        let greeting = tokio::io::AsyncWriteExt::write_all(&mut stream, b"hello");
        greeting.await.map_err(nodeplug::HandlerError::passing)
    }

    async fn deregister(&self, (): (), _: nodeplug::Reason) {}
}

#[tokio::test]
async fn a_custom_handler_connects_to_its_plugin_once_the_endpoint_listens() {
    let node = Node::stopped()
        .start(|host| host.handler("Greeted", Greeter))
        .await;
    let script = Script::new("Greeted", "a", "v1").endpoint(node.path("endpoint"));
    let _fake = script.serve(node.path("registry/s"));
    eventually_async("the error names the missing endpoint", || {
        let snapshot = node.registry().snapshot();
        let error = snapshot.plugins().first().and_then(|plugin| plugin.error());
        error.is_some_and(|error| error.contains("endpoint, which is missing"))
    })
    .await;

    let listener = tokio::net::UnixListener::bind(node.path("endpoint")).unwrap();

    let (mut stream, _) = crate::fixture::with_timeout("the host connects", listener.accept())
        .await
        .unwrap();
    let mut greeting = String::new();
    tokio::io::AsyncReadExt::read_to_string(&mut stream, &mut greeting)
        .await
        .unwrap();
    assert_eq!(greeting, "hello");
}

#[tokio::test]
async fn a_configured_csi_endpoint_registers_even_inside_a_watched_directory() {
    let node = Node::stopped();
    let (plugins, socket) = (node.mkdir("plugins"), node.path("plugins/csi.sock"));
    let unimplemented = nodeplug_wire::tonic::Status::unimplemented("");
    let _driver = Script::csi("a")
        .failing("GetInfo", unimplemented)
        .serve(&socket);

    let node = node
        .start(|host| host.legacy_dir(plugins).csi_endpoint(socket))
        .await;

    node.wait_for_plugins(&["a"]).await;
}

#[test]
fn a_csi_endpoint_in_the_device_plugin_directory_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let devices = dir.path().join("device-plugins");
    let builder = nodeplug::Host::builder(dir.path().join("registry"))
        .csi_endpoint(devices.join("csi.sock"))
        .device_plugin_dir(devices);

    let error = builder.build().unwrap_err();

    let reason = std::error::Error::source(&error).unwrap().to_string();
    assert!(
        reason.contains("put the CSI endpoint elsewhere"),
        "{reason}"
    );
}
