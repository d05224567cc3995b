//! Which sockets the host finds as files and directories are created, removed and renamed.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use nodeplug_testkit::eventually_async;
use nodeplug_testkit::isolation::in_namespaces;
use rustix::fs::{CWD, FileType, Mode};

use crate::fixture::{Node, plugin_script};

/// The number of inotify watches if the registry has no subdirectories: one on the registry, and
/// one on its parent.
const FLAT_REGISTRY_WATCH_COUNT: usize = 2;

#[tokio::test]
async fn the_first_scan_finds_a_socket_by_its_file_type() {
    let node = Node::stopped();
    let _early = plugin_script("early").serve(node.mkdir("registry/a/b").join("no-suffix"));
    let node = node.start(|builder| builder).await;
    assert_eq!(node.registry().snapshot().plugins().len(), 1);
    node.wait_for_plugins(&["early"]).await;
}

#[tokio::test]
async fn the_first_scan_skips_a_hidden_directory() {
    let node = Node::stopped();
    let _hidden = plugin_script("hidden").serve(node.mkdir("registry/.dir").join("x.sock"));
    let node = node.start(|builder| builder).await;
    assert_eq!(node.registry().snapshot().plugins(), []);
}

#[tokio::test]
async fn a_socket_in_a_new_directory_registers_and_deregisters_independently() {
    let node = Node::stopped();
    let _early = plugin_script("early").serve(node.path("registry/s"));
    let node = node.start(|builder| builder).await;

    let late = plugin_script("late").serve(node.mkdir("registry/c/d").join("x.txt"));
    node.wait_for_plugins(&["early", "late"]).await;
    late.shut_down();
    node.wait_for_plugins(&["early"]).await;
}

#[tokio::test]
async fn non_socket_and_hidden_files_cause_no_scan() {
    let node = Node::running().await;
    let fifo = node.path("registry/fifo");
    fs::write(node.path("registry/file.sock"), "").unwrap();
    rustix::fs::mknodat(CWD, &fifo, FileType::Fifo, Mode::RWXU, 0).unwrap();
    let _dotted = plugin_script("dotted").serve(node.path("registry/.x.sock"));
    fs::remove_dir(node.mkdir("registry/.dir")).unwrap();
    node.rename("registry/file.sock", "registry/other");
    fs::remove_file(fifo).unwrap();

    // Events arrive in order, so the events above have been read once this plugin is registered.
    let _marker = plugin_script("marker").serve(node.path("registry/marker"));
    node.wait_for_plugins(&["marker"]).await;
    assert_eq!(node.registry().statistics().scans(), 1);
}

#[tokio::test]
async fn renaming_a_socket_registers_and_deregisters_its_plugin() {
    let node = Node::running().await;
    let _fake = plugin_script("a").serve(node.path("s"));
    node.rename("s", "registry/s");
    node.wait_for_plugins(&["a"]).await;

    node.rename("registry/s", "registry/.s");
    node.wait_for_plugins(&[]).await;
}

#[tokio::test]
async fn renaming_a_directory_registers_and_deregisters_its_plugin() {
    let node = Node::running().await;
    let _fake = plugin_script("a").serve(node.mkdir("d/e").join("s"));
    node.rename("d", "registry/d");
    node.wait_for_plugins(&["a"]).await;

    node.rename("registry/d", "d");
    node.wait_for_plugins(&[]).await;
    eventually_async("the watches are removed", || {
        node.registry().statistics().watches() == FLAT_REGISTRY_WATCH_COUNT
    })
    .await;
}

#[tokio::test]
async fn a_symlink_is_registered_only_while_its_target_exists() {
    let node = Node::running().await;
    symlink(node.path("target"), node.path("registry/link")).unwrap();
    for name in ["first", "second"] {
        let target = plugin_script(name).serve(node.path("target"));
        node.wait_for_plugins(&[name]).await;
        target.unlink();
        node.wait_for_plugins(&[]).await;
    }
}

