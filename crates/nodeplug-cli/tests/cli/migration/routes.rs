//! Tests `migration route`, `migration status` and the router in a real cluster.

use std::collections::BTreeSet;

use nodeplug_kube::migration::{Controller, InTreePlugin, MIGRATED_PLUGINS, Route, Router, Volume};
use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::{eventually, eventually_async, lab};
use serde_json::{Value, json};

use crate::fixture::{CommandOutput, Root};

/// In the lab's Kubernetes release, migration is complete for the first two plugins. For Portworx,
/// migration is on but not complete, so each node's CSINode determines whether that node uses CSI.
const PLUGINS: [InTreePlugin; 3] = [
    InTreePlugin::AwsEbs,
    InTreePlugin::GcePd,
    InTreePlugin::Portworx,
];

/// The contents of a node's CSINode with respect to a plugin.
#[derive(Debug, Clone, Copy)]
enum CsiNodeState {
    /// The node has no CSINode.
    Absent,
    Empty,
    DriverOnly,
    /// The CSINode lists the plugin as migrated, but does not list the driver.
    MigratedOnly,
    MigratedWithDriver,
}

/// A node, and a volume that is used on it. All objects of a case are named after the case.
#[derive(Clone, Copy)]
struct Case {
    plugin: InTreePlugin,
    csinode: CsiNodeState,
}

impl Case {
    fn new(plugin: InTreePlugin, csinode: CsiNodeState) -> Self {
        Self { plugin, csinode }
    }

    fn all() -> Vec<Self> {
        use CsiNodeState::*;
        let mut cases = Vec::new();
        for plugin in PLUGINS {
            for csinode in [Absent, Empty, DriverOnly, MigratedOnly, MigratedWithDriver] {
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
            CsiNodeState::Absent => return None,
            CsiNodeState::Empty => ("", vec![]),
            CsiNodeState::DriverOnly => ("", vec![driver]),
            CsiNodeState::MigratedOnly => (self.plugin.name(), vec![]),
            CsiNodeState::MigratedWithDriver => (self.plugin.name(), vec![driver]),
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
    fn run_route_command(self, flags: &str) -> CommandOutput {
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

/// Returns the distinct values at a JSON pointer, across all objects of a resource type.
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
fn cases_with_route(routes: &[&str]) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for case in Case::all() {
        let answer = case.run_route_command("").json();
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

        let through_csi = cases_with_route(&["csi", "driver-missing"]);
        assert_eq!(through_csi.len(), 12);

        // The last pod that was created has a volume that gets attached. Once that volume is
        // attached, the controller has seen every pod.
        let attached = || values_at("volumeattachments", "/spec/nodeName");
        eventually("the controller has attached the volumes", || {
            attached().is_superset(&through_csi)
        });
        assert_eq!(attached(), through_csi);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_volume_is_at_risk_once_a_pod_uses_it_on_a_node_where_it_has_no_route() {
    in_lab(&["--controller-manager"], || {
        let root = Root::new();
        create_cases();
        wait_until_bound();
        root.run("migration status")
            .succeeds()
            .prints("No pod is at risk");

        create_pods();

        let status = root.run("migration status -o json").fails(1, "").json();
        let mut at_risk = BTreeSet::new();
        for plugin in status["plugins"].as_array().unwrap() {
            for name in plugin["volumesAtRisk"].as_array().unwrap() {
                at_risk.insert(name.as_str().unwrap().to_owned());
            }
        }
        assert_eq!(at_risk, cases_with_route(&["driver-missing", "unknown"]));
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_exit_status_shows_whether_the_volume_can_be_used() {
    in_lab(&[], || {
        create_cases();
        let exit_code = |plugin, csinode| Case::new(plugin, csinode).run_route_command("").code;

        assert_eq!(
            exit_code(InTreePlugin::AwsEbs, CsiNodeState::MigratedOnly),
            1
        );
        assert_eq!(
            exit_code(InTreePlugin::AwsEbs, CsiNodeState::MigratedWithDriver),
            0
        );
        assert_eq!(exit_code(InTreePlugin::Portworx, CsiNodeState::Absent), 1);
        assert_eq!(exit_code(InTreePlugin::Portworx, CsiNodeState::Empty), 0);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_controllers_settings_change_the_route() {
    in_lab(&[], || {
        create_cases();
        let route = |csinode, flags| {
            let output = Case::new(InTreePlugin::AwsEbs, csinode).run_route_command(flags);
            output.succeeds().json()["route"].take()
        };

        assert_eq!(
            route(CsiNodeState::MigratedWithDriver, "--off aws-ebs"),
            "in-tree"
        );
        assert_eq!(
            route(CsiNodeState::DriverOnly, "--controller-version 1.25"),
            "in-tree"
        );
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn on_a_node_that_does_not_exist_the_route_is_unknown() {
    in_lab(&[], || {
        let case = Case::new(InTreePlugin::AwsEbs, CsiNodeState::Absent);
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
        let case = Case::new(InTreePlugin::AwsEbs, CsiNodeState::MigratedWithDriver);
        let mut csinode = case.csinode().unwrap();
        lab::create(&csinode);
        let volume = serde_json::from_value(case.volume()).unwrap();

        let client = kube::Client::try_default().await.unwrap();
        let router = Router::start(client, Controller::for_release(34));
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
