use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use nodeplug_testkit::isolation::{in_lab, in_namespaces};
use nodeplug_testkit::lab::{self, KUBELET_ROOT, NODE};
use nodeplug_testkit::{Process, Script, eventually};
use serde_json::{Value, json};

use crate::fixture::Root;

const WIDGET: &str = "example.com/widget";

fn widgets(root: &Root) -> Value {
    root.run("device list -o json").ok().json()["resources"][0].take()
}

#[test]
fn devices_are_listed_allocated_awaited_and_released() {
    let root = Root::new();
    let (mut host, mut mock) = (
        root.host(""),
        root.spawn("mock device --count 3 --unhealthy 1"),
    );
    let allocation = root
        .run(&format!(
            "device allocate {WIDGET} --owner a --wait 60s -o json"
        ))
        .ok()
        .json();
    let expected = json!({
        "resource": WIDGET, "owner": "a", "deviceIds": ["widget-1"], "envs": {"WIDGETS": "widget-1"},
        "mounts": [], "devices": [], "annotations": {}, "cdiDevices": [],
    });
    assert_eq!(allocation, expected);
    let listed = widgets(&root);
    assert_eq!(
        json!([
            listed["capacity"],
            listed["allocatable"],
            listed["free"],
            listed["devices"][1]["owner"]
        ]),
        json!([3, 2, 1, "a"])
    );
    root.run(&format!("device allocate {WIDGET} --owner b --count 2"))
        .fails(1, "has 1 free");
    root.run("device allocate example.com/other --owner b")
        .fails(1, "no plugin offers");

    host.kill();
    mock.terminate();
    let _host = root.host("");
    assert_eq!(widgets(&root)["state"], "awaited");
    root.run(&format!("device allocate {WIDGET} --owner b"))
        .fails(1, "is awaited");
    assert!(
        root.run("device release --owner a")
            .ok()
            .stdout
            .contains("released 1")
    );
}

#[test]
fn claims_are_prepared_and_unprepared() {
    let root = Root::new();
    let _host = root.host("--with-samples");
    root.run("wait dra.example.com").ok();
    let prepared = root
        .run("dra prepare dra.example.com --claim shop/a:uid-1 -o json")
        .ok()
        .json();
    assert_eq!(
        prepared["claims"][0]["devices"][0]["cdiDeviceIds"],
        json!(["dra.example.com/gadget=uid-1"])
    );
    root.run("dra unprepare dra.example.com --claim shop/a:uid-1")
        .ok();
    root.run("dra prepare other --claim a")
        .fails(1, "no DRA driver");
    let _fake = root.serve("fake", Script::dra("fake"));
    root.run("wait fake").ok();
    assert!(
        root.run("dra prepare fake --claim good --claim bad")
            .fails(1, "")
            .stdout
            .contains("no such device")
    );
}

