//! Tests of the chains on a fake node, in states that are hard to reproduce reliably with real
//! pods.

mod sources;

use k8s_openapi::jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::chain::run_chain;
use super::node;
use super::volume::claim;
use crate::doctor::facts::host::{
    DEFAULT_ROOT, Directories, HostFacts, HostState, KUBELET_DEVICE_PLUGINS,
};
use crate::doctor::facts::{
    ClaimFacts, InstalledPlugins, Log, NodeContext, NodeFacts, PodFacts, ReadFailure,
};
use crate::doctor::report::{Report, Severity};

const DRIVER: &str = "a.example.com";
const NOW: &str = "2026-01-01T12:00:00Z";

/// A fake cluster with one node and one registered CSI driver.
struct Cluster {
    node: Value,
    lease: Value,
    daemonsets: Vec<Value>,
    /// The driver's pod, or null.
    pod: Value,
    is_in_csinode: bool,
    registrar_log: &'static str,
    waiting_pods: Vec<PodFacts>,
}

fn parse<T: DeserializeOwned>(value: &Value) -> T {
    T::deserialize(value).unwrap()
}

fn pod_spec() -> Value {
    let socket_dir = format!("/var/lib/kubelet/plugins/{DRIVER}");
    let mounts = json!([
        {"name": "endpoint", "mountPath": "/csi", "mountPropagation": "Bidirectional"},
        {"name": "registry", "mountPath": "/registration"},
    ]);
    let args = [
        "--csi-address=/csi/csi.sock".to_owned(),
        format!("--kubelet-registration-path={socket_dir}/csi.sock"),
    ];
    json!({
        "containers": [
            {"name": "driver", "volumeMounts": mounts},
            {"name": "registrar", "args": args, "volumeMounts": mounts},
            {"name": "metrics"},
        ],
        "volumes": [
            {"name": "endpoint", "hostPath": {"path": socket_dir}},
            {"name": "registry", "hostPath": {"path": "/var/lib/kubelet/plugins_registry"}},
        ],
    })
}

fn daemonset(name: &str, spec: &Value) -> Value {
    json!({
        "metadata": {"name": name, "namespace": "ns", "uid": name},
        "spec": {"template": {"spec": spec}},
    })
}

impl Cluster {
    fn healthy() -> Self {
        let state = json!({"running": {"startedAt": "2026-01-01T11:00:00Z"}});
        let statuses = ["driver", "registrar", "metrics"]
            .map(|name| json!({"name": name, "ready": true, "state": state}));
        let mut spec = pod_spec();
        spec["nodeName"] = "n".into();
        let owners = json!([{"uid": "set"}]);

        Self {
            node: json!({
                "metadata": {"name": "n", "labels": {"kubernetes.io/os": "linux"}},
                "status": {"conditions": [{"type": "Ready", "status": "True"}]},
            }),
            lease: json!({"spec": {"renewTime": NOW, "leaseDurationSeconds": 40}}),
            daemonsets: vec![daemonset("set", &pod_spec())],
            pod: json!({
                "metadata": {"name": "p", "namespace": "ns", "uid": "p", "ownerReferences": owners},
                "spec": spec,
                "status": {"phase": "Running", "containerStatuses": statuses},
            }),
            is_in_csinode: true,
            registrar_log: "INFO registered",
            waiting_pods: Vec::new(),
        }
    }

    fn container_status_mut(&mut self, container: usize) -> &mut Value {
        &mut self.pod["status"]["containerStatuses"][container]
    }

    fn exclude_driver(&mut self, selector: Value) {
        self.daemonsets[0]["spec"]["template"]["spec"]["nodeSelector"] = selector;
        self.pod = Value::Null;
        self.is_in_csinode = false;
    }

    fn check_node(&self) -> Report {
        self.check_node_with(|_| {})
    }

