//! Tests that evaluate whole snapshots. Most of them describe one problem twice, with facts from
//! the API server and with facts from the node, and expect the same finding.

use std::collections::HashSet;

use nodeplug_kube::migration::InTreePlugin;
use nodeplug_wire::handshake::CallFailureKind;
use nodeplug_wire::proto::registration::{CSI_PLUGIN, DRA_PLUGIN, PluginInfo};
use serde_json::json;

use super::{Cluster, DRIVER, NOW, codes, parse, running_host, waiting_pod};
use crate::doctor::facts::host::{
    EndpointProbe, FailedCall, Handshake, HostFacts, HostState, NodeInfo, PluginApi, Probe,
    SocketFacts, UnwatchedSocket,
};
use crate::doctor::facts::{
    DraClaim, InstalledPlugins, NodeFacts, PodFacts, Scope, Snapshot, VolumeFacts,
};
use crate::doctor::report::Report;
use crate::doctor::rules;
use crate::survey::{Source, VolumeUse};

fn evaluate(installed: InstalledPlugins, scope: Scope) -> Report {
    rules::run(&Snapshot {
        now: NOW.parse().unwrap(),
        installed,
        scope,
        unread: Vec::new(),
    })
}

/// Evaluates what `doctor` sees when it runs on the node: the facts in `host`, and the cluster's
/// Node and CSINode.
fn evaluate_on_node(cluster: &Cluster, host: HostFacts) -> Report {
    let (_, facts) = cluster.facts();
    // Round-trip the facts through JSON, as happens when a debug pod collects them.
    let host = serde_json::from_value(json!(host)).unwrap();
    let node = NodeFacts {
        node: facts.node,
        csinode: facts.csinode,
        host: Some(host),
        ..NodeFacts::empty("n")
    };
    evaluate(InstalledPlugins::empty(), Scope::Host { node })
}

fn evaluate_pod(cluster: &Cluster, pod: PodFacts) -> Report {
    let (installed, node) = cluster.facts();
    let pod = Box::new(pod);
    evaluate(installed, Scope::Pod { pod, node })
}

fn evaluate_cluster(installed: InstalledPlugins, nodes: Vec<NodeFacts>) -> Report {
    let scope = Scope::Cluster {
        nodes,
        listed_daemonsets: HashSet::from(["set".to_owned()]),
        group: Default::default(),
    };
    evaluate(installed, scope)
}

fn volume_use(source: Source) -> VolumeUse {
    VolumeUse {
        pod: "shop/web".into(),
        node: "n".into(),
        volume: "v".into(),
        source,
    }
}

fn plugin_info(plugin_type: &str, version: &str) -> PluginInfo {
    PluginInfo {
        r#type: plugin_type.into(),
        name: DRIVER.into(),
        endpoint: "/csi/csi.sock".into(),
        supported_versions: vec![version.into()],
    }
}

/// Returns a node with one socket in its registry directory. The kubelet is not connected to that
/// socket.
fn host_with_socket(
    info: PluginInfo,
    response: Result<Option<NodeInfo>, FailedCall>,
    driver_name: Option<&str>,
) -> HostFacts {
    let handshake = Handshake {
        info,
        failure_as_kubelet: None,
        endpoint: EndpointProbe::Called {
            response,
            driver_name: driver_name.map(String::from),
        },
    };
    let socket = SocketFacts {
        path: "/var/lib/kubelet/plugins_registry/a.sock".into(),
        probe: Probe::Registration(Ok(Box::new(handshake))),
        is_connected: Some(false),
    };
    HostFacts {
        sockets: vec![socket],
        ..running_host()
    }
}

