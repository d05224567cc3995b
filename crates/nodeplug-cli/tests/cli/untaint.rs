//! Tests `nodeplug untaint` against a real API server. The tests in `pods` run its manifest.

use std::net::TcpListener;
use std::thread;

use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::{Process, eventually, http_get, lab};
use serde_json::{Value, json};

use crate::fixture::{Root, metrics_address};
use crate::registrar::expect_probe;

const A: &str = "a/agent-not-ready";
/// The API server adds this taint to every new Node.
const NOT_READY: &str = "node.kubernetes.io/not-ready";

fn untaint(flags: &str) -> Process {
    let args = format!("untaint --metrics-address 127.0.0.1:0 {flags}");
    Root::new().spawn(args.trim_end())
}

fn ready_untaint(flags: &str) -> Process {
    let untaint = untaint(flags);
    expect_probe(&untaint, "/readyz", 200, "ok");
    untaint
}

fn create_node(name: &str, keys: &[&str]) {
    let taints: Vec<_> = keys
        .iter()
        .map(|key| json!({"key": key, "effect": "NoExecute"}))
        .collect();
    lab::create(&json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": {"taints": taints},
    }));
}

/// Writes the CSINode as the kubelet of the current Node would.
fn register(name: &str, drivers: &[&str]) {
    let uid = lab::get(&format!("node/{name}"))["metadata"]["uid"].take();
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid});
    let drivers: Vec<_> = drivers
        .iter()
        .map(|name| json!({"name": name, "nodeID": "n"}))
        .collect();
    let csinode = json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "CSINode",
        "metadata": {"name": name, "ownerReferences": [owner]},
        "spec": {"drivers": drivers},
    });
    lab::try_kubectl("apply -f -", &csinode.to_string()).unwrap();
}

fn keys(node: &str) -> Vec<String> {
    let keys = lab::kubectl(&format!(
        "get node {node} -o jsonpath={{.spec.taints[*].key}}"
    ));
    let mut keys: Vec<_> = keys.split_whitespace().map(String::from).collect();
    keys.retain(|key| key != NOT_READY);
    keys.sort();
    keys
}

#[track_caller]
fn expect_keys(node: &str, expected: &[&str]) {
    eventually(&format!("{node} has just {expected:?}"), || {
        keys(node) == expected
    });
}

