//! Tests of drivers that the cluster rejects.

use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::lab::{self, NODE};
use nodeplug_testkit::{FakePlugin, Script, eventually};
use serde_json::json;

use super::{NODE_ID_ANNOTATION, csinode_entry, expect_registered, published_state};
use crate::fixture::Root;

/// A label that a node's own credentials are not allowed to set.
const RESTRICTED_LABEL: &str = "topology.kubernetes.io/rack";

/// Installs an admission policy that rejects every CSINode with the node ID `banned`.
fn ban_a_node_id() {
    let rule = json!({
        "apiGroups": ["storage.k8s.io"],
        "apiVersions": ["v1"],
        "operations": ["CREATE", "UPDATE"],
        "resources": ["csinodes"],
    });
    let expression = "!has(object.spec.drivers) || object.spec.drivers == null \
                      || object.spec.drivers.all(d, d.nodeID != 'banned')";
    let policy = json!({
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": expression}],
    });
    let binding = json!({"policyName": "p", "validationActions": ["Deny"]});
    for (kind, spec) in [
        ("ValidatingAdmissionPolicy", policy),
        ("ValidatingAdmissionPolicyBinding", binding),
    ] {
        lab::create(&json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": kind,
            "metadata": {"name": "p"},
            "spec": spec,
        }));
    }

    let banned_csinode = json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "CSINode",
        "metadata": {"name": "x"},
        "spec": {"drivers": [{"name": "x", "nodeID": "banned"}]},
    });
    eventually("the policy is enforced", || {
        lab::try_kubectl("create --dry-run=server -f -", &banned_csinode.to_string()).is_err()
    });
}

#[track_caller]
fn expect_refused(fake: &FakePlugin, reason: &str) {
    eventually("the driver is refused", || {
        fake.registration_results() == [false]
    });
    let notices = fake.script().notifications.clone();
    assert!(notices[0].error.contains(reason), "{notices:?}");
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn rejected_drivers_affect_no_others_and_are_rolled_back() {
    in_lab(&[], || {
        lab::create_node();
        lab::kubectl(&format!("label node {NODE} zone=east"));
        ban_a_node_id();

        // Start the drivers before the host, so that they share its first writes.
        let root = Root::new();
        std::fs::create_dir(root.path("plugins_registry")).unwrap();
        let driver = |name| Script::csi(name).topology("extra", "1");
        let collides = root.serve("collides", driver("collides").topology("zone", "west"));
        let forbidden = root.serve(
            "forbidden",
            driver("forbidden").topology(RESTRICTED_LABEL, "1"),
        );
        let banned = root.serve("banned", driver("banned").node_id("banned"));
        let good = root.serve("good", Script::csi("good"));
        let _host = root.start_host_as_node("--resync-period 1h");

        expect_registered(&good);
        expect_refused(&collides, "zone=west, but the Node has zone=east");
        expect_refused(
            &forbidden,
            &format!("kubectl label node lab-node {RESTRICTED_LABEL}=1"),
        );
        expect_refused(&banned, "ValidatingAdmissionPolicy");
        assert_eq!(lab::csi_drivers(), ["good"]);
        eventually("the rejected drivers are rolled back", || {
            let state = published_state();
            state["labels"] == json!({"zone": "east"})
                && state["annotations"][NODE_ID_ANNOTATION] == r#"{"good":"node-1"}"#
        });
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_rejected_update_leaves_the_old_entry() {
    in_lab(&[], || {
        lab::create_node();
        ban_a_node_id();
        let root = Root::new();
        let _host = root.start_host_as_node("--resync-period 1h");
        let old = root.serve("old", Script::csi("a"));
        expect_registered(&old);

        let _new = root.serve("new", Script::csi("a").node_id("banned"));
        root.wait_for_state("a", "failed");
        assert_eq!(csinode_entry("a")["nodeID"], "node-1");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn refused_drivers_are_published_once_the_labels_are_set() {
    in_lab(&[], || {
        lab::create_node();
        lab::kubectl(&format!("label node {NODE} zone=east"));
        let root = Root::new();
        let _host = root.start_host_as_node("--resync-period 1h");
        let collides = root.serve("a", Script::csi("collides").topology("zone", "west"));
        let forbidden = root.serve(
            "b",
            Script::csi("forbidden").topology(RESTRICTED_LABEL, "1"),
        );
        expect_refused(&collides, "kubectl label");
        expect_refused(&forbidden, "kubectl label");

        lab::kubectl(&format!(
            "label node {NODE} --overwrite zone=west {RESTRICTED_LABEL}=1"
        ));
        lab::expect_csi_drivers(&["collides", "forbidden"]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_label_that_cannot_be_restored_does_not_block_other_drivers() {
    in_lab(&[], || {
        lab::create_node();
        lab::kubectl(&format!("label node {NODE} {RESTRICTED_LABEL}=1"));
        let root = Root::new();
        let _host = root.start_host_as_node("--resync-period 300ms");
        let _racked = root.serve("a", Script::csi("racked").topology(RESTRICTED_LABEL, "1"));
        let _zoned = root.serve("b", Script::csi("zoned").topology("zone", "west"));
        lab::expect_csi_drivers(&["racked", "zoned"]);

        // Delete the Node first. Otherwise the CSINode could be created again for the old Node.
        lab::kubectl(&format!("delete node/{NODE} csinode/{NODE}"));
        lab::create_node();
        lab::expect_csi_drivers(&["racked", "zoned"]);
        eventually("the host warns about the label", || {
            root.run("status")
                .stdout
                .contains("not allowed to restore the label")
        });
    });
}
