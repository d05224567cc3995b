use std::collections::BTreeSet;
use std::fs;

use nodeplug_kube::migration::{Controller, InTreePlugin, MIGRATED_PLUGINS, Route, Router, Volume};
use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::lab::{self, NODE};
use nodeplug_testkit::{eventually, eventually_async, http_get};
use serde_json::{Value, json};

use crate::fixture::{Ran, Root, metrics_address};

const VOLUME: &str = "\
apiVersion: v1
kind: PersistentVolume
metadata: {name: disk}
spec:
  futureField: [kept, \"yes\", \"010\"]
  portworxVolume: {volumeID: px, readOnly: true}
";

fn translate(content: impl AsRef<[u8]>) -> Ran {
    let root = Root::new();
    fs::write(root.path("input"), content).unwrap();
    root.run(&format!(
        "migration translate --to csi -o json {}",
        root.path("input").display()
    ))
}

#[test]
fn every_form_of_a_file_gives_the_same_result() {
    let expected = translate(VOLUME)
        .fails(0, "PersistentVolume disk: readOnly is dropped")
        .json();
    assert_eq!(
        expected["spec"],
        json!({"futureField": ["kept", "yes", "010"], "csi": {"driver": "pxd.portworx.com", "volumeHandle": "px"}})
    );
    let object: Value = serde_saphyr::from_str(VOLUME).unwrap();
    let untyped = json!({"metadata": object["metadata"], "spec": object["spec"]});
    let windows = format!("\u{feff}{}", VOLUME.replace('\n', "\r\n"));
    let forms: [Vec<u8>; 8] = [
        format!("---\n# Source: empty.yaml\n---\n# Source: disk.yaml\n{VOLUME}---\n").into(),
        format!("%YAML 1.1\n---\n{VOLUME}...\n").into(),
        format!("{object:#}").into(),
        json!({"apiVersion": "v1", "kind": "List", "items": [object]})
            .to_string()
            .into(),
        json!({"apiVersion": "v1", "kind": "PersistentVolumeList", "items": [untyped]})
            .to_string()
            .into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        windows.into(),
    ];
    for form in forms {
        assert_eq!(translate(form).ok().json(), expected);
    }
}

#[test]
fn bad_objects_are_named_and_the_others_translated() {
    let job = "kind: CronJob\nspec: {jobTemplate: {spec: {template: {spec: {volumes: [{name: v, cinder: {volumeID: c}}]}}}}}";
    let bad = "kind: PersistentVolume\nmetadata: {name: bad}\nspec: {awsElasticBlockStore: {volumeID: 'aws://z/snap-1'}}";
    let ran = translate(format!(
        "{VOLUME}---\n{bad}\n---\nkind: Service\n---\na: b: c\n---\n{job}"
    ));
    let ran = ran
        .fails(
            1,
            "input: PersistentVolume bad: spec.awsElasticBlockStore.volumeID",
        )
        .fails(1, "left out 1 object")
        .fails(1, "line 14");
    assert_eq!(
        ran.json()["items"][1]["metadata"]["name"],
        "cinder.csi.openstack.org-c"
    );
    Root::new()
        .run("migration translate --to csi /no/such/file")
        .fails(2, "/no/such/file");
}

#[test]
fn a_bad_item_costs_no_other_and_kubectls_leniency_is_kept() {
    let good = json!({"kind": "PersistentVolume", "spec": {"cinder": {"volumeID": "c"}}});
    let list = json!({"kind": "List", "items": [{"metadata": {"name": "x"}}, good]});
    assert_eq!(
        translate(list.to_string())
            .fails(1, "x is not a Kubernetes object")
            .json()["kind"],
        "PersistentVolume"
    );
    assert_eq!(
        translate(format!("{good}\n{{\"kind\":}}"))
            .fails(1, "line 2")
            .json()["kind"],
        "PersistentVolume"
    );
    assert_eq!(
        translate(format!("{VOLUME}x: {{a: 1, a: 2}}")).ok().json()["x"],
        json!({"a": 2})
    );
    translate("sha: 12e03456").fails(1, "put it in quotes");

    let root = Root::new();
    fs::write(root.path("two"), format!("{VOLUME}---\n{VOLUME}")).unwrap();
    let command = format!(
        "migration translate --to csi {}",
        root.path("two").display()
    );
    let from_yaml: Value = serde_saphyr::from_str(&root.run(&command).ok().stdout).unwrap();
    assert_eq!(from_yaml, root.run(&format!("{command} -o json")).json());
}

#[test]
fn monstrous_input_is_refused() {
    let levels = (1..12).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9)));
    translate(format!("a0: &a0 x\n{}", String::from_iter(levels)))
        .fails(1, "aliases expand too far");
    translate(format!(
        "a: &a {}\nb: [{}]",
        "x".repeat(100_000),
        "*a,".repeat(10_000)
    ))
    .fails(1, "aliases expand too far");
    for depth in [101, 100_000] {
        translate("[".repeat(depth) + &"]".repeat(depth)).fails(1, "nested over 100");
        translate("- ".repeat(depth) + "a").fails(1, "nested over 100");
    }
    Root::new()
        .run("migration translate --to csi /dev/zero")
        .fails(1, "over 256 MiB");
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_label_is_written_before_readiness_and_kept() {
    in_lab(&[], || {
        let (root, listed) = (Root::new(), || {
            lab::csinode()["metadata"]["annotations"][MIGRATED_PLUGINS].clone()
        });
        let host = root.node_host(
            "--migrated-plugins gce-pd,kubernetes.io/aws-ebs --resync-period 200ms --metrics-address 127.0.0.1:0",
        );
        let address = metrics_address(&host);
        assert_eq!(http_get(&address, "/readyz").0, 503);
        lab::create_node();
        eventually("it is ready", || http_get(&address, "/readyz").0 == 200);
        assert_eq!(listed(), "kubernetes.io/aws-ebs,kubernetes.io/gce-pd");
        lab::kubectl(&format!(
            "annotate csinode {NODE} --overwrite {MIGRATED_PLUGINS}=x"
        ));
        eventually("it is put back", || {
            listed() == "kubernetes.io/aws-ebs,kubernetes.io/gce-pd"
        });
        drop(host);
        let _host = root.node_host("--migrated-plugins=");
        eventually("it is removed", || listed().is_null());
    });
}

