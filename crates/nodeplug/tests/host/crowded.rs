//! Beyond the first few plugins, the host holds only an idle connection to each.

use nodeplug::{State, dra};
use nodeplug_testkit::{Fake, Script};

use crate::fixture::{Node, verdicts_up_to_success};

/// More than the 32 instances that keep their handshake connections.
const CROWD: usize = 40;
const LATE: &str = "registry/late";

async fn crowded_node() -> (Node, Vec<Fake>) {
    let node = Node::running().await;
    let mut crowd = Vec::new();
    for index in 0..CROWD {
        let fake = Script::dra(&format!("d{index}")).serve(node.path(format!("registry/{index}")));
        verdicts_up_to_success(&fake).await;
        crowd.push(fake);
    }
    (node, crowd)
}

async fn prepare_a_claim(node: &Node) {
    let claims = [dra::Claim::new("default", "a", "1")];
    let results = node.dra.prepare("late", &claims).await.unwrap();
    assert!(results[0].is_ok());
}

#[tokio::test]
async fn the_crash_of_each_plugin_is_noticed() {
    let (node, crowd) = crowded_node().await;

    drop(crowd);

    for index in 0..CROWD {
        let path = format!("registry/{index}");
        node.expect_state(&path, State::Unreachable).await;
    }
}

#[tokio::test]
async fn a_late_plugin_can_be_called_and_its_crash_is_noticed_after_that() {
    let (node, _crowd) = crowded_node().await;
    let late = Script::dra("late").serve(node.path(LATE));
    verdicts_up_to_success(&late).await;

    prepare_a_claim(&node).await;
    drop(late);

    node.expect_state(LATE, State::Unreachable).await;
}

#[tokio::test]
async fn a_late_driver_that_restarts_behind_its_registrar_is_found_again() {
    let (node, _crowd) = crowded_node().await;
    let endpoint = node.path("driver.sock");
    let driver = Script::dra("late").serve(&endpoint);
    let registrar = Script::dra("late")
        .endpoint(&endpoint)
        .serve(node.path(LATE));
    verdicts_up_to_success(&registrar).await;

    drop(driver);
    node.expect_state(LATE, State::Unreachable).await;
    let _driver = Script::dra("late").serve(&endpoint);

    node.expect_state(LATE, State::Registered).await;
    prepare_a_claim(&node).await;
}

#[tokio::test]
async fn a_late_driver_whose_endpoint_is_removed_is_unreachable_after_a_failed_call() {
    let (node, _crowd) = crowded_node().await;
    let endpoint = node.path("driver.sock");
    let driver = Script::dra("late").serve(&endpoint);
    let registrar = Script::dra("late")
        .endpoint(&endpoint)
        .serve(node.path(LATE));
    verdicts_up_to_success(&registrar).await;
    // The host has finished its calls to one plugin by the time that the next is registered.
    let next = Script::dra("next").serve(node.path("registry/next"));
    verdicts_up_to_success(&next).await;

    driver.unlink();
    let claims = [dra::Claim::new("default", "a", "1")];
    node.dra.prepare("late", &claims).await.unwrap_err();

    node.expect_state(LATE, State::Unreachable).await;
}
