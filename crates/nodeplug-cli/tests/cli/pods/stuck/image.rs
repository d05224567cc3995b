//! Tests of `--image`, which runs the node-local checks in a debug pod and always deletes that pod.

use nodeplug_testkit::lab::{self, KUBELET_ROOT, NODE};
use nodeplug_testkit::{Process, Script};
use rustix::process::Signal;
use serde_json::Value;

use super::diagnosis::{cause_of, codes};
use super::manifests::{Driver, IMAGE};
use super::{doctor, wait_until_running};
use crate::fixture::{CommandOutput, Root};
use crate::pods::{wait_until, with_images};

fn debug_pods() -> Vec<Value> {
    let mut list = lab::get("pods -A -l app.kubernetes.io/managed-by=nodeplug-doctor");
    serde_json::from_value(list["items"].take()).unwrap()
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn node_local_findings_are_merged_only_for_targets_that_depend_on_them() {
    with_images(|| {
        Driver::new("healthy").install_with_pod();
        Driver::with_root("moved", "/var/lib/k0s/kubelet").install_with_pod();
        let tonic = Script::csi("no-pod").with(|script| script.stock_tonic = true);
        let _outside_kubernetes = Root::at(KUBELET_ROOT).serve("no-pod", tonic);
        wait_until_running("healthy");
        cause_of("moved", "unwatched-directory");
        let with_image =
            |flags: &str| CommandOutput::run(doctor(flags).args(["--image", IMAGE, "-o", "json"]));

        let node = with_image(&format!("--node {NODE}")).fails(1, "").json();
        assert_eq!(codes(&node), ["authority-rejected", "unwatched-directory"]);
        assert_eq!(node["root"], KUBELET_ROOT);
        assert_eq!(node["skipped"], serde_json::json!([]));

        let pod = with_image("--pod healthy").ok().json();
        assert_eq!(codes(&pod), [""; 0]);
        assert_eq!(debug_pods(), [Value::Null; 0]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_debug_pod_has_no_credentials_and_is_always_deleted() {
    with_images(|| {
        CommandOutput::run(&mut doctor(&format!(
            "--node {NODE} --image lab.invalid/none:1"
        )))
        .fails(2, "")
        .prints("the debug pod cannot start");
        assert_eq!(debug_pods(), [Value::Null; 0]);

        // With no kubelet, the pod never starts.
        lab::control("stop-kubelet");
        for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
            let mut run = Process::spawn(&mut doctor(&format!("--node {NODE} --image {IMAGE}")));
            wait_until("the debug pod exists", || debug_pods().len() == 1);
            let volumes = debug_pods()[0]["spec"]["volumes"].to_string();
            assert!(!volumes.contains("serviceAccountToken"), "{volumes}");

            run.signal(signal);

            assert_eq!(run.wait(), Some(2));
            assert_eq!(debug_pods(), [Value::Null; 0]);
        }
    });
}
