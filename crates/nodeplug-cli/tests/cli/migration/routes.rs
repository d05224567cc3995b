//! Tests `migration route`, `migration status` and the router in a real cluster.

use std::collections::BTreeSet;

use nodeplug_kube::migration::{Controller, InTreePlugin, MIGRATED_PLUGINS, Route, Router, Volume};
use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::{eventually, eventually_async, lab};
use serde_json::{Value, json};

use crate::fixture::{CommandOutput, Root};

/// In the lab's release, migration is complete for the first two plugins. For Portworx it is on, so
/// each node decides.
const PLUGINS: [InTreePlugin; 3] = [
    InTreePlugin::AwsEbs,
    InTreePlugin::GcePd,
    InTreePlugin::Portworx,
];

/// The contents of a node's CSINode with respect to a plugin.
#[derive(Debug, Clone, Copy)]
enum CsiNode {
    /// The node has no CSINode.
    Absent,
    Empty,
    DriverOnly,
    /// The CSINode lists the plugin as migrated, but does not list the driver.
    ListedOnly,
    ListedWithDriver,
}

/// A node, and a volume that is used on it. All objects of a case are named after the case.
#[derive(Clone, Copy)]
struct Case {
    plugin: InTreePlugin,
    csinode: CsiNode,
}

impl Case {
    fn new(plugin: InTreePlugin, csinode: CsiNode) -> Self {
        Self { plugin, csinode }
    }

    fn all() -> Vec<Self> {
        use CsiNode::*;
        let mut cases = Vec::new();
        for plugin in PLUGINS {
            for csinode in [Absent, Empty, DriverOnly, ListedOnly, ListedWithDriver] {
                cases.push(Self::new(plugin, csinode));
            }
        }
        cases
    }

    fn name(self) -> String {
        format!("{:?}-{:?}", self.plugin, self.csinode).to_lowercase()
    }

    fn node(self) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {
                "name": self.name(),
                "annotations": {"volumes.kubernetes.io/controller-managed-attach-detach": "true"},
            },
        })
    }

    fn csinode(self) -> Option<Value> {
        let driver = json!({"name": self.plugin.driver(), "nodeID": self.name()});
        let (migrated, drivers) = match self.csinode {
            CsiNode::Absent => return None,
            CsiNode::Empty => ("", vec![]),
            CsiNode::DriverOnly => ("", vec![driver]),
            CsiNode::ListedOnly => (self.plugin.name(), vec![]),
            CsiNode::ListedWithDriver => (self.plugin.name(), vec![driver]),
        };
        Some(json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "CSINode",
            "metadata": {"name": self.name(), "annotations": {MIGRATED_PLUGINS: migrated}},
            "spec": {"drivers": drivers},
        }))
    }

    fn volume(self) -> Value {
        let id_field = match self.plugin {
            InTreePlugin::GcePd => "pdName",
            _ => "volumeID",
        };
        json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": self.name()},
            "spec": {
                "capacity": {"storage": "1Gi"},
                "accessModes": ["ReadWriteOnce"],
                "claimRef": {"namespace": "default", "name": self.name()},
                self.plugin.volume_field(): {id_field: format!("vol-{}", self.name())},
            },
        })
    }

    fn claim(self) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": self.name()},
            "spec": {
                "accessModes": ["ReadWriteOnce"],
                "volumeName": self.name(),
                "resources": {"requests": {"storage": "1Gi"}},
            },
        })
    }

    fn pod(self) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": self.name()},
            "spec": {
                "nodeName": self.name(),
                "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": self.name()}}],
                "containers": [{
                    "name": "c",
                    "image": "none",
                    "volumeMounts": [{"name": "v", "mountPath": "/v"}],
                }],
            },
        })
    }

    /// Runs `migration route` for the case's volume on the case's node.
    fn route(self, flags: &str) -> CommandOutput {
        let name = self.name();
        let command = format!("migration route --node {name} --pv {name} -o json {flags}");
        Root::new().run(command.trim_end())
    }
}

/// Creates the objects of every case, except for the pods.
fn create_cases() {
    let mut objects = Vec::new();
    for case in Case::all() {
        objects.push(case.node());
        objects.extend(case.csinode());
        objects.push(case.volume());
        objects.push(case.claim());
    }
    lab::create(&json!({"apiVersion": "v1", "kind": "List", "items": objects}));
}

/// Returns the values that all objects of a resource type have at a JSON pointer.
fn values_at(resource: &str, pointer: &str) -> BTreeSet<String> {
    let mut values = BTreeSet::new();
    for item in lab::get(resource)["items"].as_array().unwrap() {
        let value = item.pointer(pointer).unwrap();
        values.insert(value.as_str().unwrap().to_owned());
    }
    values
}

