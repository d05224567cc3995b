//! Tests of a pod's stages, from scheduling to termination.

use super::*;

fn in_zone(zone: &str) -> String {
    format!(
        "spec: {{nodeAffinity: {{required: {{nodeSelectorTerms: [{{matchExpressions: [{{key: zone, operator: In, values: [{zone}]}}]}}]}}}}}}"
    )
}

fn with_container(status: &str) -> Cluster {
    Cluster::healthy().with_pod(&format!(
        "status: {{containerStatuses: [{{name: app, {status}}}]}}"
    ))
}

fn with_second_volume(cluster: Cluster) -> Cluster {
    cluster
        .with_copy("persistentvolumes", "pv-data", "pv-logs")
        .with_copy("persistentvolumeclaims", "shop/data", "shop/logs")
        .with("persistentvolumeclaims", "shop/logs", "spec: {volumeName: pv-logs}")
        .with_pod("spec: {volumes: [{name: data, persistentVolumeClaim: {claimName: data}}, {name: logs, persistentVolumeClaim: {claimName: logs}}]}")
}

#[test]
fn a_volume_that_no_usable_node_can_reach_is_the_culprit() {
    let in_b = Cluster::healthy()
        .with_volume(&in_zone("b"))
        .unscheduled("volume node affinity conflict");
    in_b.assert_error(
        "volume-unreachable",
        &["pv-data", "zone In (b)", "no such node"],
    );

    let with_node =
        in_b.with_copy("nodes", "n1", "n2")
            .with("nodes", "n2", "metadata: {labels: {zone: b}}");
    with_node
        .clone()
        .with(
            "nodes",
            "n2",
            "spec: {taints: [{key: node.kubernetes.io/unschedulable, effect: NoSchedule}]}",
        )
        .assert_error("volume-unreachable", &["n2 is cordoned"]);
    with_second_volume(with_node)
        .with("persistentvolumes", "pv-logs", &in_zone("a"))
        .assert_error(
            "volume-unreachable",
            &["pv-data", "pv-logs", "no node has both"],
        );
}

