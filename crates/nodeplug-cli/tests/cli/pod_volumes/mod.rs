//! Tests `volume mount-pod` and `volume unmount-pod` against a real cluster, with the node's
//! credentials.

mod agent_soak;
mod commands;
mod container_parity;
mod controller;
mod kubelet_parity;
pub(crate) mod objects;
pub(crate) mod resize_parity;

use std::collections::BTreeSet;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use nodeplug_testkit::lab;
use nodeplug_testkit::storage::{NodeCapability, Storage};
use nodeplug_testkit::{FakePlugin, Script, settles_within};
use serde_json::{Value, json};

use crate::fixture::Root;

const DEADLINE: Duration = Duration::from_secs(90);

/// The observable results of a run, as lines that can be compared.
type Observations = BTreeSet<String>;

/// A fake external-attacher that runs until it is dropped.
struct Attacher {
    _stop_on_drop: mpsc::Sender<()>,
}

impl Attacher {
    fn start() -> Self {
        let (sender, stop) = mpsc::channel();
        thread::spawn(move || {
            let period = Duration::from_millis(300);
            while stop.recv_timeout(period) == Err(mpsc::RecvTimeoutError::Timeout) {
                attachments().iter().for_each(mark_attached);
            }
        });
        Self {
            _stop_on_drop: sender,
        }
    }
}

fn attachments() -> Vec<Value> {
    let list = lab::get("volumeattachments");
    list["items"].as_array().cloned().unwrap_or_default()
}

fn mark_attached(attachment: &Value) {
    if attachment["status"]["attached"] == true {
        return;
    }
    let name = attachment["metadata"]["name"].as_str().unwrap();
    let patch = json!({"status": {"attached": true, "attachmentMetadata": {"lun": name}}});
    // The controller may have deleted the attachment in the meantime.
    let _ = lab::try_kubectl(
        &format!("patch volumeattachment {name} --subresource=status --type=merge -p {patch}"),
        "",
    );
}

/// Serves a CSI driver that supports the optional node calls in `calls`. Its target paths are plain
/// directories, not mounts.
fn serve_driver(root: &Root, name: &str, calls: &[NodeCapability]) -> FakePlugin {
    let storage = Storage {
        node_capabilities: calls.to_vec(),
        ..Storage::default()
    };
    root.serve(&format!("{name}.sock"), Script::csi(name).storage(storage))
}

fn volumes_in_use() -> Value {
    lab::node()["status"]["volumesInUse"].take()
}

/// Creates the Node in a lab that has no kubelet. Like a kubelet, it annotates the Node so that the
/// attach/detach controller manages its volumes.
fn create_managed_node() {
    lab::create_node();
    let annotation = "volumes.kubernetes.io/controller-managed-attach-detach=true";
    lab::kubectl(&format!("annotate node {} {annotation}", lab::NODE));
}

/// Waits until the kubelet's results have settled, and asserts that they equal nodeplug's.
#[track_caller]
fn expect_same(what: &str, ours: &Observations, observe_kubelet: impl Fn() -> Observations) {
    let has_settled = settles_within(DEADLINE, || observe_kubelet() == *ours);
    let kubelets = observe_kubelet();
    let difference =
        |one: &Observations, other| Vec::from_iter(one.difference(other).cloned()).join("\n");
    assert!(
        kubelets == *ours,
        "{what} differ.\nOnly ours:\n{}\nOnly the kubelet's:\n{}",
        difference(ours, &kubelets),
        difference(&kubelets, ours)
    );
    assert!(has_settled, "{what} keep changing");
}
