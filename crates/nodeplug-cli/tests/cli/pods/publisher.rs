//! Tests that the permissions in `rbac.yaml` are sufficient for publishing. The lab's API server
//! enables `OwnerReferencesPermissionEnforcement`.

use nodeplug_testkit::lab;
use serde_json::json;

use super::{deploy, wait_until, with_images};

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_pod_with_the_shipped_role_publishes_and_takes_over_a_stale_csinode() {
    with_images(|| {
        deploy("rbac.yaml");
        // Give the stale owner an unknown API group. The garbage collector cannot look up its kind,
        // and therefore does not delete the CSINode.
        let stale_owner =
            json!({"apiVersion": "lab.invalid/v1", "kind": "Node", "name": "virtual", "uid": "0"});
        lab::create(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "virtual"}}));
        lab::create(&json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "CSINode",
            "metadata": {"name": "virtual", "ownerReferences": [stale_owner]},
            "spec": {"drivers": [{"name": "stale", "nodeID": "0"}]},
        }));

        lab::create(&json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "host", "namespace": "kube-system"},
            "spec": {
                "nodeName": lab::NODE,
                "serviceAccountName": "nodeplug",
                "containers": [{
                    "name": "host",
                    "image": "localhost/nodeplug:0.1.0",
                    "args": ["run", "--with-samples", "--in-cluster", "--node-name=virtual"],
                }],
            },
        }));

        wait_until("the driver and the devices are published", || {
            let node = lab::get("node/virtual");
            let csinode = lab::get("csinode/virtual");
            node["status"]["allocatable"]["example.com/widget"] == "4"
                && csinode["spec"]["drivers"]
                    .to_string()
                    .contains("csi.example.com")
                && csinode["metadata"]["ownerReferences"][0]["uid"] == node["metadata"]["uid"]
        });
        assert!(!lab::kubectl("get csinode virtual -o json").contains("stale"));
    });
}
