//! Tests of publishing CSI drivers to a real API server.

mod batches;
mod certificates;
mod kubelet;
mod outages;
mod refusals;
mod repairs;
mod request_rate;
mod restarts;
mod throttling;
mod updates;

use nodeplug_testkit::{FakePlugin, Process, eventually, lab};
use serde_json::{Value, json};

use crate::fixture::Root;

const NODE_ID_ANNOTATION: &str = "csi.volume.kubernetes.io/nodeid";

/// A function that starts a host with the given flags, as the node or as a service account.
type StartHost = fn(&Root, &str) -> Process;

/// Runs a test twice: with the node's credentials, which may not watch the CSINode, and with a
/// service account, which may.
macro_rules! under_both_identities {
    ($test:ident) => {
        mod $test {
            use nodeplug_testkit::isolation::in_lab;

            use crate::fixture::Root;

            #[test]
            #[ignore = "needs the lab: run scripts/cluster-tests"]
            fn as_the_node() {
                in_lab(&[], || super::$test(Root::start_host_as_node));
            }

            #[test]
            #[ignore = "needs the lab: run scripts/cluster-tests"]
            fn as_a_service_account() {
                in_lab(&[], || super::$test(Root::start_host_as_service_account));
            }
        }
    };
}

pub(crate) use under_both_identities;

#[track_caller]
fn expect_registered(fake: &FakePlugin) {
    eventually("the driver is notified of its registration", || {
        fake.registration_results().last() == Some(&true)
    });
}

/// Returns a driver's entry in the CSINode, or null.
fn csinode_entry(name: &str) -> Value {
    let csinode = lab::csinode();
    let mut entries = csinode["spec"]["drivers"].as_array().into_iter().flatten();
    entries
        .find(|entry| entry["name"] == name)
        .cloned()
        .unwrap_or_default()
}

/// Returns everything that registration may change, without the fields that differ between runs.
fn published_state() -> Value {
    let node = lab::node();
    let mut csinode = lab::csinode();
    for key in ["uid", "resourceVersion", "creationTimestamp"] {
        csinode["metadata"][key].take();
    }
    if let Some(entries) = csinode["spec"]["drivers"].as_array_mut() {
        entries.sort_by_key(|entry| entry["name"].to_string());
    }
    json!({
        "csinode": csinode,
        "labels": node["metadata"]["labels"],
        "annotations": node["metadata"]["annotations"],
    })
}

#[test]
fn cluster_flags_are_checked_before_anything_is_touched() {
    let root = Root::new();
    root.run("run --kubeconfig x").fails(2, "--node-name");
    root.run("run --node-name a").fails(2, "--kubeconfig");
    root.run("run --node-name a --kubeconfig /no/such/file")
        .fails(2, "/no/such/file");
    assert!(!root.path("plugins_registry").exists());
}