fn csinode(name: &str, plugin: InTreePlugin, listed: bool, installed: bool) -> Value {
    let drivers =
        Vec::from_iter(installed.then(|| json!({"name": plugin.driver(), "nodeID": name})));
    let metadata = json!({"name": name, "annotations": {MIGRATED_PLUGINS: if listed { plugin.name() } else { "" }}});
    json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": metadata, "spec": {"drivers": drivers}})
}

fn persistent_volume(name: &str, plugin: InTreePlugin) -> Value {
    let id = if plugin == InTreePlugin::GcePd {
        "pdName"
    } else {
        "volumeID"
    };
    json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": {
        "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "claimRef": {"namespace": "default", "name": name},
        plugin.volume_field(): {id: format!("vol-{name}")},
    }})
}

fn names(list: &str, pointer: &str) -> BTreeSet<String> {
    lab::get(list)["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|item| item.pointer(pointer).unwrap().as_str().unwrap().into())
        .collect()
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn routes_agree_with_the_real_controller() {
    in_lab(&["--controller-manager"], || {
        let root = Root::new();
        let (mut objects, mut cases) = (Vec::new(), Vec::new());
        for plugin in [
            InTreePlugin::AwsEbs,
            InTreePlugin::GcePd,
            InTreePlugin::Portworx,
        ] {
            for node in [
                None,
                Some((false, false)),
                Some((false, true)),
                Some((true, false)),
                Some((true, true)),
            ] {
                let name = format!("case-{}", cases.len());
                let managed =
                    json!({"volumes.kubernetes.io/controller-managed-attach-detach": "true"});
                objects.push(
                    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "annotations": managed}}),
                );
                objects.extend(
                    node.map(|(listed, installed)| csinode(&name, plugin, listed, installed)),
                );
                objects.push(persistent_volume(&name, plugin));
                let claim = json!({"accessModes": ["ReadWriteOnce"], "volumeName": name, "resources": {"requests": {"storage": "1Gi"}}});
                objects.push(json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": claim}));
                cases.push(name);
            }
        }
        lab::create(&json!({"apiVersion": "v1", "kind": "List", "items": objects}));
        eventually("every claim is bound", || {
            names("pvc", "/status/phase") == BTreeSet::from(["Bound".into()])
        });
        assert!(
            root.run("migration status")
                .ok()
                .stdout
                .contains("No pod is at risk")
        );

        // The last case is attached, so once it is, the controller has seen every pod.
        for name in &cases {
            let volumes = json!([{"name": "v", "persistentVolumeClaim": {"claimName": name}}]);
            let containers = json!([{"name": "c", "image": "none", "volumeMounts": [{"name": "v", "mountPath": "/v"}]}]);
            lab::create(
                &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {"nodeName": name, "volumes": volumes, "containers": containers}}),
            );
        }
        let route = |name: &str, flags: &str| {
            root.run(&format!(
                "migration route --node {name} --pv {name} -o json{flags}"
            ))
        };
        let routed = |routes: &[&str]| -> BTreeSet<_> {
            cases
                .iter()
                .filter(|name| routes.contains(&route(name, "").json()["route"].as_str().unwrap()))
                .cloned()
                .collect()
        };
        let through_csi = routed(&["csi", "driver-missing"]);
        assert_eq!(through_csi.len(), 12);
        eventually("the controller has attached", || {
            names("volumeattachments", "/spec/nodeName").is_superset(&through_csi)
        });
        assert_eq!(names("volumeattachments", "/spec/nodeName"), through_csi);

        let status = root.run("migration status -o json").fails(1, "").json();
        let at_risk = status["plugins"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|plugin| plugin["volumesAtRisk"].as_array().unwrap());
        assert_eq!(
            BTreeSet::from_iter(at_risk.map(|name| name.as_str().unwrap().into())),
            routed(&["driver-missing", "unknown"])
        );
        assert_eq!(
            [3, 4, 10, 11].map(|case| route(&cases[case], "").code),
            [1, 0, 1, 0]
        );
        assert_eq!(
            route("case-4", " --off aws-ebs").ok().json()["route"],
            "in-tree"
        );
        assert_eq!(
            route("case-2", " --controller-version 1.25").ok().json()["route"],
            "in-tree"
        );
        assert_eq!(
            root.run("migration route --node nowhere --pv case-0 -o json")
                .json()["route"],
            "unknown"
        );
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_router_knows_nothing_until_it_has_synced_and_then_follows() {
    #[tokio::main(flavor = "current_thread")]
    async fn body() {
        let plugin = InTreePlugin::AwsEbs;
        lab::create(&csinode("a", plugin, true, true));
        let volume = serde_json::from_value(persistent_volume("v", plugin)).unwrap();
        let router = Router::start(
            kube::Client::try_default().await.unwrap(),
            Controller::of_release(34),
        );
        let route = || router.route(Volume::Persistent(&volume), "a");
        assert_eq!(route(), Route::NotKnownYet(plugin));
        router.synced().await;
        assert!(matches!(route(), Route::Csi(..)));
        lab::try_kubectl(
            "replace -f -",
            &csinode("a", plugin, true, false).to_string(),
        )
        .unwrap();
        eventually_async("the driver is missed", || {
            matches!(route(), Route::DriverMissing(..))
        })
        .await;
    }
    in_lab(&[], body);
}