#[test]
fn killing_the_host_loses_no_device_and_doubles_none() {
    let root = Root::new();
    let _mock = root.spawn("mock device --count 5000");
    let mut rng = fastrand::Rng::with_seed(1);
    let mut confirmed = BTreeMap::new();
    for round in 0..15 {
        let mut host = root.host("");
        root.run(&format!("wait {WIDGET}")).ok();
        let client = |client| {
            let attempts =
                (0..).map(|attempt| (format!("{round}-{client}-{attempt}"), attempt % 3 == 2));
            let results = attempts.map_while(|(owner, release)| {
                let ran = root.run(&format!(
                    "device allocate {WIDGET} --count 2 --owner {owner} -o json"
                ));
                let ids = (ran.code == 0).then(|| ran.json()["deviceIds"].take())?;
                // An owner whose release was cut off may or may not have its devices.
                let released = release
                    && (root.run(&format!("device release --owner {owner}")).code == 0)
                        .then_some(true)?;
                Some((owner, if released { Value::Null } else { ids }))
            });
            results.collect::<Vec<_>>()
        };
        std::thread::scope(|scope| {
            let clients = [0, 1, 2].map(|index| scope.spawn(move || client(index)));
            std::thread::sleep(Duration::from_micros(rng.u64(..200_000)));
            host.kill();
            confirmed.extend(
                clients
                    .into_iter()
                    .flat_map(|client| client.join().unwrap()),
            );
        });
    }
    let _host = root.host("");
    root.run(&format!("wait {WIDGET}")).ok();
    let listed = widgets(&root);
    let held: BTreeMap<_, _> = listed["allocations"]
        .as_array()
        .unwrap()
        .iter()
        .map(|held| (held["owner"].as_str().unwrap(), &held["deviceIds"]))
        .collect();
    assert!(!confirmed.is_empty());
    for (owner, ids) in &confirmed {
        assert_eq!(
            held.get(owner.as_str()).copied().unwrap_or(&Value::Null),
            ids,
            "{owner}"
        );
    }
    let ids = BTreeSet::from_iter(
        held.values()
            .flat_map(|ids| ids.as_array().unwrap())
            .map(Value::to_string),
    );
    assert_eq!(
        (ids.len(), &listed["free"]),
        (2 * held.len(), &json!(5000 - ids.len()))
    );
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_full_disk_leaves_the_devices_free() {
    in_namespaces(|| {
        let root = Root::new();
        assert!(
            Command::new("mount")
                .args(["-t", "tmpfs", "-o", "size=64k", "none"])
                .arg(root.path(""))
                .status()
                .unwrap()
                .success()
        );
        let _host = root.host("--with-samples");
        let allocate = |owner| {
            root.run(&format!(
                "device allocate {WIDGET} --owner {owner} --wait 60s"
            ))
        };
        allocate("a").ok();
        fs::write(root.path("filler"), [0; 1 << 20]).unwrap_err();
        allocate("b")
            .fails(1, "No space left")
            .fails(1, "device-allocations.json");
        assert_eq!(widgets(&root)["free"], 3);
        fs::remove_file(root.path("filler")).unwrap();
        allocate("b").ok();
    });
}

/// Compares the Node's counts while the plugin runs and after it was killed.
pub(crate) fn counts_equal_the_kubelets(resource: &str, start: fn(&Root) -> Process) {
    let observe = |root: &Root| {
        let counts = || {
            ["capacity", "allocatable"].map(|field| lab::node()["status"][field][resource].clone())
        };
        let mut plugin = start(root);
        eventually("it is counted", || {
            !counts().contains(&Value::Null) && !counts().contains(&json!("0"))
        });
        let running = counts();
        plugin.kill();
        lab::expect_allocatable(resource, "0");
        [running, counts()]
    };
    in_lab(&["--kubelet"], || {
        let by_kubelet = observe(&Root::at(KUBELET_ROOT));
        lab::control("stop-kubelet");
        lab::kubectl(&format!("delete node {NODE}"));
        lab::create_node();
        let root = Root::new();
        let _host = root.node_host("--force --resync-period 100ms");
        assert_eq!(observe(&root), by_kubelet);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_nodes_counts_equal_the_kubelets() {
    counts_equal_the_kubelets(WIDGET, |root| {
        root.spawn("mock device --count 2000 --unhealthy 1")
    });
}

fn slices_go_after_their_driver(start: fn(&Root, &str) -> Process) {
    lab::create_node();
    for (name, driver, node) in [
        ("leaves", "leaves", NODE),
        ("returns", "returns", NODE),
        ("orphan", "orphan", NODE),
        ("elsewhere", "leaves", "other"),
    ] {
        let spec = json!({"driver": driver, "nodeName": node, "pool": {"name": "p", "generation": 1, "resourceSliceCount": 1}});
        lab::create(
            &json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": name}, "spec": spec}),
        );
    }
    let root = Root::new();
    let _host = start(&root, "--orphan-grace 1s");
    let fakes = ["returns", "leaves"].map(|name| root.serve(name, Script::dra(name)));
    ["returns", "leaves"]
        .into_iter()
        .for_each(|name| drop(root.run(&format!("wait {name}")).ok()));
    let left = Instant::now();
    let [returns, killed] = fakes;
    returns.uninstall();
    drop(killed);
    eventually("only the dead socket is left", || root.plugins().len() == 1);
    let _back = root.serve("returns", Script::dra("returns"));
    let slices = || lab::kubectl("get resourceslices -o jsonpath={.items[*].metadata.name}");
    eventually("the slice of the driver that left is gone", || {
        !slices().contains("leaves")
    });
    assert!(left.elapsed() >= Duration::from_secs(30));
    eventually("the orphan's is gone too", || {
        slices() == "elsewhere returns"
    });
}

crate::publish::under_both_identities!(slices_go_after_their_driver);
