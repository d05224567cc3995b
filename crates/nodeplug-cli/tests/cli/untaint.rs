//! Tests `nodeplug untaint` against a real API server. The tests in `pods` run its manifest.

use std::net::TcpListener;
use std::thread;

use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::{Process, eventually, http_get, lab};
use serde_json::{Value, json};

use crate::fixture::{Root, metrics_address};
use crate::registrar::expect_probe;

/// The key of the taint that `untaint` removes once the driver `a` is registered.
const TAINT_A: &str = "a/agent-not-ready";
/// The API server adds this taint to every new Node.
const NOT_READY: &str = "node.kubernetes.io/not-ready";

fn spawn_untaint(flags: &str) -> Process {
    let args = format!("untaint --metrics-address 127.0.0.1:0 {flags}");
    Root::new().spawn(args.trim_end())
}

fn spawn_ready_untaint(flags: &str) -> Process {
    let untaint = spawn_untaint(flags);
    expect_probe(&untaint, "/readyz", 200, "ok");
    untaint
}

fn create_node(name: &str, taint_keys: &[&str]) {
    let taints: Vec<_> = taint_keys
        .iter()
        .map(|key| json!({"key": key, "effect": "NoExecute"}))
        .collect();
    lab::create(&json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": {"taints": taints},
    }));
}

