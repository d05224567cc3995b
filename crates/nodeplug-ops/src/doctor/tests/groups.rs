//! Tests of namespaces, clusters and workloads.

use super::*;

/// Returns a cluster with `count` pods that wait for the same Secret, and one that cannot be scheduled.
fn with_stuck_pods(count: usize) -> Cluster {
    let mut cluster = Cluster::healthy().creating();
    for name in (0..count).map(|index| format!("shop/app-{index}")) {
        let error = r#"failed for volume "pv-data" : secret "login" not found"#;
        cluster =
            cluster
                .with_copy("pods", "shop/web", &name)
                .with_event(&name, "FailedMount", error);
    }
    cluster.unscheduled("Insufficient cpu")
}

fn causes(report: &Report) -> Vec<(&str, usize)> {
    report
        .findings
        .iter()
        .map(|it| (it.subject.as_str(), it.affects.len()))
        .collect()
}

#[test]
fn stuck_pods_are_grouped_by_cause_with_the_largest_group_first() {
    for target in [
        json!({"namespace": "shop"}),
        json!("allNamespaces"),
        json!("cluster"),
    ] {
        let report = with_stuck_pods(3).examine(target);

        assert_eq!(causes(&report), [("Secret shop/login", 3), ("shop/web", 1)]);
    }
}

#[test]
fn every_pod_is_listed_even_if_only_a_sample_is_examined() {
    let report = with_stuck_pods(150).examine(json!("allNamespaces"));

    assert_eq!(
        causes(&report),
        [("Secret shop/login", 150), ("shop/web", 1)]
    );
}

#[test]
fn a_namespace_does_not_show_the_problems_of_another() {
    let cluster = with_stuck_pods(1).with("pods", "other/idle", "status: {phase: Succeeded}");

    assert_eq!(causes(&cluster.examine(json!({"namespace": "other"}))), []);
}

#[test]
fn a_claim_and_its_pod_share_one_finding() {
    let report = Cluster::healthy()
        .unbound()
        .examine(json!({"namespace": "shop"}));

    let mut affected = assert_only_error(&report, "claim-not-bound", &[]).affects;
    affected.sort();
    assert_eq!(affected, ["pod shop/web", "pvc shop/data"]);
}

#[test]
fn a_claim_that_waits_for_its_first_pod_is_not_stuck() {
    let cluster = Cluster::healthy().unbound().with_pod("null").with(
        "storageclasses",
        "fast",
        "volumeBindingMode: WaitForFirstConsumer",
    );

    for target in [
        json!("allNamespaces"),
        json!({"claim": {"namespace": "shop", "name": "data"}}),
    ] {
        let report = cluster.examine(target);
        assert!(
            report.findings.is_empty() && !report.is_inconclusive(),
            "{report:#?}"
        );
    }
}

#[test]
fn a_workload_reports_its_stuck_pods_and_the_pods_that_it_cannot_create() {
    let examine = |cluster: Cluster| {
        cluster.examine(json!({"owner": ["StatefulSet", {"namespace": "shop", "name": "db"}]}))
    };
    let cluster = Cluster::healthy().with(
        "statefulsets",
        "shop/db",
        "{spec: {replicas: 2, selector: {matchLabels: {app: db}}}, status: {replicas: 1}}",
    );

    assert_only_error(
        &examine(
            cluster
                .clone()
                .with_event("shop/db", "FailedCreate", "exceeded quota"),
        ),
        "pods-not-created",
        &["ResourceQuota"],
    );
    assert!(examine(cluster.clone().creating()).findings.is_empty());
    assert_only_error(
        &examine(cluster.creating().with_pod("metadata: {labels: {app: db}}")),
        "pod-stuck",
        &["pod shop/web"],
    );
}

#[test]
fn a_claim_with_many_healthy_pods_still_shows_its_stuck_one() {
    let mut cluster = Cluster::healthy();
    for index in 0..30 {
        cluster = cluster.with_copy("pods", "shop/web", &format!("shop/app-{index}"));
    }

    let report = cluster
        .creating()
        .examine(json!({"claim": {"namespace": "shop", "name": "data"}}));

    assert_only_error(&report, "pod-stuck", &["pod shop/web"]);
}

