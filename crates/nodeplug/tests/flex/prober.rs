//! The prober tracks drivers as they are installed, upgraded and removed.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use nodeplug::flex::{Drivers, Executable, Prober};
use nodeplug::{Change, PluginStatus, Registry, State};
use nodeplug_testkit::{eventually_async, skip_time};
use tempfile::TempDir;
use tokio_util::task::AbortOnDropHandle;

use crate::fixture::{read_or_empty, write_from_subprocess};

/// The behaviour of a driver's `init`. Tests distinguish two versions of a driver by `attach`.
#[derive(Clone, Copy)]
struct Init {
    attach: bool,
    /// A shell command that the driver runs before it replies.
    command: &'static str,
}

const ATTACHING: Init = Init::with_command("");
const NOT_ATTACHING: Init = Init {
    attach: false,
    ..ATTACHING
};
const HANGING: Init = Init::with_command("sleep 600");

impl Init {
    const fn with_command(command: &'static str) -> Self {
        Self {
            attach: true,
            command,
        }
    }
}

/// A prober that watches the directory `plugins`. Every driver has the vendor `v`, and the methods
/// take a driver's name without that prefix.
struct Node {
    _prober: AbortOnDropHandle<()>,
    registry: Registry,
    drivers: Drivers,
    root: TempDir,
}

impl Node {
    /// Spawns the prober. It does not run until the test first awaits.
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        let prober = Prober::new(root.path().join("plugins"));
        Self {
            registry: prober.registry(),
            drivers: prober.drivers(),
            _prober: AbortOnDropHandle::new(tokio::spawn(prober.run(std::future::pending()))),
            root,
        }
    }

    /// Returns a node whose prober has finished its first scan and found no drivers.
    async fn synced() -> Self {
        let node = Self::new();
        node.registry.synced().await;
        node
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.root.path().join(relative)
    }

    /// Returns a driver script that appends one byte to a file at each run.
    /// [`init_count`](Self::init_count) counts those bytes.
    fn script(&self, name: &str, Init { attach, command }: Init) -> String {
        let counter = self.path(name);
        let reply = format!(r#"{{"status":"Success","capabilities":{{"attach":{attach}}}}}"#);
        format!("#!/bin/sh\necho >>{counter:?}\n{command}\necho '{reply}'")
    }

    fn init_count(&self, name: &str) -> usize {
        read_or_empty(self.path(name)).len()
    }

    fn install(&self, name: &str, init: Init) {
        let executable = Executable::new(self.path("plugins"), &format!("v/{name}")).unwrap();
        executable
            .install(self.script(name, init).as_bytes())
            .unwrap();
    }

    async fn install_and_wait(&self, name: &str, init: Init) {
        self.install(name, init);
        eventually_async(&format!("{name} has attach: {}", init.attach), || {
            let capabilities = self.status(name).and_then(|status| status.capabilities());
            capabilities.is_some_and(|capabilities| capabilities.attach() == init.attach)
        })
        .await;
    }

    fn status(&self, name: &str) -> Option<PluginStatus> {
        let name = format!("v/{name}");
        let snapshot = self.registry.snapshot();
        let mut plugins = snapshot.plugins().iter();
        plugins.find(|plugin| plugin.name() == Some(&name)).cloned()
    }

    async fn wait_for_state(&self, name: &str, state: State) {
        eventually_async(&format!("{name} is {state}"), || {
            self.status(name)
                .is_some_and(|status| status.state() == state)
        })
        .await;
    }

    async fn wait_for_error(&self, name: &str, text: &str) {
        eventually_async(&format!("the error of {name} has {text:?}"), || {
            self.status(name).unwrap().error().unwrap().contains(text)
        })
        .await;
    }

    async fn wait_until_removed(&self, name: &str) {
        eventually_async(&format!("{name} is removed"), || {
            self.status(name).is_none()
        })
        .await;
    }

    /// Upgrades an unrelated driver, `clock`, often enough to hit its rate limit. By then, any
    /// driver that was going to run `init` again has done so.
    async fn wait_for_pending_inits(&self) {
        for _ in 0..4 {
            self.install_and_wait("clock", ATTACHING).await;
            self.install_and_wait("clock", NOT_ATTACHING).await;
        }
    }
}

