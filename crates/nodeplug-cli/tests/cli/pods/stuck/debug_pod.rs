//! Tests of `--image`, which runs the node-local checks in a debug pod and always deletes that pod.

use nodeplug_testkit::lab::{self, KUBELET_ROOT, NODE};
use nodeplug_testkit::{Process, Script};
use rustix::process::Signal;
use serde_json::Value;

use super::diagnosis::{finding_codes, wait_for_only_finding};
use super::manifests::{Driver, IMAGE};
use super::{doctor_command, wait_until_running};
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
        Driver::new("healthy").install_with_workload();
        Driver::with_root("moved", "/var/lib/k0s/kubelet").install_with_workload();
        // The kubelet cannot call an unmodified tonic server, which rejects its `:authority`.
        let tonic = Script::csi("no-pod").with(|script| script.is_stock_tonic = true);
        let _driver_without_pod = Root::at(KUBELET_ROOT).serve("no-pod", tonic);
        wait_until_running("healthy");
        wait_for_only_finding("moved", "unwatched-directory");
        let with_image = |flags: &str| {
            CommandOutput::run(doctor_command(flags).args(["--image", IMAGE, "-o", "json"]))
        };

        let node = with_image(&format!("--node {NODE}")).fails(1, "").json();
        assert_eq!(
            finding_codes(&node),
            ["authority-rejected", "unwatched-directory"]
        );
        assert_eq!(node["root"], KUBELET_ROOT);
        assert_eq!(node["skipped"], serde_json::json!([]));

        let pod = with_image("--pod healthy").succeeds().json();
        assert_eq!(finding_codes(&pod), [""; 0]);
        assert_eq!(debug_pods(), [Value::Null; 0]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_debug_pod_has_no_credentials_and_is_always_deleted() {
    with_images(|| {
        CommandOutput::run(&mut doctor_command(&format!(
            "--node {NODE} --image lab.invalid/none:1"
        )))
        .fails(2, "")
        .prints("the debug pod cannot start");
        assert_eq!(debug_pods(), [Value::Null; 0]);

        // With no kubelet, the pod never starts.
        lab::run_command("stop-kubelet");
        for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
            let mut run = Process::spawn(&mut doctor_command(&format!(
                "--node {NODE} --image {IMAGE}"
            )));
            wait_until("the debug pod exists", || debug_pods().len() == 1);
            let volumes = debug_pods()[0]["spec"]["volumes"].to_string();
            assert!(!volumes.contains("serviceAccountToken"), "{volumes}");

            run.signal(signal);

            assert_eq!(run.wait(), Some(2));
            assert_eq!(debug_pods(), [Value::Null; 0]);
        }
    });
}
