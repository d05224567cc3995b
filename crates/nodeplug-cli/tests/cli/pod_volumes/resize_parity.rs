//! Resizes the claims of the same pods first under nodeplug and then under a real kubelet, and compares
//! the drivers' requests, the claims, the Events and the metrics.

use nodeplug_testkit::http_get;
use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::{eventually, eventually_within};
use nodeplug_wire::tonic::Status;

use super::objects::{claim_volume, create_claim, create_csidriver, create_pod, wait_until_bound};
use super::*;

const METRICS_ADDRESS: &str = "127.0.0.1:10255";
const VOLUME_REASONS: [&str; 5] = [
    "FailedMount",
    "FileSystemResizeSuccessful",
    "FileSystemResizeFailed",
    "VolumeResizeFailed",
    "VolumeConditionAbnormal",
];

/// A pod with one claim. Both have the case's name.
pub(crate) struct Case {
    pub(crate) name: &'static str,
    /// The `csi` source of the claim's PersistentVolume.
    pub(crate) source: Value,
    pub(crate) resize: Resize,
    /// The reason of the Event on the pod with which the case ends.
    pub(crate) last_event: &'static str,
}

#[derive(PartialEq)]
pub(crate) enum Resize {
    Never,
    BeforeMount,
    AfterMount,
}

fn patch(object: &str, patch: Value) {
    lab::kubectl(&format!("patch {object} --type=merge -p {patch}"));
}

/// Does what the resizer does, once the volume has been expanded on the storage system.
pub(super) fn resize(name: &str) {
    let size = json!({"storage": "2Gi"});
    patch(
        &format!("pv/pv-{name}"),
        json!({"spec": {"capacity": size}}),
    );
    let status = json!({
        "allocatedResources": size,
        "allocatedResourceStatuses": {"storage": "NodeResizePending"},
        "conditions": [{"type": "FileSystemResizePending", "status": "True"}],
    });
    patch(
        &format!("pvc/{name} --subresource=status"),
        json!({"status": status}),
    );
}

fn undo_resize(name: &str) {
    let size = json!({"storage": "1Gi"});
    patch(
        &format!("pv/pv-{name}"),
        json!({"spec": {"capacity": size}}),
    );
    let status = json!({"capacity": size, "allocatedResources": size, "allocatedResourceStatuses": null, "conditions": null});
    patch(
        &format!("pvc/{name} --subresource=status"),
        json!({"status": status}),
    );
}

fn create_objects(cases: &[Case]) {
    lab::create(
        &json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "grows"}, "provisioner": "example.com/none", "allowVolumeExpansion": true}),
    );
    for case in cases {
        create_claim(
            case.name,
            json!({"csi": case.source, "storageClassName": "grows", "mountOptions": ["noatime"]}),
        );
        create_pod(case.name, json!({"volumes": [claim_volume(case.name)]}));
    }
    wait_until_bound();
    for case in cases.iter().filter(|case| case.resize != Resize::Never) {
        patch(
            &format!("pvc/{}", case.name),
            json!({"spec": {"resources": {"requests": {"storage": "2Gi"}}}}),
        );
    }
}

fn events(component: &str) -> Observations {
    let mut seen = Observations::new();
    for event in lab::get("events")["items"].as_array().unwrap() {
        let (object, reason) = (&event["involvedObject"], event["reason"].as_str().unwrap());
        if event["source"]["component"] == component && VOLUME_REASONS.contains(&reason) {
            seen.insert(format!(
                "event: {} {} {reason} {}",
                object["kind"], object["name"], event["type"]
            ));
        }
    }
    seen
}

