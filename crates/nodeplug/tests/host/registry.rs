//! Tests of reading the registry of a running host.

use futures_util::{FutureExt, StreamExt};
use nodeplug::{Change, Host, State};

use crate::fixture::{Node, plugin_script, with_timeout};
use crate::recorder::PLUGIN_TYPE;

#[tokio::test]
async fn a_subscriber_that_falls_behind_gets_a_snapshot() {
    let node = Node::running().await;
    let mut changes = node.registry().subscribe();
    changes.next().await;

    // Each replacement causes at least four changes, and the backlog holds 1,024.
    for _ in 0..300 {
        let fake = plugin_script("a").serve(node.path("registry/s"));
        let notified = fake.wait_until(|script| !script.notifications.is_empty());
        with_timeout("the plugin is notified", notified).await;
    }

    let change = with_timeout("a change arrives", changes.next()).await;
    let Change::Snapshot(snapshot) = change else {
        panic!("{change:?}");
    };
    assert!(!snapshot.plugins().is_empty());
}

#[tokio::test]
async fn a_lookup_waits_for_the_first_scan() {
    let node = Node::stopped();
    let _fake = plugin_script("a").serve(node.path("registry/s"));
    let host = Host::builder(node.path("registry"))
        .handler(PLUGIN_TYPE, node.recorder.clone())
        .build()
        .unwrap();
    let registry = host.registry();
    assert!(registry.active(PLUGIN_TYPE, "a").now_or_never().is_none());

    let lookups = async {
        assert!(registry.active(PLUGIN_TYPE, "a").await.is_some());
        assert!(registry.active(PLUGIN_TYPE, "other").await.is_none());
    };
    with_timeout("both lookups have returned", host.run(lookups)).await;
}

#[tokio::test]
async fn a_wait_for_a_plugin_ends_when_it_registers() {
    let node = Node::running().await;
    let mut waiting = Box::pin(node.registry().wait_for(PLUGIN_TYPE, "a"));
    assert!((&mut waiting).now_or_never().is_none());

    let fake = plugin_script("a").serve(node.path("registry/s"));
    let status = with_timeout("the plugin is registered", waiting).await;
    assert_eq!(status.path(), fake.path());
}

#[tokio::test]
async fn the_stream_has_every_change_and_ends_when_the_host_stops() {
    let mut node = Node::running().await;
    let mut changes = node.registry().changes();
    assert!(matches!(changes.next().await, Some(Change::Snapshot(_))));
    let _fake = plugin_script("a").serve(node.path("registry/s"));
    node.wait_for_plugins(&["a"]).await;

    node.stop().await;

    let rest: Vec<_> = with_timeout("the stream ends", changes.collect()).await;
    let is_registered = |change: &Change| matches!(change, Change::Updated(plugin) if plugin.state() == State::Registered);
    assert!(rest.iter().any(is_registered), "{rest:?}");
}