#[test]
fn the_pods_of_a_node_that_is_down_are_listed() {
    let cluster = Cluster::healthy()
        .with("nodes", "n1", "status: {conditions: [{type: Ready, status: Unknown}]}")
        .with_pod("status: {conditions: [{type: Ready, status: 'False'}], containerStatuses: [{name: app, ready: true, state: {running: {startedAt: AN_HOUR_AGO}}}]}");

    for target in ["allNamespaces", "cluster"] {
        assert_only_error(
            &cluster.examine(json!(target)),
            "node-not-ready",
            &["pod shop/web"],
        );
    }
}

#[test]
fn a_claim_whose_pod_is_within_its_grace_period_is_not_stuck() {
    let cluster = Cluster::healthy()
        .with_claim("metadata: {deletionTimestamp: AN_HOUR_AGO}")
        .with_pod("metadata: {deletionTimestamp: NOW}");

    assert!(!cluster.examine(json!("allNamespaces")).has_errors());
}

#[test]
fn a_workload_without_pods_is_an_error_unless_its_old_pod_is_still_stopping() {
    let examine = |cluster: &Cluster| {
        cluster.examine(json!({"owner": ["Deployment", {"namespace": "shop", "name": "wiki"}]}))
    };
    let cluster = Cluster::healthy().with(
        "deployments",
        "shop/wiki",
        "spec: {selector: {matchLabels: {app: wiki}}}",
    );

    assert_only_error(
        &examine(&cluster),
        "pods-not-created",
        &["its missing pods"],
    );
    assert!(
        !examine(&cluster.with_pod("metadata: {labels: {app: wiki}, deletionTimestamp: NOW}"))
            .has_errors()
    );
}

#[test]
fn a_workload_without_pods_is_listed_although_it_has_no_event() {
    let cluster = Cluster::healthy().with(
        "statefulsets",
        "shop/db",
        "spec: {selector: {matchLabels: {app: db}}}",
    );

    for target in [json!({"namespace": "shop"}), json!("allNamespaces")] {
        assert_only_error(
            &cluster.examine(target.clone()),
            "pods-not-created",
            &["StatefulSet shop/db"],
        );
        let scaled_down = cluster
            .clone()
            .with("statefulsets", "shop/db", "spec: {replicas: 0}");
        assert_eq!(causes(&scaled_down.examine(target)), []);
    }
}

#[test]
fn a_deployment_and_its_replica_set_share_one_finding() {
    let failure =
        "status: {conditions: [{type: ReplicaFailure, status: 'True', message: exceeded quota}]}";
    let cluster = Cluster::healthy()
        .with("deployments", "shop/wiki", failure)
        .with("replicasets", "shop/wiki-1", failure)
        .with(
            "replicasets",
            "shop/wiki-1",
            "metadata: {ownerReferences: [{kind: Deployment, name: wiki, controller: true}]}",
        )
        .with_event("shop/wiki-1", "FailedCreate", "exceeded quota")
        .with(
            "events",
            "shop/wiki-1.FailedCreate",
            "involvedObject: {kind: ReplicaSet}",
        );

    assert_eq!(
        causes(&cluster.examine(json!("allNamespaces"))),
        [("Deployment shop/wiki", 2)]
    );
}

#[test]
fn a_bound_claim_whose_volume_is_gone_is_listed_before_it_turns_lost() {
    let report = Cluster::healthy()
        .with_volume("null")
        .examine(json!({"namespace": "shop"}));

    assert_only_error(&report, "claim-not-bound", &["pv-data has been deleted"]);
}

#[test]
fn a_node_reports_the_dead_mount_of_a_running_pod() {
    let error = r#"failed for volume "pv-data" : transport endpoint is not connected"#;
    let cluster = Cluster::healthy().with_pod("status: {containerStatuses: [{name: app, ready: true, state: {running: {startedAt: AN_HOUR_AGO}}}]}");
    assert_eq!(causes(&cluster.examine(json!({"node": "n1"}))), []);

    let report = cluster
        .with_event("shop/web", "FailedMount", error)
        .examine(json!({"node": "n1"}));
    assert_only_error(&report, "volume-unusable", &["shop/web"]);
}

