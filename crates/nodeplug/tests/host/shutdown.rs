//! A host that stops leaves its plugins as they are, for the next host to find.

use nodeplug_testkit::{Fake, eventually_async};

use crate::fixture::{Node, plugin, verdicts_up_to_success};

#[tokio::test]
async fn shutdown_does_not_deregister_plugins() {
    let mut node = Node::running().await;
    let fake = plugin("a").serve(node.path("registry/s"));
    verdicts_up_to_success(&fake).await;

    node.stop().await;
    assert_left_alone(node, &fake).await;
}

#[tokio::test]
async fn dropping_the_host_does_not_deregister_plugins() {
    let mut node = Node::running().await;
    let fake = plugin("a").serve(node.path("registry/s"));
    verdicts_up_to_success(&fake).await;

    node.abort().await;
    assert_left_alone(node, &fake).await;
}

async fn assert_left_alone(node: Node, fake: &Fake) {
    // Until the handler is dropped, a task of the host could still call `deregister`.
    eventually_async("the host has dropped its handler", || {
        node.recorder.is_last_clone()
    })
    .await;

    assert_eq!(node.recorder.calls().reasons, [], "it was deregistered");
    assert!(fake.path().exists(), "its socket was removed");
    node.expect(&["a"]).await;

    // A notification sent at shutdown could still be in flight. It would arrive before the next
    // host's notification.
    let _node = node.start(|builder| builder).await;
    eventually_async("the plugin is notified again", || fake.verdicts().len() > 1).await;
    assert_eq!(
        fake.verdicts(),
        [true, true],
        "the plugin was notified of the shutdown"
    );
}
