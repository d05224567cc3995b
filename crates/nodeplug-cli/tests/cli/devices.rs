//! Tests of `nodeplug device`, and of the device counts in the Node's status.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nodeplug_testkit::disks::{fill_disk, mount_small_disk, mount_tmpfs};
use nodeplug_testkit::isolation::{in_lab, in_namespaces};
use nodeplug_testkit::lab::{self, KUBELET_ROOT, NODE};
use nodeplug_testkit::{Process, eventually};
use serde_json::{Value, json};

use crate::fixture::{CommandOutput, Root};

/// The resource of `nodeplug mock device`.
const WIDGET: &str = "example.com/widget";
const ALLOCATION_FILE: &str = "device-allocations.json";

pub(crate) fn allocate(root: &Root, flags: &str) -> CommandOutput {
    root.run(&format!("device allocate {WIDGET} {flags}"))
}

/// Returns the entry of the only resource in `device list`.
fn listed_resource(root: &Root) -> Value {
    root.run("device list -o json").succeeds().json()["resources"][0].take()
}

/// A host with three devices: one unhealthy, one allocated to the owner `a`, and one free.
struct Fixture {
    host: Process,
    mock: Process,
    /// What `device allocate` printed for `a`.
    allocation: Value,
    root: Root,
}

impl Fixture {
    fn start() -> Self {
        let root = Root::new();
        let host = root.start_host("");
        let mock = root.spawn("mock device --count 3 --unhealthy 1");
        let allocation = allocate(&root, "--owner a --wait 60s -o json")
            .succeeds()
            .json();
        Self {
            host,
            mock,
            allocation,
            root,
        }
    }

    fn restart_without_the_plugin(&mut self) {
        self.host.kill();
        self.mock.terminate();
        self.host = self.root.start_host("");
    }
}

#[test]
fn an_allocation_has_a_healthy_device_and_the_plugins_response() {
    let fixture = Fixture::start();

    let expected = json!({
        "resource": WIDGET,
        "owner": "a",
        "deviceIds": ["widget-1"],
        "envs": {"WIDGETS": "widget-1"},
        "mounts": [],
        "devices": [],
        "annotations": {},
        "cdiDevices": [],
    });
    assert_eq!(fixture.allocation, expected);
}

#[test]
fn the_list_has_the_counts_and_the_owners() {
    let fixture = Fixture::start();

    let listed = listed_resource(&fixture.root);

    assert_eq!(listed["capacity"], 3);
    assert_eq!(listed["allocatable"], 2);
    assert_eq!(listed["free"], 1);
    assert_eq!(listed["devices"][1]["owner"], "a");
}

#[test]
fn a_request_for_more_devices_than_are_free_is_refused() {
    let fixture = Fixture::start();
    allocate(&fixture.root, "--owner b --count 2").fails(1, "has 1 free");
}

#[test]
fn a_resource_that_no_plugin_offers_is_refused() {
    let fixture = Fixture::start();
    let output = fixture
        .root
        .run("device allocate example.com/other --owner b");
    output.fails(1, "no plugin offers");
}

#[test]
fn after_a_restart_a_resource_awaits_its_plugin() {
    let mut fixture = Fixture::start();

    fixture.restart_without_the_plugin();

    assert_eq!(listed_resource(&fixture.root)["state"], "awaited");
    allocate(&fixture.root, "--owner b").fails(1, "is awaited");
}

#[test]
fn after_a_restart_devices_can_be_released_without_their_plugin() {
    let mut fixture = Fixture::start();

    fixture.restart_without_the_plugin();

    fixture
        .root
        .run("device release --owner a")
        .succeeds()
        .prints("released 1");
}

/// The IDs of each owner's devices.
type DevicesByOwner = BTreeMap<String, Vec<String>>;

fn device_ids(allocation: &Value) -> Vec<String> {
    serde_json::from_value(allocation["deviceIds"].clone()).unwrap()
}

