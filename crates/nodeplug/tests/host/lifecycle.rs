//! Healthy plugins on real sockets, as they start, crash, restart and are updated.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use futures_util::FutureExt;
use nodeplug::{Change, Reason, State, Subscription};
use nodeplug_testkit::{Fake, Script, eventually_async};
use tokio::net::{UnixSocket, UnixStream};

use crate::fixture::{Node, in_time, plugin, verdicts_up_to_success};

#[tokio::test]
async fn success_is_reported_once_even_after_chmod_and_a_scan() {
    let node = Node::running().await;
    let fake = plugin("a").serve(node.path("registry/s"));
    assert_eq!(verdicts_up_to_success(&fake).await, [true]);

    // `chmod` gives the socket a new ctime, and the new directory triggers a scan that sees it.
    fs::set_permissions(fake.path(), Permissions::from_mode(0o600)).unwrap();
    let after_a_scan = plugin("b").serve(node.mkdir("registry/d").join("s"));
    verdicts_up_to_success(&after_a_scan).await;
    node.expect(&["a", "b"]).await;

    assert_eq!(fake.verdicts(), [true]);
    assert_eq!(node.recorder.calls().registered.len(), 2);
}

#[tokio::test]
async fn a_crash_does_not_deregister_the_plugin() {
    let node = Node::running().await;
    let fake = plugin("a").serve(node.path("registry/s"));
    node.expect(&["a"]).await;

    drop(fake);
    let status = node.expect_state("registry/s", State::Unreachable).await;
    assert!(status.error().unwrap().contains("no process listens"));
    assert_eq!(node.recorder.calls().reasons, []);

    // The crashed instance is deregistered only when a new socket replaces its socket.
    let _restarted = plugin("a").serve(node.path("registry/s"));
    node.expect(&["a"]).await;
    assert_eq!(node.recorder.calls().deregistered, [status.generation()]);
}

#[tokio::test]
async fn a_plugin_whose_socket_is_removed_is_deregistered() {
    let node = Node::running().await;
    let fake = plugin("a").serve(node.path("registry/s"));
    node.expect(&["a"]).await;

    fake.uninstall();
    node.expect(&[]).await;
    assert_eq!(node.recorder.calls().reasons, [Reason::Removed]);
}

#[tokio::test]
async fn a_driver_that_restarts_behind_its_registrar_recovers_with_its_new_settings() {
    let node = Node::running().await;
    let max_volumes = || node.csi.get("a").unwrap().max_volumes();
    let driver = Script::csi("a").max_volumes(1).serve(node.path("csi.sock"));
    let registrar = Script::csi("a")
        .endpoint(driver.path())
        .serve(node.path("registry/s"));
    node.expect(&["a"]).await;

    drop(driver);
    node.expect_state("registry/s", State::Unreachable).await;
    assert_eq!(max_volumes(), Some(1));

    let _restarted = Script::csi("a")
        .max_volumes(i64::MAX)
        .serve(node.path("csi.sock"));
    eventually_async("the limit is new", || max_volumes() == Some(i32::MAX)).await;
    node.expect(&["a"]).await;
    assert_eq!(registrar.verdicts(), [true]);
}

#[tokio::test]
async fn a_socket_may_be_bound_long_before_it_listens() {
    let node = Node::running().await;
    let socket = UnixSocket::new_stream().unwrap();
    socket.bind(node.path("registry/s")).unwrap();
    node.expect_state("registry/s", State::Unreachable).await;

    // A fake cannot serve on an already bound socket, so relay the connection to a fake.
    let fake = plugin("a").serve(node.path("fake"));
    let listener = socket.listen(1).unwrap();
    let accepted = in_time("the host connects", listener.accept()).await;
    let (mut to_host, _) = accepted.unwrap();
    let mut to_fake = UnixStream::connect(fake.path()).await.unwrap();
    tokio::spawn(async move { tokio::io::copy_bidirectional(&mut to_host, &mut to_fake).await });
    node.expect(&["a"]).await;
}

#[tokio::test]
async fn a_successor_at_another_path_takes_over_with_no_gap() {
    let update = Update::begin("registry/old", "registry/new").await;
    update.old.unlink();
    update.expect_end_with("new").await;
}

#[tokio::test]
async fn a_successor_at_the_same_path_takes_over_with_no_gap() {
    let update = Update::begin("registry/s", "registry/s").await;
    // The old instance cleans up as it exits, and finds that the socket now belongs to its
    // successor.
    update.old.unlink();
    update.expect_end_with("new").await;
}

#[tokio::test]
async fn the_older_instance_takes_over_again_with_no_gap() {
    let update = Update::begin("registry/old", "registry/new").await;
    update.new.unlink();
    update.expect_end_with("old").await;
}

/// A rolling update of the CSI driver `x`, whose instances have the node IDs `old` and `new`.
struct Update {
    node: Node,
    old: Fake,
    new: Fake,
    /// The registry's changes since the old instance was the only one.
    changes: Subscription,
    /// Whether each generation was active before those changes.
    active: HashMap<u64, bool>,
}

impl Update {
    /// Starts both instances, and waits until the new one serves.
    async fn begin(old_path: &str, new_path: &str) -> Self {
        let node = Node::running().await;
        let old = Script::csi("x").node_id("old").serve(node.path(old_path));
        node.expect(&["x"]).await;

        let mut changes = node.registry().subscribe();
        let Change::Snapshot(snapshot) = changes.next().await else {
            panic!("a snapshot comes first");
        };
        let mut active = HashMap::new();
        for plugin in snapshot.plugins() {
            active.insert(plugin.generation(), plugin.is_active());
        }

        let new = Script::csi("x").node_id("new").serve(node.path(new_path));
        assert_eq!(verdicts_up_to_success(&new).await, [true]);
        assert_eq!(node.csi.get("x").unwrap().node_id(), "new");
        Self {
            node,
            old,
            new,
            changes,
            active,
        }
    }

    /// Waits until only this instance is left, and checks that some instance was always active.
    async fn expect_end_with(mut self, node_id: &str) {
        self.node.expect(&["x"]).await;
        assert_eq!(self.node.csi.get("x").unwrap().node_id(), node_id);

        while let Some(change) = self.changes.next().now_or_never() {
            match &change {
                Change::Updated(plugin) => {
                    self.active.insert(plugin.generation(), plugin.is_active());
                }
                Change::Removed(plugin) => {
                    self.active.remove(&plugin.generation());
                }
                other => panic!("{other:?}"),
            }
            let is_served = self.active.values().any(|&active| active);
            assert!(is_served, "no instance is active after {change:?}");
        }
        assert_eq!(self.active.len(), 1);
    }
}
