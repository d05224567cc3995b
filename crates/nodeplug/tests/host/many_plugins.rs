//! Tests a host that has many plugins. Only the first 32 keep their gRPC connections after the
//! handshake. For each "late" plugin that registers after them, the host holds only an idle
//! connection.

use nodeplug::{State, dra};
use nodeplug_testkit::{FakePlugin, Script};

use crate::fixture::{Node, wait_for_success_notification};

/// More than the 32 instances that keep their handshake connections.
const PLUGIN_COUNT: usize = 40;
const LATE_SOCKET: &str = "registry/late";

async fn node_with_many_plugins() -> (Node, Vec<FakePlugin>) {
    let node = Node::running().await;
    let mut plugins = Vec::new();
    for index in 0..PLUGIN_COUNT {
        let fake = Script::dra(&format!("d{index}")).serve(node.path(format!("registry/{index}")));
        wait_for_success_notification(&fake).await;
        plugins.push(fake);
    }
    (node, plugins)
}

async fn prepare_claim_on_late_plugin(node: &Node) {
    let claims = [dra::Claim::new("default", "a", "1")];
    let results = node.dra.prepare("late", &claims).await.unwrap();
    assert!(results[0].is_ok());
}

#[tokio::test]
async fn the_crash_of_each_plugin_is_noticed() {
    let (node, plugins) = node_with_many_plugins().await;

    drop(plugins);

    for index in 0..PLUGIN_COUNT {
        let path = format!("registry/{index}");
        node.wait_for_state(&path, State::Unreachable).await;
    }
}

#[tokio::test]
async fn the_crash_of_a_late_plugin_is_noticed_after_a_successful_call() {
    let (node, _plugins) = node_with_many_plugins().await;
    let late = Script::dra("late").serve(node.path(LATE_SOCKET));
    wait_for_success_notification(&late).await;

    prepare_claim_on_late_plugin(&node).await;
    drop(late);

    node.wait_for_state(LATE_SOCKET, State::Unreachable).await;
}

#[tokio::test]
async fn a_late_driver_that_restarts_behind_its_registrar_is_found_again() {
    let (node, _plugins) = node_with_many_plugins().await;
    let endpoint = node.path("driver.sock");
    let driver = Script::dra("late").serve(&endpoint);
    let registrar = Script::dra("late")
        .endpoint(&endpoint)
        .serve(node.path(LATE_SOCKET));
    wait_for_success_notification(&registrar).await;

    drop(driver);
    node.wait_for_state(LATE_SOCKET, State::Unreachable).await;
    let _driver = Script::dra("late").serve(&endpoint);

    node.wait_for_state(LATE_SOCKET, State::Registered).await;
    prepare_claim_on_late_plugin(&node).await;
}

#[tokio::test]
async fn a_late_driver_whose_endpoint_is_removed_is_unreachable_after_a_failed_call() {
    let (node, _plugins) = node_with_many_plugins().await;
    let endpoint = node.path("driver.sock");
    let driver = Script::dra("late").serve(&endpoint);
    let registrar = Script::dra("late")
        .endpoint(&endpoint)
        .serve(node.path(LATE_SOCKET));
    wait_for_success_notification(&registrar).await;
    // The host has finished its calls to one plugin by the time the next plugin is registered.
    let next = Script::dra("next").serve(node.path("registry/next"));
    wait_for_success_notification(&next).await;

    driver.unlink();
    let claims = [dra::Claim::new("default", "a", "1")];
    node.dra.prepare("late", &claims).await.unwrap_err();

    node.wait_for_state(LATE_SOCKET, State::Unreachable).await;
}