fn wait_until_bound() {
    eventually("every claim is bound", || {
        values_at("pvc", "/status/phase") == BTreeSet::from(["Bound".into()])
    });
}

fn create_pods() {
    for case in Case::all() {
        lab::create(&case.pod());
    }
}

/// Returns the names of the cases for which `migration route` prints one of `routes`.
fn cases_routed(routes: &[&str]) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for case in Case::all() {
        let answer = case.route("").json();
        if routes.contains(&answer["route"].as_str().unwrap()) {
            names.insert(case.name());
        }
    }
    names
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn routes_agree_with_the_real_controller() {
    in_lab(&["--controller-manager"], || {
        create_cases();
        wait_until_bound();
        create_pods();

        let through_csi = cases_routed(&["csi", "driver-missing"]);
        assert_eq!(through_csi.len(), 12);

        // The last case is one that gets attached. Once that has happened, the controller has seen
        // every pod.
        let attached = || values_at("volumeattachments", "/spec/nodeName");
        eventually("the controller has attached", || {
            attached().is_superset(&through_csi)
        });
        assert_eq!(attached(), through_csi);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_volume_is_at_risk_once_a_pod_uses_it_where_it_has_no_route() {
    in_lab(&["--controller-manager"], || {
        let root = Root::new();
        create_cases();
        wait_until_bound();
        root.run("migration status")
            .ok()
            .prints("No pod is at risk");

        create_pods();

        let status = root.run("migration status -o json").fails(1, "").json();
        let mut at_risk = BTreeSet::new();
        for plugin in status["plugins"].as_array().unwrap() {
            for name in plugin["volumesAtRisk"].as_array().unwrap() {
                at_risk.insert(name.as_str().unwrap().to_owned());
            }
        }
        assert_eq!(at_risk, cases_routed(&["driver-missing", "unknown"]));
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_exit_status_shows_whether_the_volume_can_be_used() {
    in_lab(&[], || {
        create_cases();
        let code = |plugin, csinode| Case::new(plugin, csinode).route("").code;

        assert_eq!(code(InTreePlugin::AwsEbs, CsiNode::ListedOnly), 1);
        assert_eq!(code(InTreePlugin::AwsEbs, CsiNode::ListedWithDriver), 0);
        assert_eq!(code(InTreePlugin::Portworx, CsiNode::Absent), 1);
        assert_eq!(code(InTreePlugin::Portworx, CsiNode::Empty), 0);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_controllers_settings_change_the_route() {
    in_lab(&[], || {
        create_cases();
        let route = |csinode, flags| {
            let output = Case::new(InTreePlugin::AwsEbs, csinode).route(flags);
            output.ok().json()["route"].take()
        };

        assert_eq!(route(CsiNode::ListedWithDriver, "--off aws-ebs"), "in-tree");
        assert_eq!(
            route(CsiNode::DriverOnly, "--controller-version 1.25"),
            "in-tree"
        );
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn on_a_node_that_does_not_exist_the_route_is_unknown() {
    in_lab(&[], || {
        let case = Case::new(InTreePlugin::AwsEbs, CsiNode::Absent);
        lab::create(&case.volume());

        let command = format!(
            "migration route --node nowhere --pv {} -o json",
            case.name()
        );
        assert_eq!(Root::new().run(&command).json()["route"], "unknown");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_router_returns_not_known_yet_until_it_has_synced_and_then_tracks_changes() {
    #[tokio::main(flavor = "current_thread")]
    async fn body() {
        let case = Case::new(InTreePlugin::AwsEbs, CsiNode::ListedWithDriver);
        let mut csinode = case.csinode().unwrap();
        lab::create(&csinode);
        let volume = serde_json::from_value(case.volume()).unwrap();

        let client = kube::Client::try_default().await.unwrap();
        let router = Router::start(client, Controller::of_release(34));
        let route = || router.route(Volume::Persistent(&volume), &case.name());
        // The runtime has one thread, so the router's watch has not run yet.
        assert_eq!(route(), Route::NotKnownYet(case.plugin));

        router.synced().await;
        assert!(matches!(route(), Route::Csi(..)));

        csinode["spec"]["drivers"] = json!([]);
        lab::try_kubectl("replace -f -", &csinode.to_string()).unwrap();
        eventually_async("the driver is reported as missing", || {
            matches!(route(), Route::DriverMissing(..))
        })
        .await;
    }
    in_lab(&[], body);
}