#[tokio::test]
async fn a_lookup_returns_the_latest_installed_version() {
    let node = Node::synced().await;
    for init in [ATTACHING, NOT_ATTACHING] {
        node.install_and_wait("a", init).await;
        let driver = node.drivers.get("v/a").await.unwrap();
        assert_eq!(driver.capabilities().attach(), init.attach);
    }
}

#[tokio::test]
async fn removing_its_directory_unloads_a_driver() {
    let node = Node::new();
    node.install_and_wait("a", ATTACHING).await;
    fs::rename(node.path("plugins/v~a"), node.path("away")).unwrap();
    node.wait_until_removed("a").await;
    assert!(node.drivers.get("v/a").await.is_none());
}

#[tokio::test]
async fn removing_its_only_file_unloads_a_driver() {
    let node = Node::new();
    node.install_and_wait("a", ATTACHING).await;
    fs::remove_file(node.path("plugins/v~a/a")).unwrap();
    node.wait_until_removed("a").await;
}

async fn add_upgrade_and_remove(node: &Node) {
    node.install_and_wait("a", ATTACHING).await;
    node.install_and_wait("a", NOT_ATTACHING).await;
    fs::rename(node.path("plugins/v~a"), node.path("away")).unwrap();
    node.wait_until_removed("a").await;
}

#[tokio::test]
async fn a_subscriber_sees_the_addition_the_upgrade_and_the_removal() {
    let node = Node::synced().await;
    let mut subscription = node.registry.subscribe();
    let _snapshot = subscription.next().await;
    add_upgrade_and_remove(&node).await;

    let mut changes = Vec::new();
    while let Some(change) = subscription.next().now_or_never() {
        changes.push(change);
    }
    assert!(
        matches!(
            changes[..],
            [
                ..,
                Change::Updated(_),
                Change::Upgraded(_),
                Change::Removed(_)
            ]
        ),
        "{changes:?}"
    );
}

#[tokio::test]
async fn changes_to_one_driver_do_not_reload_another() {
    let node = Node::new();
    node.install("other", ATTACHING);
    node.registry.synced().await;
    add_upgrade_and_remove(&node).await;
    assert_eq!(node.init_count("other"), 1);
}

