//! Tests of `untaint.yaml`.

use nodeplug_testkit::lab::{self, NODE};

use super::{deploy, wait_for_rollout, wait_for_success_and_read_log, wait_until, with_images};
use crate::untaint::removal_events;

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_workload_on_a_tainted_node_starts_only_after_its_driver_is_registered() {
    with_images(|| {
        lab::kubectl(&format!(
            "taint node {NODE} csi.example.com/agent-not-ready:NoExecute"
        ));
        deploy("untaint.yaml");
        deploy("csi-workload.yaml");
        wait_for_rollout("deployment/nodeplug-untaint");
        wait_until("the taint blocks the workload", || {
            let status = &lab::get("pod/csi-example")["status"];
            status["conditions"][0]["message"]
                .to_string()
                .contains("untolerated taint")
        });

        deploy("csi-daemonset.yaml");

        assert_eq!(wait_for_success_and_read_log("csi-example"), "hello\n");
        assert_eq!(
            lab::kubectl("get events --field-selector reason=FailedMount -o name"),
            ""
        );
        assert_eq!(removal_events().len(), 1);
    });
}