#[tokio::test]
async fn a_symlink_to_a_directory_or_to_itself_is_ignored() {
    let node = Node::running().await;
    let _unseen = plugin_script("unseen").serve(node.mkdir("dir").join("s"));
    symlink(node.path("dir"), node.path("registry/dir")).unwrap();
    symlink("loop", node.path("registry/loop")).unwrap();

    // The new directory triggers a scan, so both an event and a scan have seen the symlinks.
    let _marker = plugin_script("marker").serve(node.mkdir("registry/new").join("s"));
    node.wait_for_plugins(&["marker"]).await;
}

#[tokio::test]
async fn a_deleted_registry_directory_is_recreated() {
    let node = Node::running().await;
    let registry = node.path("registry");
    let _old = plugin_script("old").serve(registry.join("s"));
    node.wait_for_plugins(&["old"]).await;

    fs::remove_dir_all(&registry).unwrap();
    node.wait_for_plugins(&[]).await;
    eventually_async("the registry is re-created", || registry.is_dir()).await;

    let _new = plugin_script("new").serve(registry.join("s"));
    node.wait_for_plugins(&["new"]).await;
}

#[tokio::test]
async fn the_registry_directory_can_be_replaced_by_a_rename() {
    let node = Node::running().await;
    let _old = plugin_script("old").serve(node.path("registry/s"));
    node.wait_for_plugins(&["old"]).await;

    let _new = plugin_script("new").serve(node.mkdir("other").join("s"));
    node.rename("registry", "away");
    node.rename("other", "registry");
    node.wait_for_plugins(&["new"]).await;
}

#[tokio::test]
async fn an_inotify_overflow_loses_no_change() {
    let node = Node::running().await;
    let leaving = plugin_script("leaving").serve(node.path("registry/leaving"));
    node.wait_for_plugins(&["leaving"]).await;

    // The test's runtime has one thread, so the host reads no event until the test awaits. Each
    // rename queues two events.
    let queue_size = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    let queue_size: usize = queue_size.trim().parse().unwrap();
    fs::write(node.path("registry/a"), "").unwrap();
    for _ in 0..=queue_size / 4 {
        node.rename("registry/a", "registry/b");
        node.rename("registry/b", "registry/a");
    }

    leaving.unlink();
    let _arriving = plugin_script("arriving").serve(node.path("registry/arriving"));
    node.wait_for_plugins(&["arriving"]).await;
    assert!(node.registry().statistics().scans() > 1);
}

/// A Unix socket address is limited to 107 bytes.
#[tokio::test]
async fn a_path_over_107_bytes_registers() {
    let node = Node::running().await;
    let dir = node.mkdir(format!("registry/{}", "d".repeat(120)));
    let _long = plugin_script("long").serve(dir.join("s".repeat(120)));
    node.wait_for_plugins(&["long"]).await;
}

#[tokio::test]
async fn the_walk_is_bounded_in_depth() {
    let node = Node::stopped();
    let _deepest = plugin_script("deepest").serve(node.mkdir("registry/1/2/3/4/5/6/7/8").join("s"));
    let _too_deep =
        plugin_script("too-deep").serve(node.mkdir("registry/1/2/3/4/5/6/7/8/9").join("s"));
    let node = node.start(|builder| builder).await;
    node.wait_for_warning("over 8 levels deep").await;
    node.wait_for_plugins(&["deepest"]).await;
}

#[tokio::test]
async fn directories_beyond_the_watch_limit_are_polled() {
    let node = Node::stopped();
    for index in 0..400 {
        node.mkdir(format!("registry/wide{index}"));
    }
    // The shallowest directories get the watches, so this one has none.
    let unwatched = node.mkdir("registry/1/2/3");
    let node = node.start(|builder| builder).await;
    node.wait_for_warning("256 watches").await;
    assert_eq!(node.registry().statistics().watches(), 256);

    let _fake = plugin_script("unwatched").serve(unwatched.join("s"));
    node.wait_for_plugins(&["unwatched"]).await;
}

