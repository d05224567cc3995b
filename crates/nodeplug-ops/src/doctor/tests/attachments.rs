//! Tests of a volume that is attached to another node, or is not attached at all.

use nodeplug_kube::pods::attachment_name;

use super::*;

const ON_N2: &str = "{spec: {attacher: disk.example.com, nodeName: n2, source: {persistentVolumeName: pv-data}}, status: {attached: true}}";

/// The pod waits on n1, while the pod `old` has the volume on n2.
fn attached_elsewhere() -> Cluster {
    Cluster::healthy()
        .with(
            "csidrivers",
            "disk.example.com",
            "spec: {attachRequired: true}",
        )
        .with_copy("nodes", "n1", "n2")
        .with_copy("pods", "shop/web", "shop/old")
        .with("pods", "shop/old", "spec: {nodeName: n2}")
        .with("volumeattachments", "on-n2", ON_N2)
        .creating()
}

fn owned_by(replica_set: &str) -> String {
    let hash = replica_set.rsplit('-').next().unwrap();
    format!(
        "metadata: {{labels: {{pod-template-hash: {hash}}}, ownerReferences: [{{kind: ReplicaSet, name: {replica_set}, controller: true}}]}}"
    )
}

#[test]
fn multi_attach_names_the_other_pod_and_its_node() {
    assert_eq!(
        attached_elsewhere()
            .assert_error("multi-attach", &["attached to n2"])
            .subject,
        "shop/old"
    );
}

#[test]
fn multi_attach_within_a_deployment_blames_its_strategy_or_its_replicas() {
    let cluster = attached_elsewhere()
        .with(
            "deployments",
            "shop/wiki",
            "spec: {strategy: {type: RollingUpdate}}",
        )
        .with_pod(&owned_by("wiki-new"));

    cluster
        .clone()
        .with("pods", "shop/old", &owned_by("wiki-old"))
        .assert_error("multi-attach", &["Deployment shop/wiki", "Recreate"]);
    cluster
        .with("pods", "shop/old", &owned_by("wiki-new"))
        .assert_error("multi-attach", &["Deployment shop/wiki", "replicas"]);
}

#[test]
fn a_node_that_is_down_is_the_culprit_and_its_fix_warns_of_corruption() {
    let down = attached_elsewhere().with(
        "nodes",
        "n2",
        "status: {conditions: [{type: Ready, status: Unknown}]}",
    );

    down.assert_error(
        "multi-attach",
        &["node n2", "NotReady", "out-of-service", "corrupt"],
    );
    down.with("nodes", "n2", "null")
        .assert_error("multi-attach", &["has been deleted", "corrupt"]);
}

#[test]
fn a_failing_detach_is_reported_and_a_recent_one_is_in_progress() {
    let detaching = |patch| {
        attached_elsewhere().with("pods", "shop/old", "null").with(
            "volumeattachments",
            "on-n2",
            patch,
        )
    };

    detaching(
        "{metadata: {deletionTimestamp: JUST_NOW}, status: {detachError: {message: disk is busy}}}",
    )
    .assert_error("detach-fails", &["from the node n2", "disk is busy"]);
    detaching("metadata: {deletionTimestamp: JUST_NOW}")
        .with_pod("metadata: {creationTimestamp: JUST_NOW}")
        .assert_no_finding();
}

#[test]
fn a_failing_attach_is_traced_to_the_detach_from_a_deleted_node() {
    attached_elsewhere()
        .with("nodes", "n2", "null")
        .with("volumeattachments", "on-n2", "{metadata: {deletionTimestamp: AN_HOUR_AGO}, status: {detachError: {message: no such node}}}")
        .with("volumeattachments", &attachment_name("disk-1", "disk.example.com", "n1"), "status: {attachError: {message: in use}}")
        .assert_error("detach-fails", &["no such node"]);
}

#[test]
fn a_shared_volume_is_not_held_by_another_node() {
    attached_elsewhere()
        .with_volume("spec: {accessModes: [ReadWriteMany]}")
        .assert_error("attachment-not-served", &[]);
}

#[test]
fn a_new_attachment_is_in_progress_and_an_old_one_is_not_served() {
    let name = attachment_name("disk-1", "disk.example.com", "n1");
    let old = Cluster::healthy()
        .with(
            "csidrivers",
            "disk.example.com",
            "spec: {attachRequired: true}",
        )
        .with(
            "volumeattachments",
            &name,
            "spec: {attacher: disk.example.com}",
        )
        .creating();
    let is_new = "metadata: {creationTimestamp: JUST_NOW}";

    old.assert_error("attachment-not-served", &["no attacher has picked up"]);
    old.with("volumeattachments", &name, is_new)
        .with_pod(is_new)
        .assert_no_finding();
}

#[test]
fn a_leftover_attachment_counts_towards_the_attach_limit() {
    Cluster::healthy()
        .with(
            "csinodes",
            "n1",
            "spec: {drivers: [{name: disk.example.com, allocatable: {count: 1}}]}",
        )
        .with(
            "volumeattachments",
            "left",
            &ON_N2.replace("n2", "n1").replace("pv-data", "pv-old"),
        )
        .unscheduled("1 node(s) exceed max volume count")
        .assert_error("volume-limit-reached", &["pv-old", "no pod uses"]);
}
