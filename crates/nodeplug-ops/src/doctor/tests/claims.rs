//! Tests of a claim's stages: provisioning, binding, resize and deletion.

use super::*;

const CRASHING: &str = "status: {containerStatuses: [{name: plugin, restartCount: 4, state: {waiting: {reason: CrashLoopBackOff}}, lastState: {terminated: {exitCode: 1}}}]}";

#[test]
fn a_new_claim_is_in_progress_and_an_old_one_is_stuck() {
    let old = Cluster::healthy().unbound();
    let is_new = "metadata: {creationTimestamp: JUST_NOW}";

    assert!(
        old.clone()
            .with_claim(is_new)
            .with_pod(is_new)
            .assert_no_finding()
            .is_inconclusive()
    );
    let finding = old.assert_error("claim-not-bound", &["No workload in the cluster"]);
    assert_eq!(
        finding.stall.unwrap().to_string(),
        "provisioning, for 60m, waiting for the provisioner"
    );
}

#[test]
fn a_waiting_claim_is_traced_to_each_problem_of_the_controller() {
    let cluster = Cluster::healthy().unbound().with_controller();
    let with_pod = |patch| cluster.clone().with("pods", "csi/disks-1", patch);

    cluster.assert_error(
        "claim-not-bound",
        &["Deployment csi/disks is running", "-c csi-provisioner"],
    );
    with_pod(CRASHING)
        .with_claim("metadata: {creationTimestamp: JUST_NOW}")
        .with_log("csi/disks-1/plugin", "cannot log in")
        .assert_error(
            "controller-fails",
            &["Deployment csi/disks", "cannot log in", "shop/data"],
        );
    with_pod("null")
        .with("deployments", "csi/disks", "spec: {replicas: 0}")
        .assert_error("controller-fails", &["kubectl scale"]);
    with_pod("{spec: {nodeName: null}, status: {phase: Pending}}")
        .assert_error("controller-fails", &["scheduling"]);
    cluster
        .with_log("csi/disks-1/csi-provisioner", "storageclasses is forbidden")
        .assert_error("controller-fails", &["ServiceAccount csi/csi"]);
}

#[test]
fn a_missing_secret_of_the_provisioner_is_the_subject() {
    let error = r#"error getting secret login in namespace csi: secrets "login" not found"#;
    let cluster = Cluster::healthy()
        .unbound()
        .with_event("shop/data", "ProvisioningFailed", error);

    assert_eq!(
        cluster
            .assert_error("claim-not-bound", &["Create Secret csi/login"])
            .subject,
        "Secret csi/login"
    );
}

#[test]
fn the_beta_annotation_names_the_class() {
    let patch = "{metadata: {annotations: {volume.beta.kubernetes.io/storage-class: fats}}, spec: {storageClassName: null}}";

    Cluster::healthy()
        .unbound()
        .with_claim(patch)
        .assert_error("claim-not-bound", &["Did you mean fast?"]);
}

#[test]
fn an_in_tree_class_needs_its_csi_driver() {
    let cluster = Cluster::healthy().unbound().with(
        "storageclasses",
        "fast",
        "provisioner: kubernetes.io/aws-ebs",
    );

    cluster.assert_error("migrated-without-driver", &["Install ebs.csi.aws.com"]);
}

#[test]
fn a_claim_waits_for_its_snapshot_and_for_its_selected_node() {
    let restoring = Cluster::healthy()
        .unbound()
        .with_claim("spec: {dataSourceRef: {kind: VolumeSnapshot, name: monday}}");
    restoring.assert_error(
        "claim-not-bound",
        &["VolumeSnapshot shop/monday", "does not exist"],
    );
    restoring
        .with(
            "volumesnapshots",
            "shop/monday",
            "status: {error: {message: no space}}",
        )
        .assert_error("claim-not-bound", &["not ready", "no space"]);

    let selected = "metadata: {annotations: {volume.kubernetes.io/selected-node: gone}}";
    Cluster::healthy()
        .unbound()
        .with_claim(selected)
        .assert_error("claim-not-bound", &["gone", "selected-node-"]);
}