#[tokio::test]
async fn a_driver_that_is_installed_one_file_at_a_time_is_loaded() {
    let node = Node::synced().await;
    write_from_subprocess(&node.path("plugins/v~a/README"), "644", "");
    node.wait_for_state("a", State::Failed).await;

    let file = node.path("plugins/v~a/a");
    let needs_helper = Init::with_command(r#". "${0%/*}/lib/helper""#);
    write_from_subprocess(&file, "644", &node.script("a", needs_helper));
    node.wait_for_error("a", "chmod").await;

    fs::set_permissions(file, Permissions::from_mode(0o755)).unwrap();
    node.wait_for_error("a", "helper").await;

    write_from_subprocess(&node.path("plugins/v~a/lib/helper"), "644", "");
    node.wait_for_state("a", State::Registered).await;
}

#[tokio::test]
async fn a_failed_upgrade_unloads_the_old_driver() {
    let node = Node::new();
    node.install_and_wait("a", ATTACHING).await;
    node.install("a", Init::with_command("exit 1"));
    node.wait_for_state("a", State::Failed).await;
    assert!(node.drivers.get("v/a").await.is_none());
    assert_eq!(node.status("a").unwrap().capabilities(), None);
}

#[tokio::test]
async fn a_burst_of_installs_is_rate_limited_and_loads_the_last_version() {
    let node = Node::synced().await;
    let started = Instant::now();
    for _ in 0..300 {
        node.install("a", ATTACHING);
        tokio::task::yield_now().await;
    }
    node.install_and_wait("a", NOT_ATTACHING).await;

    // The rate limit allows a burst of four `init` calls, and then two per second. Allow two more
    // calls, because `as_secs` rounds down.
    let allowed = 6 + 2 * started.elapsed().as_secs();
    let inits = node.init_count("a") as u64;
    assert!(inits <= allowed, "{inits} inits, and {allowed} are allowed");
}

#[tokio::test]
async fn a_lookup_waits_for_its_driver_but_not_for_another_that_hangs() {
    let node = Node::new();
    node.install("hung", HANGING);
    node.install("a", ATTACHING);
    assert!(node.drivers.get("v/a").await.is_some());
    assert_eq!(node.status("hung").unwrap().state(), State::Pending);
}

#[tokio::test]
async fn a_lookup_returns_none_only_after_every_driver_has_been_tried() {
    let node = Node::new();
    node.install("hung", HANGING);
    let skip_past_deadline = async {
        eventually_async("init has started", || node.init_count("hung") > 0).await;
        skip_time(Duration::from_secs(10)).await;
    };
    let lookup = async {
        assert!(node.drivers.get("v/absent").await.is_none());
        node.status("hung").unwrap()
    };

    let (hung, ()) = tokio::join!(lookup, skip_past_deadline);

    assert!(
        hung.error().unwrap().contains("init timed out after 10s"),
        "{hung:?}"
    );
}

#[tokio::test]
async fn dot_files_and_dot_directories_cause_no_init() {
    let node = Node::new();
    node.install("a", ATTACHING);
    node.registry.synced().await;

    write_from_subprocess(&node.path("plugins/v~a/.a"), "755", "");
    write_from_subprocess(
        &node.path("plugins/.v~b/b"),
        "755",
        &node.script("b", ATTACHING),
    );
    node.wait_for_pending_inits().await;
    assert_eq!(node.init_count("a"), 1);
    assert_eq!(node.init_count("b"), 0);
}

#[tokio::test]
async fn a_driver_that_writes_into_its_directory_is_not_reloaded_endlessly() {
    let node = Node::new();
    node.install("logger", Init::with_command(r#"echo >>"$0.log""#));
    node.registry.synced().await;

    node.wait_for_pending_inits().await;
    let inits = node.init_count("logger");
    assert!(inits <= 4, "{inits} inits");
}

#[tokio::test]
async fn a_new_version_interrupts_a_hung_init() {
    let node = Node::new();
    node.install("a", HANGING);
    eventually_async("init has started", || node.init_count("a") == 1).await;

    node.install_and_wait("a", NOT_ATTACHING).await;
    let failures = node.registry.statistics().failures();
    assert_eq!(failures, 0, "the hung init ran until its deadline");
}

#[tokio::test]
async fn a_deleted_plugin_directory_is_recreated() {
    let node = Node::new();
    node.install_and_wait("a", ATTACHING).await;
    fs::remove_dir_all(node.path("plugins")).unwrap();
    node.wait_until_removed("a").await;

    eventually_async("the directory is recreated", || {
        node.path("plugins").is_dir()
    })
    .await;
    node.install_and_wait("a", NOT_ATTACHING).await;
}

#[tokio::test]
async fn a_slow_init_of_a_removed_driver_does_not_unload_its_successor() {
    const SLOW: Init =
        Init::with_command(r#"until [ -e "${0%/plugins/*}/go" ]; do sleep 0.01; done"#);
    let node = Node::synced().await;
    // An `init` that follows an interrupted one is allowed to finish. So after `SLOW` has
    // interrupted `HANGING`, a new version cannot interrupt `SLOW`.
    for (init, runs) in [(HANGING, 1), (SLOW, 2)] {
        node.install("a", init);
        eventually_async("init has started", || node.init_count("a") == runs).await;
    }
    fs::remove_dir_all(node.path("plugins/v~a")).unwrap();
    node.install_and_wait("clock", NOT_ATTACHING).await;
    node.install_and_wait("a", NOT_ATTACHING).await;

    fs::write(node.path("go"), "").unwrap();
    node.wait_for_pending_inits().await;

    let driver = node.drivers.get("v/a").await.unwrap();
    assert!(!driver.capabilities().attach());
}