#[test]
fn a_stuck_pod_with_no_known_cause_is_an_error_that_names_its_stage_and_volumes() {
    Cluster::healthy()
        .creating()
        .assert_error("pod-stuck", &[r#""stage":"mount""#, "pv-data"]);
    Cluster::healthy()
        .unscheduled("Insufficient cpu")
        .assert_error("pod-stuck", &["scheduling", "Insufficient cpu"]);
}

#[test]
fn a_long_event_is_quoted_in_full() {
    let message = format!(
        r#"MountVolume.SetUp failed for volume "pv-data" : {}"#,
        "word ".repeat(190).trim()
    );

    Cluster::healthy()
        .creating()
        .with_event("shop/web", "FailedMount", &message)
        .assert_error("mount-fails", &[&message]);
}

#[test]
fn a_pod_that_is_starting_or_has_finished_has_no_error() {
    let is_new = "metadata: {creationTimestamp: JUST_NOW}";
    let slow_init = "spec: {initContainers: [{name: init}]}\nstatus: {phase: Pending, initContainerStatuses: [{name: init, state: {running: {startedAt: AN_HOUR_AGO}}}], containerStatuses: [{name: app, state: {waiting: {reason: PodInitializing}}}]}";
    let cache_error = r#"failed for volume "pv-data" : failed to sync secret cache"#;
    for cluster in [
        Cluster::healthy().creating().with_pod(is_new),
        Cluster::healthy().creating().with_pod(is_new).with_event(
            "shop/web",
            "FailedMount",
            cache_error,
        ),
        Cluster::healthy()
            .creating()
            .with_pod("metadata: {creationTimestamp: '2026-01-01T11:57:00Z'}")
            .with_event("shop/web", "Pulling", "")
            .with("events", "shop/web.Pulling", is_new),
        Cluster::healthy().with_pod(
            &slow_init
                .replace("{name: init}", "{name: init, restartPolicy: Always}")
                .replace("AN_HOUR_AGO", "JUST_NOW"),
        ),
        Cluster::healthy()
            .unscheduled("Insufficient cpu")
            .with_pod(is_new),
        Cluster::healthy().with_pod(slow_init),
        Cluster::healthy().with_pod("status: {phase: Succeeded}"),
        Cluster::healthy().with_pod("status: {phase: Failed}"),
        Cluster::healthy().with_pod("metadata: {deletionTimestamp: JUST_NOW}"),
    ] {
        for report in [
            cluster.examine_pod(),
            cluster.examine(json!("allNamespaces")),
        ] {
            assert!(!report.has_errors(), "{report:#?}");
        }
    }
}

#[test]
fn a_volume_that_needs_no_plugin_is_checked_too() {
    Cluster::healthy()
        .creating()
        .with_pod("spec: {volumes: [{name: certs, secret: {secretName: tls}}]}")
        .with_event(
            "shop/web",
            "FailedMount",
            r#"MountVolume.SetUp failed for volume "certs" : secret "tls" not found"#,
        )
        .assert_error("mount-fails", &["Create Secret shop/tls"]);
}

#[test]
fn a_pod_that_waits_for_its_volumes_again_after_a_reboot_is_not_running() {
    with_container("state: {terminated: {exitCode: 255}}")
        .with_pod("status: {conditions: [{type: PodReadyToStartContainers, status: 'False'}]}")
        .with_event(
            "shop/web",
            "FailedMount",
            r#"failed for volume "pv-data" : access denied by server"#,
        )
        .assert_error("mount-fails", &["server's export"]);
}

#[test]
fn two_volumes_with_one_handle_are_an_error_only_while_the_pod_waits() {
    let twins = with_second_volume(Cluster::healthy());

    assert!(!twins.examine_pod().has_errors());
    assert_eq!(
        twins.examine(json!("allNamespaces")).findings[0].affects,
        ["pv pv-data", "pv pv-logs"]
    );
    twins
        .creating()
        .assert_error("duplicate-volume-handle", &["pv-data", "pv-logs", "disk-1"]);
}

#[test]
fn a_slow_change_of_ownership_is_named() {
    let event = "Setting volume ownership for /k/pods/web/volumes/kubernetes.io~csi/pv-data/mount is taking longer than expected";

    Cluster::healthy()
        .creating()
        .with_event("shop/web", "VolumePermissionChangeInProgress", event)
        .assert_error("fs-group-slow", &["OnRootMismatch"]);
}

#[test]
fn a_container_that_cannot_get_its_sub_path_or_its_device_is_explained() {
    with_container(r#"state: {waiting: {reason: CreateContainerConfigError, message: 'failed to prepare subPath for volumeMount "data"'}}"#)
        .with_pod("spec: {containers: [{name: app, volumeMounts: [{name: data, mountPath: /data, subPath: db}]}]}")
        .assert_error("container-mount-fails", &["subPath db"]);
    with_container(
        "state: {waiting: {reason: CreateContainerError, message: unresolvable CDI devices}}",
    )
    .assert_error("container-device-fails", &[]);
}

#[test]
fn a_crash_is_blamed_on_a_volume_only_if_the_log_points_to_it() {
    let crashing = |log| {
        with_container(
            "state: {waiting: {reason: CrashLoopBackOff}}, lastState: {terminated: {exitCode: 1}}",
        )
        .with_log("shop/web/app", log)
    };

    crashing("mkdir /data/db: Permission denied").assert_error("volume-unusable", &["fsGroup"]);
    crashing("Is a directory: '/data'").with_pod("spec: {containers: [{name: app, volumeMounts: [{name: data, mountPath: /data, subPath: a.yml}]}]}").assert_error("volume-unusable", &["subPath"]);
    crashing("write failed: No space left on device").assert_error("volume-unusable", &["is full"]);
    crashing("open /etc/app.conf: permission denied").assert_error("pod-stuck", &["keeps exiting"]);
}

#[test]
fn a_running_pod_with_an_abnormal_volume_is_not_healthy() {
    Cluster::healthy()
        .with_event(
            "shop/web",
            "VolumeConditionAbnormal",
            "Volume data: the disk is gone",
        )
        .assert_error("volume-unusable", &["the disk is gone"]);
}

#[test]
fn each_reason_for_a_pod_that_is_stuck_terminating_is_told_apart() {
    let terminating = Cluster::healthy().with_pod(
        "metadata: {deletionTimestamp: '2026-01-01T11:48:30Z', deletionGracePeriodSeconds: 30}",
    );
    let stopped = terminating
        .clone()
        .with_pod("status: {containerStatuses: [{name: app, state: {terminated: {exitCode: 0}}}]}");

    terminating.assert_error("pod-stuck", &["stuck Terminating for 12m", "hung volume"]);
    stopped.assert_error("unmount-stuck", &["pv-data (driver disk.example.com)"]);
    stopped
        .clone()
        .with(
            "nodes",
            "n1",
            "status: {conditions: [{type: Ready, status: Unknown}]}",
        )
        .assert_error("node-not-ready", &["out-of-service"]);
    stopped
        .with_pod("metadata: {deletionGracePeriodSeconds: 0, finalizers: [example.com/keep]}")
        .assert_error("pod-stuck", &["example.com/keep"]);
}

fn wants_gpus(count: u32, message: &str) -> Cluster {
    Cluster::healthy().unscheduled(message).with_pod(&format!(
        "spec: {{containers: [{{name: app, resources: {{limits: {{a.com/gpu: {count}}}}}}}]}}"
    ))
}

#[test]
fn a_shortage_is_blamed_on_unhealthy_devices_only_if_they_would_be_enough() {
    let with_devices = |count| {
        wants_gpus(count, "Insufficient a.com/gpu").with(
            "nodes",
            "n1",
            "status: {capacity: {a.com/gpu: 4}, allocatable: {a.com/gpu: 3}}",
        )
    };

    with_devices(4).assert_error("devices-unhealthy", &["1 of the 4 devices"]);
    with_devices(5).assert_error("not-enough-devices", &[]);
}

#[test]
fn a_resource_that_dra_serves_from_a_shared_slice_needs_no_device_plugin() {
    let class = r#"spec: {extendedResourceName: a.com/gpu, selectors: [{cel: {expression: 'device.driver == "gpu.a.com"'}}]}"#;
    let cluster = wants_gpus(1, "cannot allocate all claims").with("deviceclasses", "gpus", class);

    cluster.assert_error("claim-not-allocated", &["has published no devices"]);
    cluster
        .with("resourceslices", "all", "spec: {driver: gpu.a.com}")
        .with("resourceclaims", "lab/first", "status: {allocation: {devices: {results: [{driver: gpu.a.com, device: gpu-0}]}}, reservedFor: [{name: trainer}]}").assert_error("claim-not-allocated", &["no node has free devices", "lab/first", "trainer"]);
}

#[test]
fn a_rejected_pod_and_an_unhealthy_device_of_a_running_pod_are_errors() {
    Cluster::healthy().with_pod("status: {phase: Failed, reason: UnexpectedAdmissionError, message: no healthy devices, containerStatuses: null}").assert_error("pod-rejected", &["no healthy devices"]);
    with_container("allocatedResourcesStatus: [{name: a.com/gpu, resources: [{resourceID: gpu-2, health: Unhealthy}]}]").assert_error("devices-unhealthy", &["gpu-2"]);
}

#[test]
fn a_container_that_waits_again_or_beside_a_running_one_is_stuck() {
    let waiting = "state: {waiting: {reason: ContainerCreating}}";
    let beside_sidecar = format!(
        "{{spec: {{initContainers: [{{name: proxy, restartPolicy: Always}}]}}, status: {{initContainerStatuses: [{{name: proxy, state: {{running: {{startedAt: AN_HOUR_AGO}}}}}}], containerStatuses: [{{name: app, {waiting}}}]}}}}"
    );
    for cluster in [
        with_container(&format!(
            "{waiting}, lastState: {{terminated: {{reason: ContainerStatusUnknown}}}}"
        )),
        with_container("state: {terminated: {exitCode: 255}}"),
        Cluster::healthy().with_pod(&beside_sidecar),
    ] {
        cluster.assert_error("pod-stuck", &[]);
        assert!(cluster.examine(json!("allNamespaces")).has_errors());
    }
}

#[test]
fn a_mistyped_command_is_not_taken_for_a_missing_mount_program() {
    let finding = with_container(
        "state: {waiting: {reason: RunContainerError, message: executable file not found}}",
    )
    .assert_error("pod-stuck", &[]);

    assert!(!finding.fix.advice.contains("nfs"));
}

#[test]
fn a_dead_mount_of_a_running_pod_is_an_error_and_its_password_is_hidden() {
    let error =
        r#"failed for volume "pv-data" : -o password=hunter2 transport endpoint is not connected"#;

    Cluster::healthy()
        .with_event("shop/web", "FailedMount", error)
        .assert_error("volume-unusable", &["password=[redacted] transport"]);
}

#[test]
fn a_sub_path_is_blamed_for_a_directory_only_if_the_log_names_it() {
    let crashing = |log| {
        with_container("state: {waiting: {reason: CrashLoopBackOff}}, lastState: {terminated: {exitCode: 1}}")
            .with_pod("spec: {volumes: [{name: config, configMap: {name: a}}, {name: login, secret: {secretName: b}}], containers: [{name: app, volumeMounts: [{name: config, mountPath: /c/app.toml, subPath: app.toml}, {name: login, mountPath: /s/key, subPath: key}]}]}")
            .with_log("shop/web/app", log)
    };

    crashing("read /s/key: is a directory").assert_error("volume-unusable", &[r#"missing: "key""#]);
    crashing("cat: read error: Is a directory")
        .assert_error("pod-stuck", &["possible cause", "/c/app.toml", "/s/key"]);
}

fn with_unstarted_sidecar(status: &str) -> Cluster {
    Cluster::healthy().with_pod(&format!(
        "{{spec: {{initContainers: [{{name: proxy, restartPolicy: Always}}]}}, status: {{phase: Pending, initContainerStatuses: [{{name: proxy, started: false, {status}}}], containerStatuses: [{{name: app, state: {{waiting: {{reason: PodInitializing}}}}}}]}}}}"
    ))
}

#[test]
fn a_sidecar_may_take_long_to_pass_its_startup_probe() {
    let cluster = with_unstarted_sidecar("state: {running: {startedAt: AN_HOUR_AGO}}");

    assert!(!cluster.examine(json!("allNamespaces")).has_errors());
}

#[test]
fn a_listing_has_a_container_that_is_running_between_its_restarts() {
    for cluster in [
        with_unstarted_sidecar("restartCount: 12, state: {running: {startedAt: '2026-01-01T11:58:00Z'}}, lastState: {terminated: {exitCode: 0, startedAt: '2026-01-01T11:53:00Z', finishedAt: '2026-01-01T11:57:59Z'}}"),
        with_container("restartCount: 40, ready: true, state: {running: {startedAt: JUST_NOW}}, lastState: {terminated: {exitCode: 1, startedAt: '2026-01-01T11:53:40Z', finishedAt: '2026-01-01T11:54:50Z'}}")
            .with_pod("status: {conditions: [{type: ContainersReady, status: 'True', lastTransitionTime: JUST_NOW}]}"),
    ] {
        cluster.assert_error("pod-stuck", &["keeps exiting"]);
        assert!(cluster.examine(json!("allNamespaces")).has_errors());
    }
}

#[test]
fn a_program_that_crashes_is_not_said_to_wait_for_the_kubelet() {
    let finding = with_container(
        "state: {waiting: {reason: CrashLoopBackOff}}, lastState: {terminated: {exitCode: 1}}",
    )
    .assert_error("pod-stuck", &["keeps exiting"]);

    assert_eq!(finding.stall.unwrap().waits_for, None);
}

#[test]
fn the_fix_for_a_deployments_pod_that_bypasses_the_scheduler_edits_the_deployment() {
    Cluster::healthy()
        .creating()
        .with("resourceclaims", "shop/gpu", "{}")
        .with_pod("spec: {volumes: null, resourceClaims: [{name: gpu, resourceClaimName: gpu}]}")
        .with_pod("metadata: {labels: {pod-template-hash: 5d}, ownerReferences: [{kind: ReplicaSet, name: web-5d, controller: true}]}")
        .assert_error("claim-not-allocated", &["kubectl edit -n shop deployment/web\""]);
}

#[test]
fn an_event_from_nodeplug_is_explained_like_the_kubelets() {
    let failing = |error: &str| {
        Cluster::healthy().creating().with_event(
            "shop/web",
            "FailedMount",
            &format!(r#"MountVolume.SetUp failed for volume "pv-data" : {error}"#),
        )
    };

    failing("the Secret csi/login does not exist; create it")
        .assert_error("mount-fails", &["Create Secret csi/login"]);
    failing("disk.example.com: NodeStageVolume failed: NotFound: no disk")
        .assert_error("mount-fails", &["cannot find the volume"]);
    failing("disk.example.com: NodePublishVolume timed out after 120s")
        .assert_error("mount-fails", &["call hangs"]);
}

#[test]
fn a_failure_that_a_node_agent_reports_only_as_an_event_is_explained() {
    for (reason, stage, text) in [
        (
            "UnexpectedAdmissionError",
            "admission",
            "cannot allocate the pod's devices",
        ),
        (
            "Failed",
            "container start",
            "cannot prepare one of the pod's containers",
        ),
    ] {
        let finding = with_container("ready: false, state: {waiting: {reason: ContainerCreating}}")
            .with_pod("status: {phase: Pending}")
            .with_event("shop/web", reason, "the agent's error")
            .assert_error("pod-stuck", &[text, "the agent's error"]);

        assert_eq!(finding.stall.unwrap().stage, stage);
    }
}