fn claims() -> Observations {
    let describe = |claim: &Value| {
        let mut status = claim["status"].clone();
        for condition in status["conditions"].as_array_mut().into_iter().flatten() {
            let message = condition["message"].as_str().unwrap_or_default();
            *condition = json!([
                condition["type"],
                condition["status"],
                message.starts_with("failed to expand pvc with ")
            ]);
        }
        format!("claim {}: {status}", claim["metadata"]["name"])
    };
    lab::get("pvc")["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(describe)
        .collect()
}

/// Returns the series of the histograms that have a sample. The kubelet exports its gauges of usage only
/// together with the statistics of cgroups, which the lab does not have.
fn metrics() -> Observations {
    let text = http_get(METRICS_ADDRESS, "/metrics").1;
    let samples = text.lines().filter_map(|line| line.rsplit_once(' '));
    let is_compared = |&(series, value): &(&str, &str)| {
        let is_call = series.starts_with("csi_operations_seconds_count")
            && series.contains("Volume")
            && !series.contains("Unpublish");
        let is_operation = series.starts_with("storage_operation_duration_seconds_count")
            && ["volume_mount", "volume_fs_resize"]
                .iter()
                .any(|name| series.contains(name));
        // The kubelet also counts each retry of an infeasible resize, which calls no driver, as a success.
        let is_idle_retry =
            series.contains(r#"resize",status="success",volume_plugin="kubernetes.io/csi:full""#);
        (is_call || is_operation) && !is_idle_retry && value != "0"
    };
    samples
        .filter(is_compared)
        .map(|(series, _)| series.to_owned())
        .collect()
}

fn wait_for_last_events(cases: &[Case], component: &str) {
    for case in cases {
        let event = format!(r#""Pod" "{}" {}"#, case.name, case.last_event);
        eventually_within(DEADLINE, &event, || {
            events(component).iter().any(|it| it.contains(&event))
        });
    }
}

/// Runs the cases in a lab whose kubelet is stopped. `take_requests` returns the drivers' requests so
/// far, and forgets them if its argument is true. Without it, the drivers are real.
pub(crate) fn compare(
    root: &Root,
    cases: &[Case],
    take_requests: Option<&dyn Fn(bool) -> Observations>,
) {
    let requests = |forget| take_requests.map(|take| take(forget)).unwrap_or_default();
    let observe = |component| &(&events(component) | &claims()) | &(&metrics() | &requests(false));
    let resize_all = |when: Resize| {
        cases
            .iter()
            .filter(|case| case.resize == when)
            .for_each(|case| resize(case.name))
    };
    create_objects(cases);

    let mut host = root.start_host_as_node(&format!("--force --metrics-address {METRICS_ADDRESS}"));
    resize_all(Resize::BeforeMount);
    for case in cases {
        let wait = if case.last_event == "FailedMount" {
            ""
        } else {
            " --wait 60s"
        };
        let output = root.run(&format!("volume mount-pod default/{}{wait}", case.name));
        assert_eq!(
            output.code == 0,
            case.last_event != "FailedMount",
            "{output:?}"
        );
    }
    resize_all(Resize::AfterMount);
    wait_for_last_events(cases, "nodeplug");
    for case in cases.iter().filter(|case| case.resize != Resize::Never) {
        let series = format!(
            r#"kubelet_volume_stats_used_bytes{{namespace="default",persistentvolumeclaim="{}"}}"#,
            case.name
        );
        eventually(&series, || {
            http_get(METRICS_ADDRESS, "/metrics").1.contains(&series)
        });
    }
    let ours = observe("nodeplug");
    assert!(ours.iter().any(|it| it.contains("NodeGetVolumeStats")));
    for case in cases {
        root.run(&format!("volume unmount-pod default/{}", case.name))
            .succeeds();
    }
    assert_eq!(host.terminate(), Some(0));

    requests(true);
    cases
        .iter()
        .filter(|case| case.resize != Resize::Never)
        .for_each(|case| undo_resize(case.name));
    resize_all(Resize::BeforeMount);
    lab::run_command(
        "start-kubelet --volume-stats-agg-period=2s --sync-frequency=2s --feature-gates=CSIVolumeHealth=true",
    );
    for case in cases
        .iter()
        .filter(|case| case.resize == Resize::AfterMount)
    {
        lab::kubectl(&format!(
            "wait pod/{} --for=condition=Ready --timeout=90s",
            case.name
        ));
    }
    resize_all(Resize::AfterMount);
    wait_for_last_events(cases, "kubelet");
    expect_same("the results", &ours, || observe("kubelet"));
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn resizes_events_and_metrics_are_the_same_as_under_the_kubelet() {
    in_lab(&["--pods"], || {
        lab::run_command("stop-kubelet");
        let root = Root::at(lab::KUBELET_ROOT);
        let capabilities = [
            NodeCapability::ExpandVolume,
            NodeCapability::GetVolumeStats,
            NodeCapability::VolumeCondition,
        ];
        let drivers = ["good", "full", "broken"].map(|name| {
            create_csidriver(name, json!({"attachRequired": false}));
            serve_driver(&root, name, &capabilities)
        });
        drivers[1].edit(|script| {
            script
                .failing
                .insert("NodeExpandVolume", Status::out_of_range("too large"));
            script.storage.problem = Some("it is full".into());
        });
        drivers[2].edit(|script| {
            drop(
                script
                    .failing
                    .insert("NodePublishVolume", Status::internal("no disk")),
            )
        });
        lab::kubectl("create secret generic grow --from-literal=key=for-expansion");

        let case = |name, driver: &str, resize, last_event| {
            let secret = json!({"namespace": "default", "name": "grow"});
            let source = json!({"driver": driver, "volumeHandle": name, "fsType": "ext4", "nodeExpandSecretRef": secret});
            Case {
                name,
                source,
                resize,
                last_event,
            }
        };
        let cases = [
            case(
                "online",
                "good",
                Resize::AfterMount,
                "FileSystemResizeSuccessful",
            ),
            case(
                "at-mount",
                "good",
                Resize::BeforeMount,
                "FileSystemResizeSuccessful",
            ),
            case(
                "infeasible",
                "full",
                Resize::AfterMount,
                "VolumeResizeFailed",
            ),
            case("unmountable", "broken", Resize::Never, "FailedMount"),
        ];
        let take_requests = |forget: bool| {
            let mut seen = Observations::new();
            for driver in &drivers {
                let storage = driver.script().storage;
                // Only nodeplug undoes a publish that has failed.
                let requests = storage
                    .requests
                    .into_iter()
                    .filter(|(method, _)| *method != "NodeUnpublishVolume");
                seen.extend(requests.map(|(_, request)| request));
                seen.insert(format!(
                    "has a deadline: {}",
                    storage.publish_timeout.is_some()
                ));
                driver.edit(|script| script.storage.requests.retain(|_| !forget));
            }
            seen
        };

        compare(&root, &cases, Some(&take_requests));
    });
}