    fn facts(&self) -> (InstalledPlugins, NodeFacts) {
        let installed = InstalledPlugins {
            daemonsets: Ok(self.daemonsets.iter().map(parse).collect()),
            csidrivers: Ok(vec![parse(&json!({"metadata": {"name": DRIVER}}))]),
            ..InstalledPlugins::empty()
        };

        let mut node = NodeFacts::empty("n");
        node.node = Ok(parse(&self.node));
        node.lease = Ok(parse(&self.lease));
        node.pods = Ok(Vec::from_iter(parse::<Option<_>>(&self.pod)));
        if self.is_in_csinode {
            let spec = json!({"drivers": [{"name": DRIVER, "nodeID": "n"}]});
            node.csinode = Ok(parse(&json!({"spec": spec})));
        }
        let log = Ok(Log::new(self.registrar_log.into()));
        node.logs.insert(("p".into(), "registrar".into()), log);
        (installed, node)
    }

    fn check_node_with(&self, edit: impl FnOnce(&mut NodeFacts)) -> Report {
        let (installed, mut node) = self.facts();
        edit(&mut node);

        let now: Timestamp = NOW.parse().unwrap();
        let mut report = Report::default();
        node::check(
            &NodeContext::new(&installed, &node, now, []),
            &self.waiting_pods,
            &mut report,
        );
        report
    }
}

fn codes(report: &Report) -> Vec<&str> {
    report.findings.iter().map(|finding| finding.code).collect()
}

fn terminated_state(reason: &str, finished_at: &str) -> Value {
    json!({"terminated": {
        "exitCode": 137,
        "reason": reason,
        "startedAt": "2026-01-01T10:59:00Z",
        "finishedAt": finished_at,
    }})
}

#[test]
fn a_running_and_registered_driver_is_healthy() {
    let report = Cluster::healthy().check_node();

    assert_eq!(codes(&report), [""; 0]);
    assert_eq!(report.healthy[0].name, DRIVER);
}

#[test]
fn a_kubelet_that_has_missed_two_lease_renewals_is_down() {
    let mut cluster = Cluster::healthy();
    cluster.lease["spec"]["renewTime"] = "2026-01-01T11:59:45Z".into();
    assert_eq!(codes(&cluster.check_node()), [""; 0]);

    cluster.lease["spec"]["renewTime"] = "2026-01-01T11:59:30Z".into();
    assert_eq!(codes(&cluster.check_node()), ["kubelet-down"]);
}

#[test]
fn an_oom_killed_driver_is_reported_although_the_csinode_lists_it() {
    let mut cluster = Cluster::healthy();
    cluster.container_status_mut(0)["state"] = terminated_state("OOMKilled", NOW);

    let report = cluster.check_node();

    assert_eq!(codes(&report), ["driver-crashes"]);
    assert!(report.findings[0].message.contains("OOMKilled"));
}

#[test]
fn a_driver_counts_as_crashing_until_it_outlasts_its_previous_run() {
    let mut cluster = Cluster::healthy();
    cluster.container_status_mut(0)["restartCount"] = 5.into();
    cluster.container_status_mut(0)["lastState"] =
        terminated_state("Error", "2026-01-01T10:59:30Z");
    assert_eq!(codes(&cluster.check_node()), [""; 0]);

    cluster.container_status_mut(0)["state"]["running"]["startedAt"] =
        "2026-01-01T11:59:50Z".into();
    assert_eq!(codes(&cluster.check_node()), ["driver-crashes"]);
}

#[test]
fn a_crashed_optional_sidecar_is_not_reported() {
    let mut cluster = Cluster::healthy();
    cluster.container_status_mut(2)["state"] = terminated_state("Error", NOW);

    assert_eq!(codes(&cluster.check_node()), [""; 0]);
}

#[test]
fn a_listed_driver_that_the_kubelet_has_never_called_is_not_healthy() {
    let mut cluster = Cluster::healthy();
    cluster.registrar_log = "Registration Server started";

    assert_eq!(codes(&cluster.check_node()), ["unwatched-directory"]);
}

#[test]
fn a_driver_for_another_operating_system_is_not_reported() {
    let mut cluster = Cluster::healthy();
    cluster.exclude_driver(json!({"kubernetes.io/os": "windows"}));

    assert_eq!(codes(&cluster.check_node()), [""; 0]);
}

