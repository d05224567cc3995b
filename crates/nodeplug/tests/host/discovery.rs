use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use nodeplug_testkit::eventually_async;
use nodeplug_testkit::isolation::in_namespaces;
use rustix::fs::{CWD, FileType, Mode};

use crate::fixture::{Node, plugin};

#[tokio::test]
async fn sockets_are_found_by_type_at_start_and_live() {
    let node = Node::stopped();
    let _early = plugin("early").serve(node.mkdir("registry/a/b").join("no-suffix"));
    let _hidden = plugin("hidden").serve(node.mkdir("registry/.dir").join("x.sock"));
    let node = node.start(|builder| builder).await;
    assert_eq!(node.registry().snapshot().plugins().len(), 1);
    let late = plugin("late").serve(node.mkdir("registry/c/d").join("x.txt"));
    node.expect(&["early", "late"]).await;
    late.uninstall();
    node.expect(&["early"]).await;
}

#[tokio::test]
async fn other_files_cause_no_scan() {
    let node = Node::running().await;
    fs::write(node.path("registry/file.sock"), "").unwrap();
    rustix::fs::mknodat(
        CWD,
        node.path("registry/fifo"),
        FileType::Fifo,
        Mode::RWXU,
        0,
    )
    .unwrap();
    let _dotted = plugin("dotted").serve(node.path("registry/.x.sock"));
    fs::remove_dir(node.mkdir("registry/.dir")).unwrap();
    node.rename("registry/file.sock", "registry/other");
    fs::remove_file(node.path("registry/fifo")).unwrap();
    let _marker = plugin("marker").serve(node.path("registry/marker"));
    node.expect(&["marker"]).await;
    assert_eq!(node.registry().statistics().scans(), 1);
}

#[tokio::test]
async fn sockets_and_directories_are_renamed_in_and_out() {
    let node = Node::running().await;
    let _plugins = [
        plugin("alone").serve(node.path("s")),
        plugin("inside").serve(node.mkdir("d/e").join("s")),
    ];
    node.rename("s", "registry/s");
    node.rename("d", "registry/d");
    node.expect(&["alone", "inside"]).await;
    node.rename("registry/s", "registry/.s");
    node.rename("registry/d", "d");
    node.expect(&[]).await;
    eventually_async("the watches are given back", || {
        node.registry().statistics().watches() == 2
    })
    .await;
}

#[tokio::test]
async fn a_symlink_follows_its_target() {
    let node = Node::running().await;
    let _behind_directory = plugin("unseen").serve(node.mkdir("dir").join("s"));
    symlink(node.path("dir"), node.path("registry/dir")).unwrap();
    symlink("loop", node.path("registry/loop")).unwrap();
    symlink(node.path("target"), node.path("registry/link")).unwrap();
    for name in ["first", "second"] {
        let target = plugin(name).serve(node.path("target"));
        node.expect(&[name]).await;
        target.unlink();
        node.expect(&[]).await;
    }
}

#[tokio::test]
async fn the_registry_is_deleted_and_replaced() {
    let node = Node::running().await;
    let _old = plugin("old").serve(node.path("registry/s"));
    node.expect(&["old"]).await;
    fs::remove_dir_all(node.path("registry")).unwrap();
    node.expect(&[]).await;
    eventually_async("the registry is made again", || {
        node.path("registry").is_dir()
    })
    .await;
    let _next = plugin("next").serve(node.path("registry/s"));
    node.expect(&["next"]).await;

    let _last = plugin("last").serve(node.mkdir("other").join("s"));
    node.rename("registry", "away");
    node.rename("other", "registry");
    node.expect(&["last"]).await;
}

/// The test's runtime has one thread, so the host reads no event until the test awaits.
#[tokio::test]
async fn an_overflow_loses_nothing() {
    let node = Node::running().await;
    let leaving = plugin("leaving").serve(node.path("registry/leaving"));
    node.expect(&["leaving"]).await;
    let queue: usize = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events")
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    fs::write(node.path("registry/a"), "").unwrap();
    for _ in 0..=queue / 4 {
        node.rename("registry/a", "registry/b");
        node.rename("registry/b", "registry/a");
    }
    leaving.unlink();
    let _arriving = plugin("arriving").serve(node.path("registry/arriving"));
    node.expect(&["arriving"]).await;
    assert!(node.registry().statistics().scans() > 1);
}

