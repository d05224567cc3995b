//! A host that stops leaves its plugins as they are, for the next host to find.

use nodeplug_testkit::{FakePlugin, eventually_async};

use crate::fixture::{Node, plugin_script, wait_for_success_notification};

#[tokio::test]
async fn shutdown_does_not_deregister_plugins() {
    let mut node = Node::running().await;
    let fake = plugin_script("a").serve(node.path("registry/s"));
    wait_for_success_notification(&fake).await;

    node.stop().await;
    assert_plugin_untouched(node, &fake).await;
}

#[tokio::test]
async fn dropping_the_host_does_not_deregister_plugins() {
    let mut node = Node::running().await;
    let fake = plugin_script("a").serve(node.path("registry/s"));
    wait_for_success_notification(&fake).await;

    node.abort().await;
    assert_plugin_untouched(node, &fake).await;
}

async fn assert_plugin_untouched(node: Node, fake: &FakePlugin) {
    // Until the handler is dropped, a task of the host could still call `deregister`.
    eventually_async("the host has dropped its handler", || {
        node.recorder.is_last_clone()
    })
    .await;

    assert_eq!(
        node.recorder.calls().deregister_reasons,
        [],
        "the plugin was deregistered"
    );
    assert!(fake.path().exists(), "the plugin's socket was removed");
    node.wait_for_plugins(&["a"]).await;

    // A notification sent at shutdown could still be in flight. It would arrive before the next
    // host's notification, so start another host and wait for its notification.
    let _node = node.start(|builder| builder).await;
    eventually_async("the plugin is notified again", || {
        fake.registration_results().len() > 1
    })
    .await;
    assert_eq!(
        fake.registration_results(),
        [true, true],
        "the plugin was notified of the shutdown"
    );
}
