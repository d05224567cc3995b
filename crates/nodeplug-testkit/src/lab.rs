//! The cluster around a test that runs [`in_lab`](crate::isolation::in_lab).

use std::io::Write;
use std::process::{Command, Stdio};
use std::{env, fs};

use serde_json::Value;

use crate::eventually;

pub const NODE: &str = "lab-node";
pub const KUBELET_ROOT: &str = "/var/lib/kubelet";

/// Runs kubectl as the administrator. The arguments are split at spaces.
pub fn try_kubectl(args: &str, input: &str) -> Result<String, String> {
    let mut command = Command::new("kubectl");
    command
        .args(args.split(' '))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() {
        Ok(text(output.stdout))
    } else {
        Err(text(output.stderr))
    }
}

#[track_caller]
pub fn kubectl(args: &str) -> String {
    try_kubectl(args, "").unwrap()
}

#[track_caller]
pub fn create(object: &Value) {
    try_kubectl("create -f -", &object.to_string()).unwrap();
}

/// An object such as `node/lab-node`, or null if it cannot be had.
pub fn get(object: &str) -> Value {
    try_kubectl(&format!("get -o json {object}"), "")
        .map_or(Value::Null, |json| serde_json::from_str(&json).unwrap())
}

pub fn node() -> Value {
    get(&format!("node/{NODE}"))
}

pub fn csinode() -> Value {
    get(&format!("csinode/{NODE}"))
}

/// The names in the CSINode, sorted.
pub fn csi_drivers() -> Vec<String> {
    let csinode = csinode();
    let entries = csinode["spec"]["drivers"].as_array().into_iter().flatten();
    let mut names: Vec<String> = entries
        .map(|entry| entry["name"].as_str().unwrap().into())
        .collect();
    names.sort();
    names
}

#[track_caller]
pub fn expect_csi_drivers(names: &[&str]) {
    eventually(&format!("the CSINode lists {names:?}"), || {
        csi_drivers() == names
    });
}

#[track_caller]
pub fn expect_allocatable(resource: &str, count: &str) {
    eventually(&format!("the Node has {count} of {resource}"), || {
        node()["status"]["allocatable"][resource] == count
    });
}

/// Runs one of the lab's own commands, such as `stop-kubelet`.
#[track_caller]
pub fn control(command: &str) {
    let mut words = command.split(' ');
    assert!(
        Command::new(words.next().unwrap())
            .args(words)
            .status()
            .unwrap()
            .success(),
        "{command}"
    );
}

/// A file of the lab, such as `kubelet.log`.
pub fn file(name: &str) -> String {
    fs::read_to_string(format!("{}/{name}", env::var("LAB").unwrap())).unwrap()
}

/// A Node for a lab that has no kubelet to make one.
pub fn create_node() {
    create(&serde_json::json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE}}));
}

/// How many writes to Nodes and CSINodes the API server has answered, by its own count.
pub fn writes() -> u64 {
    let has = |line: &str, label: &str, values: &[&str]| {
        values
            .iter()
            .any(|value| line.contains(&format!("{label}=\"{value}\"")))
    };
    let metrics = kubectl("get --raw /metrics");
    let requests = metrics
        .lines()
        .filter(|line| line.starts_with("apiserver_request_total{"));
    let writes = requests.filter(|line| {
        has(line, ",resource", &["nodes", "csinodes"])
            && has(line, "verb", &["POST", "PUT", "PATCH"])
    });
    writes
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
        .sum()
}
