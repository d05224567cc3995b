//! `--image`: the checks on the node, in a pod that is always deleted.

use nodeplug_testkit::lab::{self, KUBELET_ROOT, NODE};
use nodeplug_testkit::{Process, Script};
use rustix::process::Signal;
use serde_json::Value;

use super::diagnosis::{cause_of, codes};
use super::manifests::{Driver, IMAGE};
use super::{doctor, wait_until_running};
use crate::fixture::{Ran, Root};
use crate::pods::{wait_until, with_images};

fn own_pods() -> Vec<Value> {
    let mut list = lab::get("pods -A -l app.kubernetes.io/managed-by=nodeplug-doctor");
    serde_json::from_value(list["items"].take()).unwrap()
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn what_only_the_node_shows_is_merged_for_those_that_depend_on_it() {
    with_images(|| {
        Driver::new("sound").install_with_pod();
        Driver::with_root("moved", "/var/lib/k0s/kubelet").install_with_pod();
        let tonic = Script::csi("no-pod").with(|script| script.stock_tonic = true);
        let _outside_kubernetes = Root::at(KUBELET_ROOT).serve("no-pod", tonic);
        wait_until_running("sound");
        cause_of("moved", "unwatched-directory");
        let visit = |flags: &str| Ran::of(doctor(flags).args(["--image", IMAGE, "-o", "json"]));

        let node = visit(&format!("--node {NODE}")).fails(1, "").json();
        assert_eq!(codes(&node), ["authority-rejected", "unwatched-directory"]);
        assert_eq!(node["root"], KUBELET_ROOT);
        assert_eq!(node["skipped"], serde_json::json!([]));

        let pod = visit("--pod sound").ok().json();
        assert_eq!(codes(&pod), [""; 0]);
        assert_eq!(own_pods(), [Value::Null; 0]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn its_pod_has_no_credentials_and_is_deleted_however_the_run_ends() {
    with_images(|| {
        Ran::of(&mut doctor(&format!(
            "--node {NODE} --image lab.invalid/none:1"
        )))
        .fails(2, "")
        .prints("their pod cannot start");
        assert_eq!(own_pods(), [Value::Null; 0]);

        // With no kubelet, the pod never starts.
        lab::control("stop-kubelet");
        for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
            let mut run = Process::spawn(&mut doctor(&format!("--node {NODE} --image {IMAGE}")));
            wait_until("its pod is there", || own_pods().len() == 1);
            let volumes = own_pods()[0]["spec"]["volumes"].to_string();
            assert!(!volumes.contains("serviceAccountToken"), "{volumes}");

            run.signal(signal);

            assert_eq!(run.wait(), Some(2));
            assert_eq!(own_pods(), [Value::Null; 0]);
        }
    });
}
