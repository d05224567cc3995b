//! Helpers for the lab: the single-node Kubernetes cluster that
//! [`in_lab`](crate::isolation::in_lab) starts for a test.

use std::io::Write;
use std::process::{Command, Stdio};
use std::{env, fs};

use serde_json::{Value, json};

use crate::wait::eventually;

/// The name of the lab's one node.
pub const NODE: &str = "lab-node";
/// The root directory of the lab's kubelet. The lab has a private `/var/lib`.
pub const KUBELET_ROOT: &str = "/var/lib/kubelet";

/// Runs kubectl as the administrator, with `input` on its standard input, and returns its output.
///
/// The arguments are split at spaces.
///
/// # Errors
///
/// If kubectl fails, the error is what it printed on standard error.
pub fn try_kubectl(args: &str, input: &str) -> Result<String, String> {
    let mut child = Command::new("kubectl")
        .args(args.split(' '))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(input.as_bytes()).unwrap();
    drop(stdin);

    let output = child.wait_with_output().unwrap();
    if output.status.success() {
        Ok(String::from_utf8(output.stdout).unwrap())
    } else {
        Err(String::from_utf8(output.stderr).unwrap())
    }
}

/// Like [`try_kubectl`], for a command that takes no input and must succeed.
#[track_caller]
pub fn kubectl(args: &str) -> String {
    try_kubectl(args, "").unwrap()
}

/// Creates an object, or each item of a `List`.
#[track_caller]
pub fn create(object: &Value) {
    try_kubectl("create -f -", &object.to_string()).unwrap();
}

/// Returns an object such as `node/lab-node`, or JSON null if `kubectl get` fails.
pub fn get(object: &str) -> Value {
    match try_kubectl(&format!("get -o json {object}"), "") {
        Ok(json) => serde_json::from_str(&json).unwrap(),
        Err(_) => Value::Null,
    }
}

/// Returns the lab's Node, or JSON null if it cannot be read.
pub fn node() -> Value {
    get(&format!("node/{NODE}"))
}

/// Returns the lab's CSINode, or JSON null if it cannot be read.
pub fn csinode() -> Value {
    get(&format!("csinode/{NODE}"))
}

/// Returns the sorted driver names in the CSINode.
pub fn csi_drivers() -> Vec<String> {
    let csinode = csinode();
    let Some(entries) = csinode["spec"]["drivers"].as_array() else {
        return Vec::new();
    };
    let mut names: Vec<String> = entries
        .iter()
        .map(|entry| entry["name"].as_str().unwrap().into())
        .collect();
    names.sort();
    names
}

/// Waits until the CSINode lists exactly these drivers. `names` must be sorted.
#[track_caller]
pub fn expect_csi_drivers(names: &[&str]) {
    eventually(&format!("the CSINode lists {names:?}"), || {
        csi_drivers() == names
    });
}

/// Waits until the Node's `status.allocatable` shows `count` for a resource.
#[track_caller]
pub fn expect_allocatable(resource: &str, count: &str) {
    eventually(&format!("the Node has {count} of {resource}"), || {
        node()["status"]["allocatable"][resource] == count
    });
}

/// Runs one of the lab's own commands, such as `stop-kubelet`.
#[track_caller]
pub fn run_command(command: &str) {
    let mut words = command.split(' ');
    let program = words.next().unwrap();
    let status = Command::new(program).args(words).status().unwrap();
    assert!(status.success(), "{command}");
}

/// Returns the path of a file in the lab's directory, such as `kubelet.log`.
pub fn file_path(name: &str) -> String {
    format!("{}/{name}", env::var("LAB").unwrap())
}

/// Returns the content of a file in the lab's directory.
pub fn read_file(name: &str) -> String {
    fs::read_to_string(file_path(name)).unwrap()
}

/// Returns the path of a kubeconfig with the node's own identity, to which NodeRestriction applies.
pub fn node_kubeconfig() -> String {
    env::var("NODE_KUBECONFIG").unwrap()
}

/// Creates the Node, in a lab that has no kubelet to do so.
pub fn create_node() {
    // The API server records `managedFields` only for an object that is created with some fields.
    let spec = json!({"providerID": "lab://node"});
    create(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE}, "spec": spec}));
}

/// Returns the number of writes to Nodes and CSINodes, from the API server's own metrics.
pub fn write_count() -> u64 {
    count_requests(&["nodes", "csinodes"], &["POST", "PUT", "PATCH"])
}

/// Like [`write_count`], but also counts reads of Nodes, CSINodes and Leases.
pub fn request_count() -> u64 {
    let reads_and_writes = ["GET", "POST", "PUT", "PATCH"];
    let node_and_csinode_requests = count_requests(&["nodes", "csinodes"], &reads_and_writes);
    // Count only reads of Leases, because the API server writes its own Lease.
    node_and_csinode_requests + count_requests(&["leases"], &["GET"])
}

fn count_requests(resources: &[&str], verbs: &[&str]) -> u64 {
    let mut total = 0;
    for line in kubectl("get --raw /metrics").lines() {
        let Some(series) = line.strip_prefix("apiserver_request_total{") else {
            continue;
        };
        let (labels, count) = series.rsplit_once("} ").unwrap();
        if has_label(labels, "resource", resources) && has_label(labels, "verb", verbs) {
            total += count.parse::<u64>().unwrap();
        }
    }
    total
}

/// Returns whether the label `name` has one of `values` in a label list such as
/// `code="200",verb="PUT"`.
fn has_label(labels: &str, name: &str, values: &[&str]) -> bool {
    for label in labels.split(',') {
        if let Some((key, value)) = label.split_once('=')
            && key == name
        {
            return values.contains(&value.trim_matches('"'));
        }
    }
    false
}