#[tokio::test]
async fn a_path_over_107_bytes_registers() {
    let node = Node::running().await;
    let _long = plugin("long").serve(
        node.mkdir(format!("registry/{}", "d".repeat(120)))
            .join("s".repeat(120)),
    );
    node.expect(&["long"]).await;
}

#[tokio::test]
async fn the_walk_is_bounded_in_depth_and_watches() {
    let node = Node::stopped();
    let _deepest = plugin("deepest").serve(node.mkdir("registry/1/2/3/4/5/6/7/8").join("s"));
    let _too_deep = plugin("too-deep").serve(node.mkdir("registry/1/2/3/4/5/6/7/8/9").join("s"));
    (0..400).for_each(|index| drop(node.mkdir(format!("registry/wide{index}"))));
    let node = node.start(|builder| builder).await;
    node.expect_warning("over 8 levels deep").await;
    node.expect_warning("256 watches").await;
    assert_eq!(node.registry().statistics().watches(), 256);
    let _unwatched = plugin("unwatched").serve(node.path("registry/1/2/3/s"));
    node.expect(&["deepest", "unwatched"]).await;
}

#[tokio::test]
async fn past_the_socket_limit_newcomers_wait() {
    let node = Node::stopped()
        .start(|builder| builder.max_sockets(2))
        .await;
    let [first, _second] =
        ["a", "b"].map(|name| plugin(name).serve(node.path("registry").join(name)));
    node.expect(&["a", "b"]).await;
    let _third = plugin("c").serve(node.path("registry/0"));
    node.expect_warning("over 2 sockets").await;
    node.expect(&["a", "b"]).await;
    first.uninstall();
    node.expect(&["b", "c"]).await;
}

#[tokio::test]
async fn a_scan_that_is_cut_short_keeps_its_plugins() {
    let node = Node::running().await;
    let _deep = plugin("deep").serve(node.mkdir("registry/a/b").join("s"));
    node.expect(&["deep"]).await;
    let crowd = node.mkdir("crowd");
    for index in 0..100_001 {
        let original = crowd.join((index / 50_000 * 50_000).to_string());
        if index % 50_000 == 0 {
            fs::write(original, "")
        } else {
            fs::hard_link(original, crowd.join(index.to_string()))
        }
        .unwrap();
    }
    node.rename("crowd", "registry/crowd");
    node.expect_warning("100000 entries").await;
    node.expect(&["deep"]).await;
    assert_eq!(node.recorder.count("deregister"), 0);
}

#[tokio::test]
async fn the_legacy_directory_is_watched_but_for_its_volumes() {
    let node = Node::stopped();
    let _volume = plugin("volume").serve(node.mkdir("plugins/kubernetes.io/csi").join("s"));
    let _similar = plugin("similar").serve(node.mkdir("plugins/kubernetes.io-x").join("s"));
    let legacy = node.path("plugins");
    let node = node.start(|builder| builder.legacy_dir(legacy)).await;
    let _live = plugin("live").serve(node.path("plugins/s"));
    node.expect(&["live", "similar"]).await;
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_mount_is_never_entered() {
    #[tokio::main]
    async fn body() {
        let node = Node::stopped();
        let mount = |args: &[&str], at| {
            assert!(
                Command::new("mount")
                    .args(args)
                    .arg(at)
                    .status()
                    .unwrap()
                    .success()
            )
        };
        mount(&["-t", "tmpfs", "none"], node.path("registry"));
        // A bind mount of the same file system has the same device number.
        mount(
            &["--bind", node.mkdir("registry/.source").to_str().unwrap()],
            node.mkdir("registry/volume"),
        );
        let _inside = plugin("inside").serve(node.mkdir("registry/volume/a").join("s"));
        let _outside = plugin("outside").serve(node.path("registry/s"));
        let node = node.start(|builder| builder).await;
        node.expect(&["outside"]).await;
        node.expect_warning("volume, which is a mount point").await;
        assert_eq!(node.registry().statistics().watches(), 2);
    }
    in_namespaces(body);
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn without_inotify_it_scans_and_names_the_limit() {
    #[tokio::main]
    async fn body() {
        for limit in ["watches", "instances"] {
            // These limits belong to the test's own user namespace.
            fs::write(format!("/proc/sys/user/max_inotify_{limit}"), "0").unwrap();
            let node = Node::running().await;
            node.expect_warning(&format!("fs.inotify.max_user_{limit}"))
                .await;
            let _late = plugin("late").serve(node.path("registry/s"));
            node.expect(&["late"]).await;
        }
    }
    in_namespaces(body);
}
