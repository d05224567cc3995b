//! Tests for removed volume types and for what an upgrade would break, in a real cluster.

use std::process::Command;

use nodeplug_kube::migration::RemovedPlugin;
use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::lab;
use serde_json::{Value, json};

use crate::fixture::{CommandOutput, Root};

fn pod_with_volume(name: &str, mut volume: Value) -> Value {
    volume["name"] = "v".into();
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {"nodeName": lab::NODE, "containers": [{"name": "c", "image": "none"}], "volumes": [volume]},
    })
}

/// Creates a PersistentVolume, its claim and a pod, all with this name.
fn create_volume_with_claim_and_pod(name: &str, mut spec: Value) {
    spec["capacity"] = json!({"storage": "1Gi"});
    spec["accessModes"] = json!(["ReadWriteOnce"]);
    spec["claimRef"] = json!({"namespace": "default", "name": name});
    lab::create(
        &json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}),
    );

    let resources = json!({"requests": {"storage": "1Gi"}});
    let claim =
        json!({"accessModes": ["ReadWriteOnce"], "volumeName": name, "resources": resources});
    lab::create(
        &json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": claim}),
    );
    lab::create(&pod_with_volume(
        name,
        json!({"persistentVolumeClaim": {"claimName": name}}),
    ));
}

fn rbd() -> Value {
    json!({"rbd": {"image": "a", "monitors": ["192.0.2.9:6789"]}})
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn each_removal_release_matches_the_api_servers_warning() {
    in_lab(&[], || {
        let sources = json!({
            "cephfs": {"monitors": ["m"]},
            "flocker": {"datasetName": "d"},
            "glusterfs": {"endpoints": "e", "path": "p"},
            "photonPersistentDisk": {"pdID": "d"},
            "quobyte": {"registry": "r:1", "volume": "v"},
            "rbd": rbd()["rbd"],
            "scaleIO": {"gateway": "g", "system": "s", "volumeName": "v", "secretRef": {"name": "s"}},
            "storageos": {"volumeName": "v"},
        });
        for plugin in RemovedPlugin::ALL {
            let field = plugin.volume_field();
            let root = Root::new();
            let file = root.write(
                "pod.json",
                pod_with_volume("a", json!({field: sources[field]})).to_string(),
            );

            let output = CommandOutput::run(Command::new("kubectl").args([
                "create",
                "--dry-run=server",
                "-f",
                &file,
            ]));

            output
                .succeeds()
                .warns(&format!("non-functional in v1.{}+", plugin.removed_in()));
        }
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn every_command_reports_a_pod_with_a_removed_volume_type() {
    in_lab(&["--controller-manager"], || {
        lab::create_node();
        create_volume_with_claim_and_pod("ceph", rbd());
        lab::kubectl("wait pvc/ceph --for jsonpath={.status.phase}=Bound --timeout 2m");
        // A replacement PV that is listed after the bound one, and is reserved for the same claim.
        let spec = json!({
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "claimRef": {"namespace": "default", "name": "ceph"},
            "csi": {"driver": "d", "volumeHandle": "a"},
        });
        lab::create(
            &json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "new"}, "spec": spec}),
        );
        let root = Root::new();
        let route = format!("migration route --node {} --claim default/ceph", lab::NODE);

        root.run(&route)
            .fails(1, "")
            .prints("removed: kubernetes.io/rbd was removed in 1.31");
        root.run(&format!("{route} --controller-version 1.30"))
            .succeeds()
            .prints("until 1.31");

        let status = root.run("migration status -o json").fails(1, "").json();
        assert_eq!(
            status["removedPlugins"][0]["podsAtRisk"][0]["pod"],
            "default/ceph"
        );

        // The Node has to be Ready, or `doctor` would report that as the first cause.
        let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
        lab::kubectl(&format!(
            "patch node {} --subresource status --patch {ready}",
            lab::NODE
        ));
        for scope in [
            "--cluster",
            "--pod default/ceph",
            &format!("--node {}", lab::NODE),
        ] {
            let mut doctor = Command::new(crate::fixture::NODEPLUG);
            doctor.args(["doctor", "-o", "json"]).args(scope.split(' '));
            CommandOutput::run(&mut doctor)
                .fails(1, "")
                .prints("volume-type-removed");
        }
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn upgrade_to_lists_what_works_today_but_would_break() {
    in_lab(&[], || {
        lab::create_node();
        lab::create(
            &json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": {"name": lab::NODE}, "spec": {"drivers": []}}),
        );
        create_volume_with_claim_and_pod("ceph", rbd());
        create_volume_with_claim_and_pod("px", json!({"portworxVolume": {"volumeID": "a"}}));
        let class = json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "old"}, "provisioner": "kubernetes.io/rbd"});
        lab::create(&class);
        let status = |flags: &str| {
            Root::new().run(&format!(
                "migration status --controller-version 1.29 {flags}"
            ))
        };

        let safe_upgrade = status("--upgrade-to 1.30")
            .succeeds()
            .prints("breaks no in-tree volume");
        assert!(
            safe_upgrade.stdout.contains("portworx") && !safe_upgrade.stdout.contains("aws-ebs"),
            "{safe_upgrade:?}"
        );
        status("--upgrade-to 1.28").fails(2, "not an upgrade");

        let breaks = &status("--upgrade-to 1.31 -o json").fails(1, "").json()["upgrade"]["breaks"];
        assert_eq!(breaks.as_array().unwrap().len(), 2, "{breaks}");
        assert_eq!(breaks[0]["install"], "pxd.portworx.com");
        assert_eq!(breaks[0]["nodes"], json!([lab::NODE]));
        assert_eq!(breaks[1]["pods"][0]["pod"], "default/ceph");
        assert_eq!(breaks[1]["storageClasses"], json!(["old"]));
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_node_that_was_migrated_without_a_drain_gets_a_warning() {
    in_lab(&[], || {
        let name = "kubernetes.io/aws-ebs/aws://a/vol-1";
        let status = json!({"volumesAttached": [{"name": name, "devicePath": ""}]});
        lab::create(
            &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n"}, "status": status}),
        );
        let undrained = |flags: &str| {
            Root::new()
                .run(&format!("migration status {flags}"))
                .succeeds()
                .json()["undrained"]
                .take()
        };

        assert_eq!(undrained("-o json"), json!([{"node": "n", "volume": name}]));
        assert_eq!(undrained("-o json --off aws-ebs"), json!([]));
    });
}
