use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use futures_util::FutureExt;
use nodeplug::flex::{Drivers, Executable, Prober};
use nodeplug::{Change, PluginStatus, Registry, State};
use nodeplug_testkit::eventually_async;
use tempfile::TempDir;
use tokio::task::JoinSet;

use crate::{read, write};

struct Node {
    _prober: JoinSet<()>,
    registry: Registry,
    drivers: Drivers,
    root: TempDir,
}

impl Node {
    /// Nothing runs until the test first awaits.
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        let prober = Prober::new(root.path().join("plugins"));
        let (registry, drivers) = (prober.registry(), prober.drivers());
        Self {
            _prober: JoinSet::from_iter([prober.run(std::future::pending())]),
            registry,
            drivers,
            root,
        }
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.root.path().join(relative)
    }

    fn script(&self, name: &str, attach: bool, first: &str) -> String {
        let reply = format!(r#"{{"status":"Success","capabilities":{{"attach":{attach}}}}}"#);
        format!(
            "#!/bin/sh\necho >>{:?}\n{first}\necho '{reply}'",
            self.path(name)
        )
    }

    fn install(&self, name: &str, attach: bool, first: &str) {
        let executable = Executable::new(self.path("plugins"), &format!("v/{name}")).unwrap();
        executable
            .install(self.script(name, attach, first).as_bytes())
            .unwrap();
    }

    fn inits(&self, name: &str) -> usize {
        read(self.path(name)).len()
    }

    fn status(&self, name: &str) -> Option<PluginStatus> {
        self.registry
            .snapshot()
            .plugins()
            .iter()
            .find(|plugin| plugin.name() == Some(&format!("v/{name}")))
            .cloned()
    }

    async fn expect(&self, name: &str, state: Option<State>) {
        eventually_async(&format!("{name} is {state:?}"), || {
            self.status(name).map(|s| s.state()) == state
        })
        .await;
    }

    async fn expect_attach(&self, name: &str, attach: bool) {
        let capability = || Some(self.status(name)?.capabilities()?.attach());
        eventually_async(&format!("{name} has attach: {attach}"), || {
            capability() == Some(attach)
        })
        .await;
    }
}

#[tokio::test]
async fn a_driver_is_added_upgraded_and_removed_and_others_are_left_alone() {
    let node = Node::new();
    node.install("other", true, "");
    node.registry.synced().await;
    let mut changes = node.registry.subscribe();
    changes.next().await;
    for attach in [true, false] {
        node.install("a", attach, "");
        node.expect_attach("a", attach).await;
        assert_eq!(
            node.drivers
                .get("v/a")
                .await
                .unwrap()
                .capabilities()
                .attach(),
            attach
        );
    }
    fs::rename(node.path("plugins/v~a"), node.path("away")).unwrap();
    node.expect("a", None).await;
    assert!(node.drivers.get("v/a").await.is_none());
    let seen: Vec<_> = std::iter::from_fn(|| changes.next().now_or_never()).collect();
    assert!(
        matches!(
            seen[..],
            [
                ..,
                Change::Updated(_),
                Change::Upgraded(_),
                Change::Removed(_)
            ]
        ),
        "{seen:?}"
    );
    assert_eq!(node.inits("other"), 1);
    fs::remove_file(node.path("plugins/v~other/other")).unwrap();
    node.expect("other", None).await;
}

#[tokio::test]
async fn clumsy_installs_end_with_the_driver_loaded() {
    let node = Node::new();
    node.registry.synced().await;
    write(&node.path("plugins/v~a/README"), "644", "");
    node.expect("a", Some(State::Failed)).await;
    let file = write(
        &node.path("plugins/v~a/a"),
        "644",
        &node.script("a", true, ". \"${0%/*}/lib/helper\""),
    );
    eventually_async("it asks for chmod", || {
        node.status("a").unwrap().error().unwrap().contains("chmod")
    })
    .await;
    fs::set_permissions(file, fs::Permissions::from_mode(0o755)).unwrap();
    eventually_async("it asks for its helper", || {
        node.status("a")
            .unwrap()
            .error()
            .unwrap()
            .contains("helper")
    })
    .await;
    write(&node.path("plugins/v~a/lib/helper"), "644", "");
    node.expect("a", Some(State::Registered)).await;
}

#[tokio::test]
async fn a_failed_upgrade_is_not_the_old_driver() {
    let node = Node::new();
    node.install("a", true, "");
    node.expect_attach("a", true).await;
    node.install("a", true, "exit 1");
    node.expect("a", Some(State::Failed)).await;
    assert!(
        node.drivers.get("v/a").await.is_none()
            && node.status("a").unwrap().capabilities().is_none()
    );
}

#[tokio::test]
async fn a_burst_costs_few_inits_and_its_last_change_counts() {
    let node = Node::new();
    node.registry.synced().await;
    let started = std::time::Instant::now();
    for _ in 0..300 {
        node.install("a", true, "");
        tokio::task::yield_now().await;
    }
    node.install("a", false, "");
    node.expect_attach("a", false).await;
    assert!(
        node.inits("a") as u64 <= 6 + 2 * started.elapsed().as_secs(),
        "{}",
        node.inits("a")
    );
}

#[tokio::test]
async fn a_look_up_waits_for_the_first_scan_but_not_for_a_hung_driver() {
    let node = Node::new();
    node.install("hung", true, "sleep 600");
    node.install("a", true, "");
    assert!(node.drivers.get("v/a").await.is_some());
    assert_eq!(node.status("hung").unwrap().state(), State::Pending);
    assert!(node.drivers.get("v/absent").await.is_none());
    assert!(
        node.status("hung")
            .unwrap()
            .error()
            .unwrap()
            .contains("init did not end within 10s")
    );
}

#[tokio::test]
async fn dot_files_and_a_drivers_own_writes_come_to_rest() {
    let node = Node::new();
    node.install("a", true, "");
    node.install("chatty", true, "echo >>\"$0.log\"");
    node.registry.synced().await;
    write(&node.path("plugins/v~a/.a"), "755", "");
    write(
        &node.path("plugins/.v~b/b"),
        "755",
        &node.script("b", true, ""),
    );
    // This driver's pace is the clock by which the others would have run again.
    for round in 0..8 {
        node.install("clock", round % 2 == 0, "");
        node.expect_attach("clock", round % 2 == 0).await;
    }
    assert_eq!([node.inits("a"), node.inits("b")], [1, 0]);
    assert!(node.inits("chatty") <= 4, "{}", node.inits("chatty"));
}

#[tokio::test]
async fn a_hung_init_gives_way_to_its_fix() {
    let node = Node::new();
    node.install("a", true, "sleep 600");
    eventually_async("init has started", || node.inits("a") == 1).await;
    node.install("a", false, "");
    node.expect_attach("a", false).await;
    assert_eq!(
        node.registry.statistics().failures(),
        0,
        "it did not wait for the deadline"
    );
}

#[tokio::test]
async fn a_deleted_directory_is_made_again() {
    let node = Node::new();
    node.install("a", true, "");
    node.expect_attach("a", true).await;
    fs::remove_dir_all(node.path("plugins")).unwrap();
    node.expect("a", None).await;
    eventually_async("it is back", || node.path("plugins").is_dir()).await;
    node.install("a", false, "");
    node.expect_attach("a", false).await;
}