/// Allocates two devices to one new owner after another, and releases every third owner, until a
/// command fails. Returns the allocations that the host confirmed. A released owner has no IDs.
fn allocate_until_failure(root: &Root, client: &str, has_allocated: &AtomicBool) -> DevicesByOwner {
    let mut confirmed = DevicesByOwner::new();
    for attempt in 0.. {
        let owner = format!("{client}-{attempt}");
        let allocated = allocate(root, &format!("--count 2 --owner {owner} -o json"));
        if allocated.code != 0 {
            break;
        }

        let mut ids = device_ids(&allocated.json());
        if attempt % 3 == 2 {
            // If the release was interrupted, the owner may or may not still have its devices.
            if root.run(&format!("device release --owner {owner}")).code != 0 {
                break;
            }
            ids.clear();
        }
        confirmed.insert(owner, ids);
        has_allocated.store(true, Ordering::Relaxed);
    }
    confirmed
}

/// Starts a host that three clients keep busy, and kills it `lifetime` after its first allocation.
fn kill_a_busy_host(root: &Root, round: u32, lifetime: Duration) -> DevicesByOwner {
    let mut host = root.start_host("");
    root.run(&format!("wait {WIDGET}")).succeeds();
    let has_allocated = &AtomicBool::new(false);

    std::thread::scope(move |scope| {
        let mut clients = Vec::new();
        for index in 0..3 {
            let name = format!("{round}-{index}");
            clients.push(scope.spawn(move || allocate_until_failure(root, &name, has_allocated)));
        }
        eventually("the host has confirmed an allocation", || {
            has_allocated.load(Ordering::Relaxed)
        });
        std::thread::sleep(lifetime);
        host.kill();

        let mut confirmed = DevicesByOwner::new();
        for client in clients {
            confirmed.extend(client.join().unwrap());
        }
        confirmed
    })
}

#[test]
fn killing_the_host_never_loses_or_double_allocates_a_device() {
    const DEVICES: usize = 5000;
    let root = Root::new();
    let _mock = root.spawn(&format!("mock device --count {DEVICES}"));

    let mut rng = fastrand::Rng::with_seed(1);
    let mut confirmed = DevicesByOwner::new();
    for round in 0..15 {
        let lifetime = Duration::from_micros(rng.u64(..200_000));
        confirmed.extend(kill_a_busy_host(&root, round, lifetime));
    }
    assert!(confirmed.len() >= 15);

    let _host = root.start_host("");
    root.run(&format!("wait {WIDGET}")).succeeds();
    let listed = listed_resource(&root);
    let mut held = DevicesByOwner::new();
    for allocation in listed["allocations"].as_array().unwrap() {
        let owner = allocation["owner"].as_str().unwrap();
        held.insert(owner.into(), device_ids(allocation));
    }

    for (owner, ids) in &confirmed {
        let expected = if ids.is_empty() { None } else { Some(ids) };
        assert_eq!(held.get(owner), expected, "{owner}");
    }
    let distinct: BTreeSet<_> = held.values().flatten().collect();
    assert_eq!(distinct.len(), 2 * held.len());
    assert_eq!(listed["free"], DEVICES - distinct.len());
}

