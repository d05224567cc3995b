use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use futures_util::FutureExt;
use nodeplug::{Change, Host, State};
use nodeplug_testkit::{Script, eventually_async};
use tokio::net::{UnixSocket, UnixStream};

use crate::fixture::{Node, plugin};

#[tokio::test]
async fn success_is_told_once_whatever_else_touches_the_socket() {
    let node = Node::running().await;
    let fake = plugin("a").serve(node.path("registry/s"));
    eventually_async("it is told", || fake.verdicts() == [true]).await;
    fs::set_permissions(fake.path(), Permissions::from_mode(0o600)).unwrap();
    let _after_a_scan = plugin("b").serve(node.mkdir("registry/d").join("s"));
    node.expect(&["a", "b"]).await;
    assert_eq!(
        (fake.verdicts(), node.recorder.count("register")),
        (vec![true], 2)
    );
}

#[tokio::test]
async fn a_crash_is_not_an_uninstall() {
    let node = Node::running().await;
    let fake = plugin("a").serve(node.path("registry/s"));
    node.expect(&["a"]).await;
    drop(fake);
    let status = node.expect_state("registry/s", State::Unreachable).await;
    assert!(status.error().unwrap().contains("no process listens"));
    assert_eq!(node.recorder.count("deregister"), 0);
    let _restarted = plugin("a").serve(node.path("registry/s"));
    node.expect(&["a"]).await;
}

#[tokio::test]
async fn a_driver_that_restarts_behind_its_registrar_recovers_with_its_new_settings() {
    let node = Node::running().await;
    let driver = Script::csi("a").max_volumes(1).serve(node.path("csi.sock"));
    let registrar = Script::csi("a")
        .endpoint(driver.path())
        .serve(node.path("registry/s"));
    node.expect(&["a"]).await;
    drop(driver);
    node.expect_state("registry/s", State::Unreachable).await;
    assert_eq!(node.csi.get("a").unwrap().max_volumes(), Some(1));
    let _driver = Script::csi("a")
        .max_volumes(i64::MAX)
        .serve(node.path("csi.sock"));
    eventually_async("the limit is new", || {
        node.csi.get("a").unwrap().max_volumes() == Some(i32::MAX)
    })
    .await;
    node.expect(&["a"]).await;
    assert_eq!(registrar.verdicts(), [true]);
}

#[tokio::test]
async fn a_socket_may_be_bound_long_before_it_listens() {
    let node = Node::running().await;
    let real = plugin("a").serve(node.path("real"));
    let socket = UnixSocket::new_stream().unwrap();
    socket.bind(node.path("registry/s")).unwrap();
    node.expect_state("registry/s", State::Unreachable).await;
    let (mut host, _) = socket.listen(1).unwrap().accept().await.unwrap();
    let mut plugin = UnixStream::connect(real.path()).await.unwrap();
    tokio::spawn(async move { tokio::io::copy_bidirectional(&mut host, &mut plugin).await });
    node.expect(&["a"]).await;
}

#[tokio::test]
async fn overlapping_instances_leave_no_gap() {
    for (second_path, old_leaves_first) in [
        ("registry/b", true),
        ("registry/b", false),
        ("registry/a", true),
    ] {
        let node = Node::running().await;
        let old = Script::csi("x")
            .node_id("old")
            .serve(node.path("registry/a"));
        node.expect(&["x"]).await;
        let mut changes = node.registry().subscribe();
        let Change::Snapshot(snapshot) = changes.next().await else {
            panic!("a snapshot comes first")
        };

        let new = Script::csi("x")
            .node_id("new")
            .serve(node.path(second_path));
        eventually_async("the newcomer is told", || new.verdicts() == [true]).await;
        assert_eq!(node.csi.get("x").unwrap().node_id(), "new");
        if old_leaves_first {
            old.unlink()
        } else {
            new.unlink()
        }
        node.expect(&["x"]).await;
        assert_eq!(
            node.csi.get("x").unwrap().node_id(),
            if old_leaves_first { "new" } else { "old" }
        );

        let mut active: HashMap<_, _> = snapshot
            .plugins()
            .iter()
            .map(|p| (p.generation(), p.is_active()))
            .collect();
        while let Some(change) = changes.next().now_or_never() {
            match change {
                Change::Updated(plugin) => active.insert(plugin.generation(), plugin.is_active()),
                Change::Removed(plugin) => active.remove(&plugin.generation()),
                other => panic!("{other:?}"),
            };
            assert!(
                active.values().any(|active| *active),
                "a gap in the change stream"
            );
        }
        assert_eq!(active.len(), 1);
    }
}

#[tokio::test]
async fn a_subscriber_that_falls_behind_gets_a_snapshot() {
    let node = Node::running().await;
    let mut changes = node.registry().subscribe();
    changes.next().await;
    for _ in 0..300 {
        let fake = plugin("a").serve(node.path("registry/s"));
        fake.until(|script| !script.notices.is_empty()).await;
    }
    assert!(
        matches!(changes.next().await, Change::Snapshot(snapshot) if !snapshot.plugins().is_empty())
    );
}

#[tokio::test]
async fn a_look_up_waits_for_the_first_scan() {
    let node = Node::stopped();
    let _fake = plugin("a").serve(node.path("registry/s"));
    let host = Host::builder(node.path("registry"))
        .handler("Test", node.recorder.clone())
        .build()
        .unwrap();
    let registry = host.registry();
    assert!(registry.active("Test", "a").now_or_never().is_none());
    host.run(async {
        assert!(registry.active("Test", "a").await.is_some());
        assert!(registry.active("Test", "other").await.is_none());
    })
    .await;
}

#[tokio::test]
async fn shutdown_is_not_removal() {
    let mut node = Node::running().await;
    let fake = plugin("a").serve(node.path("registry/s"));
    node.registry().wait_for("Test", "a").await;
    node.stop().await;
    assert!(fake.path().exists() && node.recorder.count("deregister") == 0);
}