#[test]
fn each_mismatch_with_an_existing_volume_is_named() {
    let mut cluster = Cluster::healthy().unbound().with(
        "storageclasses",
        "fast",
        "provisioner: kubernetes.io/no-provisioner",
    );
    cluster.objects["persistentvolumes"] = Cluster::healthy().objects["persistentvolumes"].take();
    let available = cluster.with_volume("{spec: {claimRef: null}, status: {phase: Available}}");

    for (patch, words) in [
        (
            "spec: {capacity: {storage: 1G}}",
            "has 1G, while the claim requests 1Gi",
        ),
        (
            "spec: {accessModes: [ReadWriteMany]}",
            "access mode ReadWriteOnce",
        ),
        ("spec: {volumeMode: Block}", "volumeMode Block"),
        ("spec: {storageClassName: slow}", r#"has the class "slow""#),
        (
            "{spec: {claimRef: {namespace: shop, name: data, uid: old}}, status: {phase: Released}}",
            r#""claimRef": null"#,
        ),
    ] {
        available
            .clone()
            .with_volume(patch)
            .assert_error("claim-not-bound", &["PersistentVolume pv-data", words]);
    }
}

#[test]
fn a_claim_whose_volume_was_deleted_is_lost() {
    Cluster::healthy()
        .with("persistentvolumes", "pv-data", "null")
        .assert_error("claim-not-bound", &["Lost"]);
}

#[test]
fn a_finished_pod_keeps_a_claim_terminating() {
    Cluster::healthy()
        .with_copy("pods", "shop/web", "shop/last-run")
        .with("pods", "shop/last-run", "status: {phase: Succeeded}")
        .with_claim("metadata: {deletionTimestamp: AN_HOUR_AGO}")
        .unscheduled("being deleted")
        .assert_error(
            "claim-terminating",
            &["pod/last-run", "deletes the claim's data"],
        );
}

#[test]
fn a_claim_for_one_pod_names_the_pod_that_has_it() {
    Cluster::healthy()
        .with_copy("pods", "shop/web", "shop/first")
        .with_claim("spec: {accessModes: [ReadWriteOncePod]}")
        .unscheduled("ReadWriteOncePod")
        .assert_error("claim-in-use", &["shop/first"]);
}

#[test]
fn each_half_of_a_resize_is_checked() {
    let resizing = Cluster::healthy().with_claim("spec: {resources: {requests: {storage: 2Gi}}}");
    let on_node = |since: &str| {
        resizing.clone().with_claim(&format!("status: {{conditions: [{{type: FileSystemResizePending, status: 'True', lastTransitionTime: {since}}}]}}"))
    };

    resizing.assert_error("resize-stuck", &["no resizer has picked up"]);
    resizing
        .clone()
        .with_controller()
        .assert_error("controller-fails", &["no csi-resizer sidecar"]);
    resizing
        .clone()
        .with_volume("spec: {capacity: {storage: 2Gi}}")
        .assert_error("resize-stuck", &["by hand"]);
    resizing
        .clone()
        .with_event("shop/data", "VolumeResizeFailed", "too large")
        .assert_error("resize-stuck", &["too large"]);
    on_node("AN_HOUR_AGO").assert_error("resize-stuck", &["the kubelet has not expanded"]);
    assert!(on_node("JUST_NOW").assert_no_finding().is_inconclusive());
}

#[test]
fn a_file_system_resize_without_a_pod_is_not_stuck() {
    let cluster = Cluster::healthy()
        .with_pod("null")
        .with_claim("{spec: {resources: {requests: {storage: 2Gi}}}, status: {allocatedResourceStatuses: {storage: NodeResizePending}}}");

    assert!(cluster.examine(json!("allNamespaces")).findings.is_empty());
}

#[test]
fn a_volume_that_is_not_deleted_is_explained() {
    let released = Cluster::healthy()
        .with_pod("null")
        .with_claim("null")
        .with_volume("status: {phase: Released}");
    let examine = |cluster: &Cluster| cluster.examine(json!({"volume": "pv-data"}));

    assert_only_error(
        &examine(&released),
        "volume-not-deleted",
        &["has not created"],
    );
    let failing = released
        .clone()
        .with_event("pv-data", "VolumeFailedDelete", "it has snapshots");
    assert_only_error(
        &examine(&failing),
        "volume-not-deleted",
        &["it has snapshots"],
    );
    let bound = Cluster::healthy().with_volume("metadata: {deletionTimestamp: AN_HOUR_AGO}");
    assert_only_error(
        &examine(&bound),
        "volume-not-deleted",
        &["still bound to the claim shop/data"],
    );
    assert!(
        examine(&released.with_volume("spec: {persistentVolumeReclaimPolicy: Retain}"))
            .findings
            .is_empty()
    );
}

#[test]
fn a_change_of_the_attributes_class_is_an_error_once_the_resizer_has_seen_it() {
    let requested = Cluster::healthy().with_claim("spec: {volumeAttributesClassName: gold}");
    requested.assert_error("resize-stuck", &["no resizer has picked up"]);
    requested
        .clone()
        .with_controller()
        .assert_error("controller-fails", &["no csi-resizer sidecar"]);

    requested.with_claim("status: {modifyVolumeStatus: {status: Pending, targetVolumeAttributesClassName: gold}}").assert_error("resize-stuck", &["VolumeAttributesClass gold", "does not exist"]);
}

#[test]
fn a_controller_is_found_by_its_vendor_and_its_error_about_the_claim_is_quoted() {
    let cluster = Cluster::healthy()
        .unbound()
        .with_controller()
        .with(
            "deployments",
            "csi/disks",
            "spec: {template: {spec: {containers: [{name: csi-provisioner, image: acme/csi}]}}}",
        )
        .with("csidrivers", "disk.example.com", "null");
    let with_provisioner = |name: &str| {
        cluster
            .clone()
            .with("storageclasses", "fast", &format!("provisioner: {name}"))
    };
    let log =
        "error provisioning \"shop/data\": selfLink was empty\nerror provisioning \"shop/other\"";

    with_provisioner("block.csi.acme.com")
        .with_log("csi/disks-1/csi-provisioner", log)
        .assert_error(
            "controller-fails",
            &["appears to be", "selfLink", "Upgrade it"],
        );
    with_provisioner("block.csi.other.com").assert_error("claim-not-bound", &["No workload"]);
}

#[test]
fn a_failed_snapshot_that_holds_a_claim_is_named() {
    let cluster = Cluster::healthy()
        .with_pod("null")
        .with_claim("metadata: {deletionTimestamp: AN_HOUR_AGO, finalizers: [snapshot.storage.kubernetes.io/pvc-as-source-protection]}")
        .with("volumesnapshots", "shop/monday", "{spec: {source: {persistentVolumeClaimName: data}}, status: {error: {message: no class}}}");

    assert_only_error(
        &cluster.examine(json!("allNamespaces")),
        "claim-terminating",
        &["VolumeSnapshot shop/monday", "no class"],
    );
}

#[test]
fn an_old_error_in_the_controllers_log_is_not_blamed() {
    let cluster = Cluster::healthy().unbound().with_controller();
    let logged = |time: &str, error: &str| {
        cluster.clone().with_log(
            "csi/disks-1/csi-provisioner",
            &format!("E{time}.000001 1 a.go:1] {error}"),
        )
    };
    let (general, about_claim) = (
        "Failed to watch *v1.Pod",
        r#"failed to provision "shop/data""#,
    );

    logged("0101 11:59:30", general).assert_error("controller-fails", &[general]);
    logged("0101 11:50:00", general).assert_error("claim-not-bound", &["is running"]);
    logged("0101 11:50:00", about_claim).assert_error("controller-fails", &[about_claim]);
    logged("1231 11:50:00", about_claim).assert_error("claim-not-bound", &["is running"]);
}