/// Writes a CSINode that lists `drivers`, as a kubelet would. Its owner reference points to the
/// Node that currently has the name `name`.
fn write_csinode(name: &str, drivers: &[&str]) {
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

/// Returns the sorted keys of the node's taints, except for [`NOT_READY`].
fn get_taint_keys(node: &str) -> Vec<String> {
    let keys = lab::kubectl(&format!(
        "get node {node} -o jsonpath={{.spec.taints[*].key}}"
    ));
    let mut keys: Vec<_> = keys.split_whitespace().map(String::from).collect();
    keys.retain(|key| key != NOT_READY);
    keys.sort();
    keys
}

#[track_caller]
fn expect_taint_keys(node: &str, expected: &[&str]) {
    eventually(&format!("{node} has just {expected:?}"), || {
        get_taint_keys(node) == expected
    });
}

pub(crate) fn removal_events() -> Vec<Value> {
    let mut list = lab::get("events --field-selector reason=TaintRemoved");
    serde_json::from_value(list["items"].take()).unwrap()
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn taints_with_any_effect_are_removed_even_if_added_later_and_each_gets_an_event() {
    in_lab(&[], || {
        create_node("n", &[TAINT_A, "b/agent-not-ready", "foreign"]);
        lab::kubectl(&format!("taint node n {TAINT_A}=x:NoSchedule"));
        let mut untaint = spawn_ready_untaint("");
        untaint.wait_for_log("a/agent-not-ready:NoExecute stays, since a is not registered");

        write_csinode("n", &["a"]);
        expect_taint_keys("n", &["b/agent-not-ready", "foreign"]);

        lab::kubectl(&format!("taint node n {TAINT_A}:PreferNoSchedule"));
        expect_taint_keys("n", &["b/agent-not-ready", "foreign"]);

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
        create_node("n", &[TAINT_A, "starting"]);
        set_gpus("0");
        let _untaint = spawn_ready_untaint("--rule starting=a,example.com/gpu");

        write_csinode("n", &["a"]);
        expect_taint_keys("n", &["starting"]);

        set_gpus("2");
        expect_taint_keys("n", &[]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_csinode_of_a_deleted_node_with_the_same_name_is_ignored() {
    in_lab(&[], || {
        create_node("n", &[]);
        write_csinode("n", &["a"]);
        let untaint = spawn_ready_untaint("");

        lab::kubectl("delete node n");
        create_node("n", &[TAINT_A]);

        untaint.wait_for_log("this Node is not its owner");
        assert_eq!(get_taint_keys("n"), [TAINT_A]);
        write_csinode("n", &["a"]);
        expect_taint_keys("n", &[]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_dry_run_writes_nothing() {
    in_lab(&[], || {
        create_node("n", &[TAINT_A]);
        write_csinode("n", &["a"]);
        let writes_before = lab::write_count();

        let mut untaint = spawn_untaint("--dry-run");

        untaint.wait_for_log("node n: would remove a/agent-not-ready:NoExecute");
        assert_eq!(untaint.terminate(), Some(0));
        assert_eq!(lab::write_count(), writes_before);
        assert!(removal_events().is_empty());
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn two_replicas_remove_each_taint_once_and_keep_concurrently_added_taints() {
    in_lab(&[], || {
        let drivers = ["a", "b", "c", "d", "e", "f"];
        let driver_taints = drivers.map(|driver| format!("{driver}/agent-not-ready"));
        create_node("n", &driver_taints.each_ref().map(String::as_str));
        let _replicas = [spawn_ready_untaint(""), spawn_ready_untaint("")];

        let foreign = ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"];
        thread::scope(|scope| {
            scope.spawn(|| foreign.map(prepend_taint));
            for count in 1..=drivers.len() {
                write_csinode("n", &drivers[..count]);
            }
        });

        expect_taint_keys("n", &foreign);
        eventually("each removal has an Event", || {
            removal_events().len() >= drivers.len()
        });
        assert_eq!(removal_events().len(), drivers.len());
    });
}

fn prepend_taint(key: &str) {
    let taint = json!({"key": key, "effect": "NoSchedule"});
    let patch = json!([{"op": "add", "path": "/spec/taints/0", "value": taint}]);
    lab::kubectl(&format!("patch node n --type=json -p {patch}"));
}

fn start_apiserver() {
    lab::run_command("start-apiserver");
    eventually("the API server is ready", || {
        lab::try_kubectl("get --raw /readyz", "").is_ok()
    });
}

/// A restarted API server has no event history, so the watches also expire.
#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn untaint_recovers_after_an_outage() {
    in_lab(&[], || {
        create_node("n", &[TAINT_A]);
        let untaint = spawn_ready_untaint("");

        lab::run_command("stop-apiserver");
        expect_probe(&untaint, "/readyz", 503, "cannot watch");
        expect_probe(&untaint, "/healthz", 200, "ok");
        start_apiserver();
        write_csinode("n", &["a"]);

        expect_taint_keys("n", &[]);
        expect_probe(&untaint, "/readyz", 200, "ok");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn untaint_recovers_after_etcd_is_restored_from_a_backup() {
    in_lab(&[], || {
        let (data, backup) = (lab::file_path("etcd"), lab::file_path("etcd-backup"));
        create_node("n", &[TAINT_A]);
        let etcd_pid = lab::read_file("etcd.pid");
        lab::run_command(&format!("kill -STOP {}", etcd_pid.trim()));
        lab::run_command(&format!("cp -a {data} {backup}"));
        lab::run_command(&format!("kill -CONT {}", etcd_pid.trim()));
        // These writes advance the watches to a resource version that the restored etcd will not
        // reach soon.
        let config_map = |index| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("c{index}")}});
        let items: Vec<_> = (0..100).map(config_map).collect();
        lab::create(&json!({"apiVersion": "v1", "kind": "List", "items": items}));
        let _untaint = spawn_ready_untaint("");

        lab::run_command("stop-apiserver");
        lab::run_command("stop-etcd");
        lab::run_command(&format!("rm -r {data}"));
        lab::run_command(&format!("mv {backup} {data}"));
        lab::run_command("start-etcd");
        start_apiserver();
        write_csinode("n", &["a"]);

        expect_taint_keys("n", &[]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn without_permission_to_patch_readyz_fails_with_the_reason() {
    in_lab(&[], || {
        create_node("n", &[TAINT_A]);
        write_csinode("n", &["a"]);
        lab::kubectl("create clusterrole r --verb=get,list,watch --resource=nodes,csinodes");
        lab::kubectl("create clusterrolebinding r --clusterrole=r --user=reader");
        lab::kubectl("config set users.lab.act-as reader");

        let untaint = spawn_untaint("");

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
    let kubeconfig = root.write_kubeconfig(json!({"server": url}), json!({}));

    let untaint = spawn_untaint(&format!("--kubeconfig {kubeconfig}"));

    expect_probe(&untaint, "/readyz", 503, "cannot watch");
    assert_eq!(http_get(&metrics_address(&untaint), "/healthz").0, 200);
    expect_probe(&untaint, "/metrics", 200, "nodeplug_untaint_ready 0\n");
    untaint.wait_for_log("WARN cannot watch");
}

#[test]
fn a_malformed_rule_is_a_usage_error() {
    Root::new().run("untaint --rule a").fails(2, "KEY=NAME");
}