#[tokio::test]
async fn sockets_beyond_the_limit_wait_until_another_is_removed() {
    let node = Node::stopped()
        .start(|builder| builder.max_sockets(2))
        .await;
    let first = plugin_script("a").serve(node.path("registry/a"));
    let _second = plugin_script("b").serve(node.path("registry/b"));
    node.wait_for_plugins(&["a", "b"]).await;

    let _third = plugin_script("c").serve(node.path("registry/0"));
    node.wait_for_warning("over 2 sockets").await;
    node.wait_for_plugins(&["a", "b"]).await;

    first.shut_down();
    node.wait_for_plugins(&["b", "c"]).await;
}

#[tokio::test]
async fn a_scan_that_is_cut_short_keeps_its_plugins() {
    let node = Node::running().await;
    let _deep = plugin_script("deep").serve(node.mkdir("registry/a/b").join("s"));
    node.wait_for_plugins(&["deep"]).await;

    // The extra files are shallower than the plugin, so the walk stops before it reaches the
    // plugin.
    fill_with_hard_links(&node.mkdir("crowd"), 100_001);
    node.rename("crowd", "registry/crowd");
    node.wait_for_warning("100000 entries").await;
    node.wait_for_plugins(&["deep"]).await;
    assert_eq!(node.recorder.calls().deregister_reasons, []);
}

/// Fills a directory with hard links, which are faster to create than files.
fn fill_with_hard_links(dir: &Path, entries: usize) {
    /// ext4 allows 65,000 links to one file.
    const LINKS_PER_FILE: usize = 50_000;

    let mut original = dir.to_owned();
    for index in 0..entries {
        let path = dir.join(index.to_string());
        if index % LINKS_PER_FILE == 0 {
            fs::write(&path, "").unwrap();
            original = path;
        } else {
            fs::hard_link(&original, path).unwrap();
        }
    }
}

#[tokio::test]
async fn the_legacy_directory_is_watched_except_for_its_volumes() {
    let node = Node::stopped();
    let _volume = plugin_script("volume").serve(node.mkdir("plugins/kubernetes.io/csi").join("s"));
    let _similar = plugin_script("similar").serve(node.mkdir("plugins/kubernetes.io-x").join("s"));
    let legacy = node.path("plugins");
    let node = node.start(|builder| builder.legacy_dir(legacy)).await;

    let _live = plugin_script("live").serve(node.path("plugins/s"));
    node.wait_for_plugins(&["live", "similar"]).await;
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_scan_never_enters_a_mount_point() {
    #[tokio::main]
    async fn body() {
        let node = Node::stopped();
        // The registry itself may be a mount point.
        mount(
            &["-t", "tmpfs", "-o", "mode=755", "none"],
            &node.path("registry"),
        );
        // Use a bind mount of the same file system, which the device number cannot reveal as a
        // mount point.
        let source = node.mkdir("registry/.source");
        let volume = node.mkdir("registry/volume");
        mount(&["--bind", source.to_str().unwrap()], &volume);
        let _inside = plugin_script("inside").serve(node.mkdir("registry/volume/a").join("s"));
        let _outside = plugin_script("outside").serve(node.path("registry/s"));

        let node = node.start(|builder| builder).await;
        node.wait_for_plugins(&["outside"]).await;
        node.wait_for_warning("volume, which is a mount point")
            .await;
        let watches = node.registry().statistics().watches();
        assert_eq!(watches, FLAT_REGISTRY_WATCH_COUNT);
    }
    in_namespaces(body);
}

fn mount(arguments: &[&str], target: &Path) {
    let status = Command::new("mount").args(arguments).arg(target).status();
    assert!(status.unwrap().success());
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn without_inotify_the_host_polls_and_names_the_sysctl() {
    #[tokio::main]
    async fn body() {
        for limit in ["watches", "instances"] {
            // These limits belong to the test's own user namespace.
            fs::write(format!("/proc/sys/user/max_inotify_{limit}"), "0").unwrap();
            let node = Node::running().await;
            let sysctl = format!("fs.inotify.max_user_{limit}");
            node.wait_for_warning(&sysctl).await;

            let _late = plugin_script("late").serve(node.path("registry/s"));
            node.wait_for_plugins(&["late"]).await;
        }
    }
    in_namespaces(body);
}