/// Returns a node with a working CSI driver, whose endpoint reports the name `driver_name`.
fn host_with_driver(driver_name: &str, topology: &[(&str, &str)]) -> HostFacts {
    let node_info = NodeInfo {
        node_id: "n".into(),
        topology: topology
            .iter()
            .map(|&(key, value)| (key.into(), value.into()))
            .collect(),
        ..NodeInfo::default()
    };
    host_with_socket(
        plugin_info(CSI_PLUGIN, "1.0.0"),
        Ok(Some(node_info)),
        Some(driver_name),
    )
}

/// Returns a cluster whose CSINode does not list the driver, and whose registrar has no useful log.
fn cluster_with_unlisted_driver() -> Cluster {
    let mut cluster = Cluster::healthy();
    cluster.is_in_csinode = false;
    cluster.registrar_log = "";
    cluster
}

/// Asserts that each report has only the finding `code`, and that its message contains `expected`.
#[track_caller]
fn assert_same_finding(reports: [Report; 2], code: &str, expected: &str) {
    for report in reports {
        assert_eq!(codes(&report), [code]);
        let message = &report.findings[0].message;
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_listed_driver_that_responds_is_healthy() {
    let report = evaluate_on_node(&Cluster::healthy(), host_with_driver(DRIVER, &[]));

    assert_eq!(codes(&report), [""; 0]);
    assert_eq!(report.healthy[0].name, DRIVER);
}

#[test]
fn a_socket_under_another_kubelet_root_is_unwatched() {
    let mut cluster = cluster_with_unlisted_driver();
    cluster.pod["spec"]["volumes"][1]["hostPath"]["path"] = "/k0s/plugins_registry".into();
    let socket = UnwatchedSocket {
        path: "/k0s/plugins_registry/a.sock".into(),
        is_in_container: false,
        api: PluginApi::Registration(plugin_info(CSI_PLUGIN, "1.0.0")),
    };
    let host = HostFacts {
        unwatched: vec![socket],
        ..running_host()
    };

    assert_same_finding(
        [cluster.check_node(), evaluate_on_node(&cluster, host)],
        "unwatched-directory",
        "puts its registration socket in /k0s/plugins_registry, but",
    );
}

#[test]
fn an_endpoint_path_that_exists_only_in_the_container_is_unreachable() {
    let mut cluster = cluster_with_unlisted_driver();
    cluster.pod["spec"]["containers"][1]["args"][1] =
        "--kubelet-registration-path=/csi/csi.sock".into();
    let failure = FailedCall {
        kind: CallFailureKind::Absent,
        message: "no such file".into(),
    };
    let host = host_with_socket(plugin_info(CSI_PLUGIN, "1.0.0"), Err(failure), None);

    assert_same_finding(
        [cluster.check_node(), evaluate_on_node(&cluster, host)],
        "endpoint-unreachable",
        "its endpoint's path is /csi/csi.sock, but",
    );
}

#[test]
fn a_registrar_that_keeps_waiting_for_its_driver_has_an_unreachable_endpoint() {
    let mut cluster = cluster_with_unlisted_driver();
    cluster.registrar_log = "Registration Server started\nINFO registered\nStill connecting";

    let report = cluster.check_node();

    assert_eq!(codes(&report), ["endpoint-unreachable"]);
    assert_eq!(report.findings[0].evidence, ["Still connecting"]);
}

#[test]
fn an_endpoint_that_belongs_to_another_driver_is_an_error() {
    let mut cluster = Cluster::healthy();
    cluster.pod["spec"]["containers"][1]["args"][1] =
        "--kubelet-registration-path=/k/b.com/csi.sock".into();
    let (mut installed, node) = cluster.facts();
    let other = parse(&json!({"metadata": {"name": "b.com"}}));
    installed.csidrivers.as_mut().unwrap().push(other);
    let pods = Vec::new();

    assert_same_finding(
        [
            evaluate(installed, Scope::Node { node, pods }),
            evaluate_on_node(&cluster, host_with_driver("b.com", &[])),
        ],
        "wrong-endpoint",
        "that is the socket of b.com",
    );
}

#[test]
fn a_dra_driver_that_the_kubelet_does_not_know_is_not_registered() {
    let mut cluster = cluster_with_unlisted_driver();
    cluster.node["status"]["nodeInfo"] = json!({"kubeletVersion": "v1.34.0"});
    let host = host_with_socket(plugin_info(DRA_PLUGIN, "v1.DRAPlugin"), Ok(None), None);

    let mut pod = waiting_pod(&[]);
    let message = "driver dra.com is not registered";
    let event = json!({"reason": "FailedPrepareDynamicResources", "message": message});
    pod.events = Ok(vec![parse(&event)]);
    let allocation = json!({"devices": {"results": [{"driver": "dra.com"}]}});
    pod.claims.push(DraClaim {
        name_in_pod: "gpu".into(),
        name: None,
        claim: Ok(parse(&json!({"status": {"allocation": allocation}}))),
    });

    assert_same_finding(
        [
            evaluate_pod(&cluster, pod),
            evaluate_on_node(&cluster, host),
        ],
        "not-registered",
        "the plugin is not registered with the kubelet",
    );
}

#[test]
fn a_stale_lease_or_a_dead_socket_shows_that_the_kubelet_is_down() {
    let mut cluster = Cluster::healthy();
    cluster.lease["spec"]["renewTime"] = "2026-01-01T11:00:00Z".into();
    let host = HostFacts {
        state: HostState::KubeletStopped,
        ..running_host()
    };

    assert_same_finding(
        [cluster.check_node(), evaluate_on_node(&cluster, host)],
        "kubelet-down",
        "the kubelet has stopped or is not responding",
    );
}

#[test]
fn a_running_driver_must_be_in_the_csinode() {
    let cluster = cluster_with_unlisted_driver();

    assert_same_finding(
        [
            cluster.check_node(),
            evaluate_on_node(&cluster, host_with_driver(DRIVER, &[])),
        ],
        "missing-from-csinode",
        "the CSINode does not list the driver",
    );
}

#[test]
fn a_problem_that_both_the_pod_and_the_socket_show_is_reported_once() {
    let (installed, mut node) = cluster_with_unlisted_driver().facts();
    node.host = Some(Box::new(host_with_driver(DRIVER, &[])));
    let pods = Vec::new();

    let report = evaluate(installed, Scope::Node { node, pods });

    assert_eq!(codes(&report), ["missing-from-csinode"]);
    let finding = &report.findings[0];
    assert_eq!(
        finding.fix.command.as_deref(),
        Some("kubectl delete -n ns pod/p")
    );
    assert!(finding.evidence[0].contains("plugins_registry/a.sock"));
}

#[test]
fn a_topology_that_differs_from_the_node_label_is_a_collision() {
    let mut cluster = cluster_with_unlisted_driver();
    cluster.node["metadata"]["labels"]["a"] = "2".into();
    cluster.registrar_log =
        r#"RegisterPlugin error: topology value collision: "a":"1" but "a":"2""#;

    assert_same_finding(
        [
            cluster.check_node(),
            evaluate_on_node(&cluster, host_with_driver(DRIVER, &[("a", "1")])),
        ],
        "topology-collision",
        "the driver reports the topology a=1, but the Node has the label a=2",
    );
}

#[test]
fn a_resource_with_capacity_must_have_allocatable_devices() {
    let mut cluster = cluster_with_unlisted_driver();
    cluster.exclude_driver(json!({"kubernetes.io/os": "windows"}));
    cluster.node["status"]["capacity"] = json!({"a.com/gpu": "4"});

    assert_same_finding(
        [
            cluster.check_node(),
            evaluate_on_node(&cluster, running_host()),
        ],
        "no-allocatable-devices",
        "all 4 devices are unhealthy",
    );
}

#[test]
fn a_migrated_volume_needs_its_driver() {
    let uses = || Ok(vec![volume_use(Source::InTree(InTreePlugin::AwsEbs))]);
    let cluster = Cluster::healthy();
    let (_, mut node) = cluster.facts();
    node.volume_uses = uses();

    assert_same_finding(
        [
            cluster.check_node_with(|node| node.volume_uses = uses()),
            evaluate(InstalledPlugins::empty(), Scope::Host { node }),
        ],
        "migrated-without-driver",
        "the node is missing ebs.csi.aws.com, which the pod shop/web needs",
    );
}

#[test]
fn each_failing_volume_of_one_driver_has_its_own_finding() {
    let mut pod = waiting_pod(&[]);
    let mut events = Vec::new();
    let (mut installed, node) = Cluster::healthy().facts();
    let spec = json!({"volumeLifecycleModes": ["Ephemeral"]});
    installed.csidrivers = Ok(vec![parse(
        &json!({"metadata": {"name": DRIVER}, "spec": spec}),
    )]);
    for name in ["one", "two"] {
        let volume = parse(&json!({"name": name, "csi": {"driver": DRIVER}}));
        let mut volume = VolumeFacts::new(&volume).unwrap();
        volume.resolve_backend("", &installed.controller, None);
        pod.volumes.push(volume);
        let message = format!(r#"failed for volume "{name}""#);
        events.push(parse(&json!({"reason": "FailedMount", "message": message})));
    }
    pod.events = Ok(events);
    let pod = Box::new(pod);

    let report = evaluate(installed, Scope::Pod { pod, node });

    assert_eq!(codes(&report), ["mount-fails", "mount-fails"]);
    assert_eq!(report.findings[1].evidence, [r#"failed for volume "two""#]);
}

#[test]
fn a_cause_found_in_sampled_logs_applies_to_all_nodes_with_the_same_problem() {
    let mut cluster = cluster_with_unlisted_driver();
    cluster.registrar_log = "RegisterPlugin error -- no";
    let nodes = (0..5).map(|index| {
        let (_, mut node) = cluster.facts();
        node.name = format!("n{index}");
        node.lease = Ok(None);
        node.volume_uses = Ok(vec![volume_use(Source::Csi(DRIVER.into()))]);
        // Of the nodes that have the same problem, `doctor` reads the logs of only the first three.
        if index >= 3 {
            node.logs.clear();
        }
        node
    });

    let report = evaluate_cluster(cluster.facts().0, nodes.collect());

    let (cause, symptoms) = report.findings.split_first().unwrap();
    assert_eq!(cause.code, "driver-refused");
    assert_eq!(cause.nodes, ["n0", "n1", "n2", "n3", "n4"]);
    let causes = Vec::from_iter(symptoms.iter().map(|finding| finding.cause));
    assert_eq!(causes, [Some("driver-refused"); 5]);
}

#[test]
fn text_from_the_node_is_escaped() {
    let mut host = running_host();
    host.mounts_in_registry.push("\x1b[2J".into());

    let report = evaluate_on_node(&cluster_with_unlisted_driver(), host);

    assert_eq!(report.finding_summaries(), [r"mount-in-registry \u{1b}[2J"]);
}

#[test]
fn a_driver_that_in_tree_and_csi_volumes_need_is_reported_once() {
    let plugin = InTreePlugin::AwsEbs;
    let node = || NodeFacts {
        volume_uses: Ok(vec![
            volume_use(Source::InTree(plugin)),
            volume_use(Source::Csi(plugin.driver().into())),
        ]),
        host: Some(Box::new(running_host())),
        ..NodeFacts::empty("n")
    };
    let installed = || InstalledPlugins {
        controller: Ok(nodeplug_kube::migration::Controller::for_release(34)),
        ..InstalledPlugins::empty()
    };

    for report in [
        evaluate(installed(), Scope::Host { node: node() }),
        evaluate_cluster(installed(), vec![node()]),
    ] {
        assert_eq!(codes(&report), ["migrated-without-driver"]);
    }
}
