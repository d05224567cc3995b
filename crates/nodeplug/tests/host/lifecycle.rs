//! Healthy plugins on real sockets, as they start, crash, restart and are updated.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use futures_util::FutureExt;
use nodeplug::{Change, Reason, State, Subscription};
use nodeplug_testkit::{FakePlugin, Script, eventually_async};
use tokio::net::{UnixSocket, UnixStream};

use crate::fixture::{Node, plugin_script, wait_for_success_notification, with_timeout};

#[tokio::test]
async fn success_is_reported_once_even_after_chmod_and_a_scan() {
    let node = Node::running().await;
    let fake = plugin_script("a").serve(node.path("registry/s"));
    assert_eq!(wait_for_success_notification(&fake).await, [true]);

    // `chmod` gives the socket a new ctime, and the new directory triggers a scan that sees it.
    fs::set_permissions(fake.path(), Permissions::from_mode(0o600)).unwrap();
    let found_by_scan = plugin_script("b").serve(node.mkdir("registry/d").join("s"));
    wait_for_success_notification(&found_by_scan).await;
    node.wait_for_plugins(&["a", "b"]).await;

    assert_eq!(fake.registration_results(), [true]);
    assert_eq!(node.recorder.calls().registered.len(), 2);
}

#[tokio::test]
async fn a_crash_does_not_deregister_the_plugin() {
    let node = Node::running().await;
    let fake = plugin_script("a").serve(node.path("registry/s"));
    node.wait_for_plugins(&["a"]).await;

    drop(fake);
    let status = node.wait_for_state("registry/s", State::Unreachable).await;
    assert!(status.error().unwrap().contains("no process listens"));
    assert_eq!(node.recorder.calls().deregister_reasons, []);

    // The crashed instance is deregistered only when a new socket replaces its socket.
    let _restarted = plugin_script("a").serve(node.path("registry/s"));
    node.wait_for_plugins(&["a"]).await;
    assert_eq!(node.recorder.calls().deregistered, [status.generation()]);
}

#[tokio::test]
async fn a_plugin_whose_socket_is_removed_is_deregistered() {
    let node = Node::running().await;
    let fake = plugin_script("a").serve(node.path("registry/s"));
    node.wait_for_plugins(&["a"]).await;

    fake.shut_down();
    node.wait_for_plugins(&[]).await;
    assert_eq!(node.recorder.calls().deregister_reasons, [Reason::Removed]);
}

#[tokio::test]
async fn a_driver_that_restarts_behind_its_registrar_recovers_with_its_new_settings() {
    let node = Node::running().await;
    let max_volumes = || node.csi.get("a").unwrap().max_volumes();
    let driver = Script::csi("a").max_volumes(1).serve(node.path("csi.sock"));
    let registrar = Script::csi("a")
        .endpoint(driver.path())
        .serve(node.path("registry/s"));
    node.wait_for_plugins(&["a"]).await;

    drop(driver);
    node.wait_for_state("registry/s", State::Unreachable).await;
    assert_eq!(max_volumes(), Some(1));

    let _restarted = Script::csi("a")
        .max_volumes(i64::MAX)
        .serve(node.path("csi.sock"));
    eventually_async("the new volume limit is read", || {
        max_volumes() == Some(i32::MAX)
    })
    .await;
    node.wait_for_plugins(&["a"]).await;
    assert_eq!(registrar.registration_results(), [true]);
}

#[tokio::test]
async fn a_socket_may_be_bound_long_before_it_listens() {
    let node = Node::running().await;
    let socket = UnixSocket::new_stream().unwrap();
    socket.bind(node.path("registry/s")).unwrap();
    node.wait_for_state("registry/s", State::Unreachable).await;

    // A fake cannot serve on an already bound socket, so relay the connection to a fake.
    let fake = plugin_script("a").serve(node.path("fake"));
    let listener = socket.listen(1).unwrap();
    let accepted = with_timeout("the host connects", listener.accept()).await;
    let (mut to_host, _) = accepted.unwrap();
    let mut to_fake = UnixStream::connect(fake.path()).await.unwrap();
    tokio::spawn(async move { tokio::io::copy_bidirectional(&mut to_host, &mut to_fake).await });
    node.wait_for_plugins(&["a"]).await;
}

#[tokio::test]
async fn a_successor_at_another_path_takes_over_with_no_gap() {
    let update = RollingUpdate::begin("registry/old", "registry/new").await;
    update.old.unlink();
    update.assert_ends_with_instance("new").await;
}

#[tokio::test]
async fn a_successor_at_the_same_path_takes_over_with_no_gap() {
    let update = RollingUpdate::begin("registry/s", "registry/s").await;
    // The old instance cleans up as it exits, and finds that the socket now belongs to its
    // successor.
    update.old.unlink();
    update.assert_ends_with_instance("new").await;
}

#[tokio::test]
async fn the_older_instance_takes_over_again_with_no_gap() {
    let update = RollingUpdate::begin("registry/old", "registry/new").await;
    update.new.unlink();
    update.assert_ends_with_instance("old").await;
}

/// A rolling update of the CSI driver `x`, whose instances have the node IDs `old` and `new`.
struct RollingUpdate {
    node: Node,
    old: FakePlugin,
    new: FakePlugin,
    /// The registry's changes since the old instance was the only one.
    changes: Subscription,
    /// Whether each generation was active before those changes.
    is_active_by_generation: HashMap<u64, bool>,
}

impl RollingUpdate {
    /// Starts both instances, and waits until the new one is active.
    async fn begin(old_path: &str, new_path: &str) -> Self {
        let node = Node::running().await;
        let old = Script::csi("x").node_id("old").serve(node.path(old_path));
        node.wait_for_plugins(&["x"]).await;

        let mut changes = node.registry().subscribe();
        let Change::Snapshot(snapshot) = changes.next().await else {
            panic!("the first change must be a snapshot");
        };
        let mut active = HashMap::new();
        for plugin in snapshot.plugins() {
            active.insert(plugin.generation(), plugin.is_active());
        }

        let new = Script::csi("x").node_id("new").serve(node.path(new_path));
        assert_eq!(wait_for_success_notification(&new).await, [true]);
        assert_eq!(node.csi.get("x").unwrap().node_id(), "new");
        Self {
            node,
            old,
            new,
            changes,
            is_active_by_generation: active,
        }
    }

    /// Waits until only the instance with `node_id` is left, and asserts that some instance was
    /// active throughout the update.
    async fn assert_ends_with_instance(mut self, node_id: &str) {
        self.node.wait_for_plugins(&["x"]).await;
        assert_eq!(self.node.csi.get("x").unwrap().node_id(), node_id);

        while let Some(change) = self.changes.next().now_or_never() {
            match &change {
                Change::Updated(plugin) => {
                    self.is_active_by_generation
                        .insert(plugin.generation(), plugin.is_active());
                }
                Change::Removed(plugin) => {
                    self.is_active_by_generation.remove(&plugin.generation());
                }
                other => panic!("{other:?}"),
            }
            let is_served = self.is_active_by_generation.values().any(|&active| active);
            assert!(is_served, "no instance is active after {change:?}");
        }
        assert_eq!(self.is_active_by_generation.len(), 1);
    }
}