#[test]
fn an_evicted_pod_does_not_hide_a_workload_without_pods_but_its_deletion_does() {
    let cluster = Cluster::healthy()
        .with(
            "deployments",
            "shop/wiki",
            "spec: {selector: {matchLabels: {app: wiki}}}",
        )
        .with_pod("{metadata: {labels: {app: wiki}}, status: {phase: Failed}}");
    assert_only_error(
        &cluster.examine(json!("allNamespaces")),
        "pods-not-created",
        &[],
    );

    let deleted = cluster.with(
        "deployments",
        "shop/wiki",
        "metadata: {deletionTimestamp: NOW}",
    );
    assert_eq!(causes(&deleted.examine(json!("allNamespaces"))), []);
}

#[test]
fn a_sidecar_that_keeps_failing_a_long_startup_probe_is_listed() {
    let last_run = "{terminated: {startedAt: AN_HOUR_AGO, finishedAt: '2026-01-01T11:55:00Z'}}";
    let cluster = Cluster::healthy()
        .with_pod("{spec: {initContainers: [{name: proxy, restartPolicy: Always}]}, status: {phase: Pending, containerStatuses: [{name: app, state: {waiting: {reason: PodInitializing}}}]}}")
        .with_pod(&format!("status: {{initContainerStatuses: [{{name: proxy, started: false, restartCount: 30, state: {{running: {{startedAt: JUST_NOW}}}}, lastState: {last_run}}}]}}"));

    assert_only_error(
        &cluster.examine(json!("allNamespaces")),
        "pod-stuck",
        &["proxy keeps exiting"],
    );
}

#[test]
fn each_kind_of_workload_is_listed_if_its_next_pod_is_not_created() {
    let selector = "spec: {selector: {matchLabels: {app: db}}}";
    for (resource, stuck, waiting) in [
        (
            "statefulsets",
            "{spec: {replicas: 2}, status: {replicas: 1, availableReplicas: 1}}",
            "status: {availableReplicas: 0}",
        ),
        ("daemonsets", "{}", "status: {observedGeneration: 1}"),
        (
            "daemonsets",
            "status: {observedGeneration: 1, desiredNumberScheduled: 2, currentNumberScheduled: 1}",
            "status: {desiredNumberScheduled: 1}",
        ),
        ("jobs", "{}", "status: {failed: 1}"),
        ("jobs", "{}", "spec: {managedBy: example.com/queue}"),
        (
            "jobs",
            "{spec: {parallelism: 2}, status: {active: 1}}",
            "status: {succeeded: 1}",
        ),
        (
            "jobs",
            "{spec: {completions: 3}, status: {succeeded: 1}}",
            "status: {succeeded: 3}",
        ),
    ] {
        let cluster = Cluster::healthy()
            .with(resource, "shop/db", selector)
            .with(resource, "shop/db", stuck);
        assert_only_error(
            &cluster.examine(json!("allNamespaces")),
            "pods-not-created",
            &["shop/db"],
        );
        assert_eq!(
            causes(
                &cluster
                    .with(resource, "shop/db", waiting)
                    .examine(json!("allNamespaces"))
            ),
            []
        );
    }
}

#[test]
fn a_container_that_keeps_exiting_is_listed_right_after_each_exit() {
    for state in [
        "{waiting: {reason: CrashLoopBackOff}}",
        "{terminated: {exitCode: 0, finishedAt: JUST_NOW}}",
    ] {
        let cluster = Cluster::healthy()
            .with_pod("status: {conditions: [{type: ContainersReady, status: 'False', lastTransitionTime: JUST_NOW}]}")
            .with_pod(&format!("status: {{containerStatuses: [{{name: app, restartCount: 4, state: {state}, lastState: {{terminated: {{exitCode: 0}}}}}}]}}"));

        assert_only_error(
            &cluster.examine(json!("allNamespaces")),
            "pod-stuck",
            &["keeps exiting"],
        );
    }
}

#[test]
fn a_container_that_exits_with_0_is_listed_only_if_it_will_be_restarted() {
    let cluster = Cluster::healthy()
        .with_pod("status: {conditions: [{type: ContainersReady, status: 'False', lastTransitionTime: JUST_NOW}]}")
        .with_pod("status: {containerStatuses: [{name: app, restartCount: 4, state: {terminated: {exitCode: 0, finishedAt: JUST_NOW}}}]}");

    assert_only_error(
        &cluster.examine(json!("allNamespaces")),
        "pod-stuck",
        &["keeps exiting"],
    );
    let job = cluster.with_pod("spec: {restartPolicy: OnFailure}");
    assert_eq!(causes(&job.examine(json!("allNamespaces"))), []);
}