pub(crate) fn removal_events() -> Vec<Value> {
    let mut list = lab::get("events --field-selector reason=TaintRemoved");
    serde_json::from_value(list["items"].take()).unwrap()
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn taints_of_any_effect_are_removed_with_an_event_even_if_added_later() {
    in_lab(&[], || {
        create_node("n", &[A, "b/agent-not-ready", "foreign"]);
        lab::kubectl(&format!("taint node n {A}=x:NoSchedule"));
        let mut untaint = ready_untaint("");
        untaint.wait_for_log("a/agent-not-ready:NoExecute stays, since a is not registered");

        register("n", &["a"]);
        expect_keys("n", &["b/agent-not-ready", "foreign"]);

        lab::kubectl(&format!("taint node n {A}:PreferNoSchedule"));
        expect_keys("n", &["b/agent-not-ready", "foreign"]);

        expect_probe(
            &untaint,
            "/metrics",
            200,
            "nodeplug_untaint_removals_total 3\n",
        );
        expect_probe(
            &untaint,
            "/metrics",
            200,
            "nodeplug_untaint_tainted_nodes 1\n",
        );
        assert_eq!(removal_events().len(), 3);
        let message = "Removed a/agent-not-ready:NoSchedule, since a is registered";
        assert!(lab::kubectl("describe node n").contains(message));
        assert_eq!(untaint.terminate(), Some(0));
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_rule_waits_for_all_its_drivers_and_resources() {
    in_lab(&[], || {
        let set_gpus = |count: &str| {
            let patch = json!({"status": {"allocatable": {"example.com/gpu": count}}});
            lab::kubectl(&format!("patch node n --subresource=status -p {patch}"));
        };
        create_node("n", &[A, "starting"]);
        set_gpus("0");
        let _untaint = ready_untaint("--rule starting=a,example.com/gpu");

        register("n", &["a"]);
        expect_keys("n", &["starting"]);

        set_gpus("2");
        expect_keys("n", &[]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_csinode_of_an_earlier_node_removes_no_taint() {
    in_lab(&[], || {
        create_node("n", &[]);
        register("n", &["a"]);
        let untaint = ready_untaint("");

        lab::kubectl("delete node n");
        create_node("n", &[A]);

        untaint.wait_for_log("this Node is not its owner");
        assert_eq!(keys("n"), [A]);
        register("n", &["a"]);
        expect_keys("n", &[]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_dry_run_writes_nothing() {
    in_lab(&[], || {
        create_node("n", &[A]);
        register("n", &["a"]);
        let writes = lab::writes();

        let mut untaint = untaint("--dry-run");

        untaint.wait_for_log("node n: would remove a/agent-not-ready:NoExecute");
        assert_eq!(untaint.terminate(), Some(0));
        assert_eq!(lab::writes(), writes);
        assert!(removal_events().is_empty());
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn two_replicas_and_another_writer_lose_no_taint_and_remove_none_twice() {
    in_lab(&[], || {
        let drivers = ["a", "b", "c", "d", "e", "f"];
        let ours = drivers.map(|driver| format!("{driver}/agent-not-ready"));
        create_node("n", &ours.each_ref().map(String::as_str));
        let _replicas = [ready_untaint(""), ready_untaint("")];

        let foreign = ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"];
        thread::scope(|scope| {
            scope.spawn(|| foreign.map(add_taint_in_front));
            for count in 1..=drivers.len() {
                register("n", &drivers[..count]);
            }
        });

        expect_keys("n", &foreign);
        eventually("each removal has an Event", || {
            removal_events().len() >= drivers.len()
        });
        assert_eq!(removal_events().len(), drivers.len());
    });
}

fn add_taint_in_front(key: &str) {
    let taint = json!({"key": key, "effect": "NoSchedule"});
    let patch = json!([{"op": "add", "path": "/spec/taints/0", "value": taint}]);
    lab::kubectl(&format!("patch node n --type=json -p {patch}"));
}

fn start_apiserver() {
    lab::control("start-apiserver");
    eventually("the API server is ready", || {
        lab::try_kubectl("get --raw /readyz", "").is_ok()
    });
}

/// A restarted API server has no event history, so the watches also expire.
#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn untaint_recovers_after_an_outage() {
    in_lab(&[], || {
        create_node("n", &[A]);
        let untaint = ready_untaint("");

        lab::control("stop-apiserver");
        expect_probe(&untaint, "/readyz", 503, "cannot watch");
        expect_probe(&untaint, "/healthz", 200, "ok");
        start_apiserver();
        register("n", &["a"]);

        expect_keys("n", &[]);
        expect_probe(&untaint, "/readyz", 200, "ok");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn untaint_recovers_after_etcd_is_restored_from_a_backup() {
    in_lab(&[], || {
        let (data, backup) = (lab::path("etcd"), lab::path("etcd-backup"));
        create_node("n", &[A]);
        let etcd = lab::file("etcd.pid");
        lab::control(&format!("kill -STOP {}", etcd.trim()));
        lab::control(&format!("cp -a {data} {backup}"));
        lab::control(&format!("kill -CONT {}", etcd.trim()));
        // These writes advance the watches to a resource version that the restored etcd will not
        // reach soon.
        let config_map = |index| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("c{index}")}});
        let items: Vec<_> = (0..100).map(config_map).collect();
        lab::create(&json!({"apiVersion": "v1", "kind": "List", "items": items}));
        let _untaint = ready_untaint("");

        lab::control("stop-apiserver");
        lab::control("stop-etcd");
        lab::control(&format!("rm -r {data}"));
        lab::control(&format!("mv {backup} {data}"));
        lab::control("start-etcd");
        start_apiserver();
        register("n", &["a"]);

        expect_keys("n", &[]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn without_permission_to_patch_readyz_fails_with_the_reason() {
    in_lab(&[], || {
        create_node("n", &[A]);
        register("n", &["a"]);
        lab::kubectl("create clusterrole r --verb=get,list,watch --resource=nodes,csinodes");
        lab::kubectl("create clusterrolebinding r --clusterrole=r --user=reader");
        lab::kubectl("config set users.lab.act-as reader");

        let untaint = untaint("");

        expect_probe(&untaint, "/readyz", 503, r#"cannot patch resource "nodes""#);
        untaint.wait_for_log("WARN node n: cannot remove its taints");
    });
}

#[test]
fn without_a_cluster_untaint_is_live_but_not_ready() {
    let root = Root::new();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", server.local_addr().unwrap());
    thread::spawn(move || server.incoming().for_each(drop));
    let kubeconfig = root.kubeconfig(json!({"server": url}), json!({}));

    let untaint = untaint(&format!("--kubeconfig {kubeconfig}"));

    expect_probe(&untaint, "/readyz", 503, "cannot watch");
    assert_eq!(http_get(&metrics_address(&untaint), "/healthz").0, 200);
    expect_probe(&untaint, "/metrics", 200, "nodeplug_untaint_ready 0\n");
    untaint.wait_for_log("WARN cannot watch");
}

#[test]
fn a_malformed_rule_is_a_usage_error() {
    Root::new().run("untaint --rule a").fails(2, "KEY=NAME");
}