fn owners_on_disk(root: &Root) -> Vec<Value> {
    let bytes = fs::read(root.path(ALLOCATION_FILE)).unwrap();
    let file: Value = serde_json::from_slice(&bytes).unwrap();
    let allocations = file["allocations"].as_array().unwrap().iter();
    allocations
        .map(|allocation| allocation["owner"].clone())
        .collect()
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_release_on_a_full_disk_survives_a_change_to_the_allocation_file() {
    in_namespaces(|| {
        let root = Root::new();
        mount_small_disk(&root.path(""));
        let _host = root.start_host("--with-samples");
        allocate(&root, "--owner a --wait 60s").succeeds();
        allocate(&root, "--owner b").succeeds();
        let filler = fill_disk(&root.path(""));
        root.run("device release --owner a").succeeds();
        let warning = root.wait_for_warning(r#"release of "a" has taken effect"#);
        assert!(!warning.contains("nothing has changed"), "{warning}");

        rustix::fs::chmod(root.path(ALLOCATION_FILE), 0o400.into()).unwrap();

        // This request makes the host read the file again.
        allocate(&root, "--owner c").fails(1, "No space left");
        let expected = json!([{"owner": "b", "deviceIds": ["widget-1"]}]);
        assert_eq!(listed_resource(&root)["allocations"], expected);
        drop(filler);
        eventually("the release is written", || owners_on_disk(&root) == ["b"]);
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_release_is_written_once_an_inode_is_free() {
    in_namespaces(|| {
        let root = Root::new();
        mount_tmpfs(&root.path(""), c"nr_inodes=64,mode=755");
        fs::create_dir(root.path("filler")).unwrap();
        let _host = root.start_host("--with-samples");
        allocate(&root, "--owner a --wait 60s").succeeds();
        // Changes in a subdirectory send the host no event.
        let create = |index| fs::write(root.path(format!("filler/{index}")), "");
        (0..64).try_for_each(create).unwrap_err();
        root.run("device release --owner a").succeeds();

        fs::remove_file(root.path("filler/0")).unwrap();

        eventually("the release is written", || {
            owners_on_disk(&root).is_empty()
        });
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_release_resolves_a_conflict_on_a_full_disk() {
    in_namespaces(|| {
        for (released, kept) in [("a", "b"), ("b", "a")] {
            let root = Root::new();
            mount_small_disk(&root.path(""));
            let mut host = root.start_host("--with-samples");
            allocate(&root, "--owner a --wait 60s").succeeds();
            let backup = fs::read(root.path(ALLOCATION_FILE)).unwrap();
            root.run("device release --owner a").succeeds();
            allocate(&root, "--owner b").succeeds();
            root.write(ALLOCATION_FILE, backup);
            allocate(&root, "--owner c").fails(1, "conflicts");
            let filler = fill_disk(&root.path(""));

            root.run(&format!("device release --owner {released}"))
                .succeeds();

            drop(filler);
            eventually("the release is written", || root.warnings().is_empty());
            host.kill();
            let _host = root.start_host("");
            let expected = json!([{"owner": kept, "deviceIds": ["widget-0"]}]);
            assert_eq!(listed_resource(&root)["allocations"], expected);
        }
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn an_allocation_that_fails_on_a_full_disk_leaves_the_devices_free() {
    in_namespaces(|| {
        let root = Root::new();
        mount_small_disk(&root.path(""));
        let _host = root.start_host("--with-samples");
        allocate(&root, "--owner a --wait 60s").succeeds();

        let filler = fill_disk(&root.path(""));
        allocate(&root, "--owner b --wait 60s")
            .fails(1, "No space left")
            .fails(1, "device-allocations.json");
        assert_eq!(listed_resource(&root)["free"], 3);

        drop(filler);
        allocate(&root, "--owner b --wait 60s").succeeds();
    });
}

/// A resource's counts in the Node's status.
#[derive(Debug, PartialEq)]
struct Counts {
    capacity: Value,
    allocatable: Value,
}

impl Counts {
    fn read(resource: &str) -> Self {
        let status = &lab::node()["status"];
        Self {
            capacity: status["capacity"][resource].clone(),
            allocatable: status["allocatable"][resource].clone(),
        }
    }

    fn has_devices(&self) -> bool {
        let is_positive = |count: &Value| !count.is_null() && count != "0";
        is_positive(&self.capacity) && is_positive(&self.allocatable)
    }
}

#[derive(Debug, PartialEq)]
struct CountsBeforeAndAfterKill {
    while_running: Counts,
    after_kill: Counts,
}

fn read_counts_before_and_after_kill(
    resource: &str,
    mut plugin: Process,
) -> CountsBeforeAndAfterKill {
    eventually("the Node lists the devices", || {
        Counts::read(resource).has_devices()
    });
    let while_running = Counts::read(resource);

    plugin.kill();
    lab::expect_allocatable(resource, "0");
    CountsBeforeAndAfterKill {
        while_running,
        after_kill: Counts::read(resource),
    }
}

/// Runs a plugin under the kubelet and then under nodeplug, and compares the Node's counts.
pub(crate) fn assert_counts_match_kubelet(resource: &str, start_plugin: fn(&Root) -> Process) {
    in_lab(&["--kubelet"], || {
        let under_kubelet =
            read_counts_before_and_after_kill(resource, start_plugin(&Root::at(KUBELET_ROOT)));

        lab::run_command("stop-kubelet");
        lab::kubectl(&format!("delete node {NODE}"));
        lab::create_node();
        let root = Root::new();
        let _host = root.start_host_as_node("--force --resync-period 100ms");
        let under_nodeplug = read_counts_before_and_after_kill(resource, start_plugin(&root));

        assert_eq!(under_nodeplug, under_kubelet);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_nodes_counts_match_those_under_the_kubelet() {
    assert_counts_match_kubelet(WIDGET, |root| {
        root.spawn("mock device --count 2000 --unhealthy 1")
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn counts_left_by_a_kubelet_are_zeroed_but_manually_added_ones_are_kept() {
    in_lab(&["--kubelet"], || {
        let patch = r#"{"status":{"capacity":{"example.com/dongle":"4"}}}"#;
        lab::kubectl(&format!(
            "patch node {NODE} --subresource status -p {patch}"
        ));
        let _plugin = Root::at(KUBELET_ROOT).spawn("mock device --count 3");
        lab::expect_allocatable(WIDGET, "3");
        lab::expect_allocatable("example.com/dongle", "4");
        lab::run_command("stop-kubelet");

        let root = Root::new();
        let _host = root.start_host_as_node("--force --orphan-grace 0s");

        lab::expect_allocatable(WIDGET, "0");
        let status = lab::node()["status"].take();
        assert_eq!(status["capacity"][WIDGET], "0");
        assert_eq!(status["capacity"]["example.com/dongle"], "4");
        assert_eq!(status["allocatable"]["example.com/dongle"], "4");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn counts_left_by_nodeplug_are_zeroed_after_the_allocation_file_is_lost() {
    in_lab(&[], || {
        lab::create_node();
        let old_root = Root::new();
        let mut host = old_root.start_host_as_node("");
        let _plugin = old_root.spawn("mock device --count 3");
        lab::expect_allocatable(WIDGET, "3");
        host.kill();

        let root = Root::new();
        let _host = root.start_host_as_node("--orphan-grace 0s");

        lab::expect_allocatable(WIDGET, "0");
    });
}

#[test]
fn deleting_or_restoring_the_allocation_file_just_before_shutdown_loses_no_allocation() {
    for is_deleted in [true, false] {
        let root = Root::new();
        let mut host = root.start_host("--with-samples");
        let file = root.path("device-allocations.json");
        allocate(&root, "--owner a --wait 60s").succeeds();
        let backup = fs::read(&file).unwrap();
        allocate(&root, "--owner b").succeeds();

        if is_deleted {
            fs::remove_file(file).unwrap();
        } else {
            fs::write(file, backup).unwrap();
        }
        assert_eq!(host.terminate(), Some(0));

        assert!(host.log().contains("WARN"), "{}", host.log());
        let _host = root.start_host("--with-samples");
        let third = allocate(&root, "--owner c --wait 60s -o json")
            .succeeds()
            .json();
        assert_eq!(third["deviceIds"], json!(["widget-2"]));
    }
}

#[test]
fn a_backup_that_is_restored_while_the_host_is_stopped_loses_no_allocation() {
    let root = Root::new();
    let mut host = root.start_host("--with-samples");
    allocate(&root, "--owner a --wait 60s").succeeds();
    let backup = fs::read(root.path("device-allocations.json")).unwrap();
    allocate(&root, "--owner b").succeeds();
    assert_eq!(host.terminate(), Some(0));

    root.write("device-allocations.json", backup);

    let _host = root.start_host("--with-samples");
    let next = allocate(&root, "--owner c --wait 60s -o json")
        .succeeds()
        .json();
    assert_eq!(next["deviceIds"], json!(["widget-2"]));
}

#[test]
fn allocating_with_only_unhealthy_devices_reports_that_they_are_unhealthy() {
    let root = Root::new();
    let _host = root.start_host("");
    let _mock = root.spawn("mock device --count 2 --unhealthy 2");

    let output = allocate(&root, "--owner a --wait 60s").fails(1, "unhealthy");

    assert!(!output.stderr.contains("release"), "{output:?}");
}