#[test]
fn an_excluded_driver_that_no_pod_needs_is_a_warning() {
    let mut cluster = Cluster::healthy();
    cluster.exclude_driver(json!({"disk": "ssd"}));

    let report = cluster.check_node();

    let finding = &report.findings[0];
    assert_eq!(finding.severity, Severity::Warning);
    assert_eq!(
        finding.fix.command.as_deref(),
        Some("kubectl label node n disk=ssd")
    );
}

#[test]
fn no_label_is_suggested_that_would_exclude_another_plugin() {
    let mut cluster = Cluster::healthy();
    cluster.exclude_driver(json!({"disk": "ssd"}));
    let mut other = pod_spec();
    other["containers"][0]["args"] = json!(["--drivername=b.example.com"]);
    let terms = json!([{"matchExpressions": [{"key": "disk", "operator": "DoesNotExist"}]}]);
    other["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
        json!({"nodeSelectorTerms": terms});
    cluster.daemonsets.push(daemonset("other", &other));

    let report = cluster.check_node();

    let mut findings = report.findings.iter();
    let finding = findings.find(|finding| finding.subject == DRIVER).unwrap();
    assert!(
        finding
            .fix
            .command
            .as_deref()
            .unwrap()
            .starts_with("kubectl patch")
    );
}

#[test]
fn a_driver_whose_pod_cannot_be_read_is_not_healthy() {
    let report = Cluster::healthy().check_node_with(|node| {
        node.pods = Err(ReadFailure {
            what: "the node's pods".into(),
            reason: "forbidden".into(),
        });
    });

    assert!(report.healthy.is_empty());
    assert!(report.is_inconclusive());
    assert_eq!(report.skipped[0].subject, "the node's pods");
}

#[test]
fn a_registrar_that_was_never_called_after_a_surge_update_has_lost_its_socket() {
    let mut cluster = Cluster::healthy();
    cluster.is_in_csinode = false;
    cluster.registrar_log = "Registration Server started";
    cluster.daemonsets[0]["spec"]["updateStrategy"] = json!({"rollingUpdate": {"maxSurge": 1}});
    assert_eq!(codes(&cluster.check_node()), ["unwatched-directory"]);

    cluster.pod["metadata"]["labels"] = json!({"pod-template-generation": "2"});
    assert_eq!(codes(&cluster.check_node()), ["registration-lost"]);
}

#[test]
fn a_recreated_socket_is_not_reported_as_an_unwatched_directory() {
    let mut cluster = Cluster::healthy();
    cluster.is_in_csinode = false;
    cluster.registrar_log = "INFO registered\nINFO waiting for the kubelet";

    let report = cluster.check_node();

    assert_eq!(codes(&report), ["missing-from-csinode"]);
    assert!(report.findings[0].message.contains("recreated its socket"));
}

#[test]
fn a_driver_that_has_just_started_is_inconclusive() {
    let mut cluster = Cluster::healthy();
    cluster.is_in_csinode = false;
    cluster.container_status_mut(1)["state"]["running"]["startedAt"] = NOW.into();

    let report = cluster.check_node();

    assert_eq!(codes(&report), [""; 0]);
    assert!(report.is_inconclusive());
}

#[test]
fn a_topology_collision_is_reported_only_if_the_nodes_label_confirms_it() {
    let mut cluster = Cluster::healthy();
    cluster.is_in_csinode = false;
    cluster.registrar_log =
        r#"RegisterPlugin error: topology value collision: "a":"1" but "a":"2""#;
    assert_eq!(codes(&cluster.check_node()), ["driver-refused"]);

    cluster.node["metadata"]["labels"]["a"] = "2".into();
    assert_eq!(codes(&cluster.check_node()), ["topology-collision"]);
}

#[test]
fn an_old_csinode_entry_does_not_confirm_a_registrar_that_was_never_called() {
    let mut cluster = Cluster::healthy();
    cluster.registrar_log = "Registration Server started";

    let report = cluster.check_node_with(|node| node.host = Some(Box::new(running_host())));

    assert!(report.healthy.is_empty());
    assert_eq!(report.unconfirmed[0].plugin.name, DRIVER);
}

#[test]
fn a_driver_that_is_named_like_a_sidecar_is_still_checked() {
    let mut cluster = Cluster::healthy();
    cluster.pod["spec"]["containers"][0]["image"] = "hostpath-provisioner".into();
    cluster.container_status_mut(0)["state"] = terminated_state("Error", NOW);

    assert_eq!(codes(&cluster.check_node()), ["driver-crashes"]);
}

#[test]
fn no_command_is_suggested_for_a_guessed_root_if_other_nodes_may_work() {
    let mut cluster = Cluster::healthy();
    cluster.is_in_csinode = false;
    cluster.registrar_log = "Registration Server started";
    cluster.pod["spec"]["volumes"][1]["hostPath"]["path"] = "/k0s/plugins_registry".into();
    assert!(
        cluster.check_node().findings[0]
            .fix
            .command
            .as_deref()
            .is_some()
    );

    cluster.daemonsets[0]["status"] = json!({"desiredNumberScheduled": 9, "numberReady": 9});
    assert_eq!(
        cluster.check_node().findings[0].fix.command.as_deref(),
        None
    );
}

#[test]
fn a_host_path_missing_after_a_reboot_is_not_reported_as_a_crash() {
    let mut cluster = Cluster::healthy();
    for container in 0..3 {
        cluster.container_status_mut(container)["state"] = terminated_state("Unknown", NOW);
    }
    let message = r#"MountVolume.SetUp failed for volume "endpoint""#;
    let event = json!({"reason": "FailedMount", "message": message, "lastTimestamp": NOW});

    let report = cluster.check_node_with(|node| {
        node.events.insert("p".into(), Ok(vec![parse(&event)]));
    });

    assert_eq!(codes(&report), ["driver-host-path-missing"]);
}

#[test]
fn a_driver_without_bidirectional_mount_propagation_is_a_warning() {
    let mut cluster = Cluster::healthy();
    for container in 0..2 {
        cluster.pod["spec"]["containers"][container]["volumeMounts"][0]["mountPropagation"] =
            "HostToContainer".into();
    }

    assert_eq!(codes(&cluster.check_node()), ["mounts-not-shared"]);
}

/// Adds a device plugin for the resources `a.com/serial` and `a.com/video`, and sets how many
/// devices of each the node has.
fn add_device_plugin(cluster: &mut Cluster, serial_count: &str, video_count: &str) {
    let dir = "/var/lib/kubelet/device-plugins";
    let spec = json!({
        "containers": [{
            "args": ["a.com/serial", "a.com/video"],
            "volumeMounts": [{"name": "dir", "mountPath": dir}],
        }],
        "volumes": [{"name": "dir", "hostPath": {"path": dir}}],
    });
    cluster.daemonsets.push(daemonset("devices", &spec));
    let counts = json!({"a.com/serial": serial_count, "a.com/video": video_count});
    cluster.node["status"]["capacity"] = counts.clone();
    cluster.node["status"]["allocatable"] = counts;
}

#[test]
fn an_empty_resource_is_not_reported_if_its_plugin_has_other_devices() {
    let mut cluster = Cluster::healthy();
    add_device_plugin(&mut cluster, "2", "0");
    assert_eq!(codes(&cluster.check_node()), [""; 0]);

    let mut cluster = Cluster::healthy();
    add_device_plugin(&mut cluster, "0", "0");
    assert!(cluster.check_node().has_errors());
}

#[test]
fn a_daemonset_is_matched_to_the_driver_that_it_is_named_after() {
    let mut spec = pod_spec();
    spec["containers"][1]["args"] = json!(["--kubelet-registration-path=/k/plugin/csi.sock"]);
    spec["volumes"][0]["hostPath"]["path"] = "/k/plugin".into();
    let drivers = ["nfs.csi.k8s.io", "smb.csi.k8s.io", "csi.other.io"];
    let installed = InstalledPlugins {
        daemonsets: Ok(vec![parse(&daemonset("csi-nfs-node", &spec))]),
        csidrivers: Ok(Vec::from(
            drivers.map(|name| parse(&json!({"metadata": {"name": name}}))),
        )),
        ..InstalledPlugins::empty()
    };
    let node = NodeFacts::empty("n");

    let context = NodeContext::new(&installed, &node, Timestamp::UNIX_EPOCH, []);

    assert_eq!(context.workloads[0].csi_driver.as_deref(), Some(drivers[0]));
}

/// Returns a pod that has been Pending for an hour. Each of the `events` is a reason and a time.
fn waiting_pod(events: &[(&str, &str)]) -> PodFacts {
    let events = events.iter().map(|(reason, time)| {
        parse(&json!({"type": "Warning", "reason": reason, "lastTimestamp": time}))
    });
    PodFacts {
        pod: parse(&json!({
            "metadata": {"name": "w", "creationTimestamp": "2026-01-01T11:00:00Z"},
            "spec": {"nodeName": "n"},
            "status": {"phase": "Pending", "startTime": "2026-01-01T11:00:00Z"},
        })),
        events: Ok(events.collect()),
        ..PodFacts::new(Default::default())
    }
}

#[test]
fn a_stuck_pod_with_no_known_cause_is_reported_for_its_node() {
    let mut cluster = Cluster::healthy();
    cluster
        .waiting_pods
        .push(waiting_pod(&[("FailedMount", NOW)]));

    assert_eq!(codes(&cluster.check_node()), ["pod-stuck"]);
}

#[test]
fn a_failed_mount_is_obsolete_after_a_later_sandbox_event() {
    let earlier = "2026-01-01T11:30:00Z";
    let pod = waiting_pod(&[("FailedMount", earlier), ("FailedCreatePodSandBox", NOW)]);
    let events = pod.events.unwrap();

    assert!(events[0].is_superseded_by_later_startup_step(&events));
    assert!(!events[0].is_superseded_by_later_startup_step(&events[..1]));
}

/// Checks a claim that was created at the time `created`, and that names a volume but is not bound
/// to it.
fn check_unbound_claim(created: &str) -> Report {
    let facts = ClaimFacts {
        claim: Ok(parse(&json!({
            "metadata": {"name": "data", "creationTimestamp": created},
            "spec": {"volumeName": "pv"},
        }))),
        volume: Ok(parse(&json!({"metadata": {"name": "pv"}}))),
        ..ClaimFacts::absent("shop", "data")
    };
    let installed = InstalledPlugins::empty();
    let node = NodeFacts::empty("n");
    let context = NodeContext::new(&installed, &node, NOW.parse().unwrap(), []);

    let mut report = Report::default();
    run_chain(&mut report, "volume", |chain| {
        claim::check_for_pod(chain, &context, &waiting_pod(&[]).pod, &facts).map(drop)
    });
    report
}

#[test]
fn an_unbound_claim_is_not_reported_until_the_controller_has_had_time_to_bind_it() {
    let new = check_unbound_claim("2026-01-01T11:59:50Z");
    assert_eq!(codes(&new), [""; 0]);
    assert!(new.is_inconclusive());

    let old = check_unbound_claim("2026-01-01T11:59:00Z");
    assert_eq!(codes(&old), ["claim-not-bound"]);
}

/// Returns the facts of a node whose kubelet is running in the default root.
fn running_host() -> HostFacts {
    HostFacts {
        dirs: Directories {
            root: DEFAULT_ROOT.into(),
            root_on_host: DEFAULT_ROOT.into(),
            device_plugins: KUBELET_DEVICE_PLUGINS.into(),
            device_plugins_on_host: KUBELET_DEVICE_PLUGINS.into(),
            ..Directories::default()
        },
        state: HostState::Running,
        ..HostFacts::default()
    }
}

#[test]
fn a_pod_without_an_owner_is_restarted_by_replacing_it() {
    let mut cluster = Cluster::healthy();
    cluster.is_in_csinode = false;
    let command = |cluster: &Cluster| cluster.check_node().findings.remove(0).fix.command.unwrap();
    assert_eq!(command(&cluster), "kubectl delete -n ns pod/p");

    cluster.daemonsets.clear();
    cluster.pod["metadata"]["ownerReferences"] = json!([]);
    assert_eq!(
        command(&cluster),
        "kubectl get -n ns pod/p -o json | kubectl replace --force -f -"
    );
}
