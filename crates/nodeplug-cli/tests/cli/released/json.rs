//! Each test shows the released form of an answer. Only its keys and the types of their values count.

use std::fs;

use nodeplug_testkit::Script;
use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::lab;
use nodeplug_wire::proto::device::{ContainerAllocateResponse, DeviceSpec, Mount};
use serde_json::{Value, json};

use crate::fixture::{NODEPLUG, Root};

/// Whether `actual` has every key of `released`, with a value of the same type. Each released item of a list must be
/// matched by some actual item.
fn keeps_form(actual: &Value, released: &Value) -> bool {
    match (actual, released) {
        (Value::Object(actual), Value::Object(released)) => {
            released.iter().all(|(key, released)| {
                actual
                    .get(key)
                    .is_some_and(|actual| keeps_form(actual, released))
            })
        }
        (Value::Array(actual), Value::Array(released)) => released
            .iter()
            .all(|released| actual.iter().any(|actual| keeps_form(actual, released))),
        _ => std::mem::discriminant(actual) == std::mem::discriminant(released),
    }
}

#[track_caller]
fn assert_form(actual: &Value, released: &Value) {
    assert!(
        keeps_form(actual, released),
        "{actual:#}\nhas lost a part of\n{released:#}"
    );
}

#[test]
fn a_form_may_gain_keys_but_not_lose_or_change_one() {
    let released = json!({"list": [{"key": 1}]});
    assert!(keeps_form(
        &json!({"list": [{"key": 2, "new": true}]}),
        &released
    ));
    for changed in [
        json!({}),
        json!({"list": []}),
        json!({"list": [{}]}),
        json!({"list": [{"key": "1"}]}),
    ] {
        assert!(!keeps_form(&changed, &released), "{changed}");
    }
}

fn capabilities() -> Value {
    json!({"attach": true, "selinuxRelabel": true, "fsGroup": true, "supportsMetrics": true, "requiresFSResize": true})
}

#[test]
fn status() {
    let root = Root::new();
    let _host = root.host("--with-samples");
    let _refused = root.serve("refused", Script::csi("a_b"));
    root.expect("csi.example.com", "registered");
    root.expect("example.com/bind", "registered");
    root.expect("a_b", "failed");

    let released = json!({"synced": true, "warnings": [], "plugins": [
        {"type": "", "name": "", "path": "", "endpoint": "", "versions": [""], "state": "", "active": true,
         "since": "", "error": null},
        {"error": ""},
        {"endpoint": null, "capabilities": capabilities()},
    ]});
    assert_form(&root.run("status -o json").ok().json(), &released);

    let watch = root.spawn("status --watch -o json");
    watch.wait_for_log("\n");
    assert_form(
        &serde_json::from_str(watch.log().lines().next().unwrap()).unwrap(),
        &released,
    );
}

#[test]
fn device() {
    let root = Root::new();
    let _host = root.host("");
    let script = Script::device("example.com/gpu").devices(2).with(|script| {
        script.allocation = ContainerAllocateResponse {
            mounts: vec![Mount::default()],
            devices: vec![DeviceSpec::default()],
            ..Default::default()
        };
    });
    let _plugin = root.serve("gpu", script);

    let allocation = json!({
        "resource": "", "owner": "", "deviceIds": [""], "envs": {}, "annotations": {}, "cdiDevices": [],
        "mounts": [{"containerPath": "", "hostPath": "", "readOnly": true}],
        "devices": [{"containerPath": "", "hostPath": "", "permissions": ""}],
    });
    let allocated = root.run("device allocate example.com/gpu --owner a --wait 60s -o json");
    assert_form(&allocated.ok().json(), &allocation);

    let list = json!({"warnings": [], "resources": [{
        "name": "", "state": "", "capacity": 0, "allocatable": 0, "free": 0,
        "devices": [{"id": "", "healthy": true, "owner": "", "numaNodes": []}, {"owner": null}],
        "allocations": [{"owner": "", "deviceIds": [""]}],
    }]});
    assert_form(&root.run("device list -o json").ok().json(), &list);

    let released = root.run("device release --owner a -o json");
    assert_form(&released.ok().json(), &json!({"released": [allocation]}));
}

#[test]
fn dra() {
    let root = Root::new();
    let _host = root.host("--with-samples");
    root.run("wait dra.example.com").ok();
    let answer = |devices: Value| json!({"driver": "", "claims": [{"namespace": "", "name": "", "uid": "", "error": null, "devices": devices}]});
    let device = json!({"requestNames": [], "poolName": "", "deviceName": "", "cdiDeviceIds": [""], "shareId": null});
    assert_form(
        &root
            .run("dra prepare dra.example.com --claim a -o json")
            .ok()
            .json(),
        &answer(json!([device])),
    );
    assert_form(
        &root
            .run("dra unprepare dra.example.com --claim a -o json")
            .ok()
            .json(),
        &answer(json!([])),
    );
}

#[test]
fn flex_call() {
    let root = Root::new();
    let reply = json!({"status": "Success", "message": "m", "device": "d", "volumeName": "v", "attached": true});
    fs::write(root.path("driver"), format!("#!/bin/sh\necho '{reply}'")).unwrap();
    root.run(&format!(
        "flex install a/b {}",
        root.path("driver").display()
    ))
    .ok();

    assert_form(
        &root.run("flex call a/b init -o json").ok().json(),
        &json!({"capabilities": capabilities()}),
    );
    for call in [
        "getvolumename",
        "attach node",
        "isattached node",
        "waitforattach device",
        "mountdevice dir device",
        "mount dir",
        "unmount dir",
        "unmountdevice dir",
        "detach volume node",
        "expandvolume dir 2 1",
        "expandfs device dir 2 1",
    ] {
        assert_form(
            &root
                .run(&format!("flex call a/b {call} -o json"))
                .ok()
                .json(),
            &reply,
        );
    }
}

#[test]
fn migration_translate() {
    let root = Root::new();
    let volume = json!({"kind": "PersistentVolume", "spec": {"cinder": {"volumeID": "c"}}});
    let translated = json!({"kind": "", "spec": {"csi": {"driver": "", "volumeHandle": ""}}});
    let translate = |input: Value| {
        fs::write(root.path("input"), input.to_string()).unwrap();
        root.run(&format!(
            "migration translate --to csi -o json {}",
            root.path("input").display()
        ))
        .ok()
        .json()
    };
    assert_form(&translate(json!([volume])), &translated);
    assert_form(
        &translate(json!([volume, volume])),
        &json!({"apiVersion": "", "kind": "", "items": [translated]}),
    );
}

fn finding() -> Value {
    json!({"code": "", "severity": "", "subject": "", "message": "", "fix": ""})
}

#[test]
fn doctor() {
    let root = Root::new();
    fs::create_dir(root.path("plugins_registry")).unwrap();
    let _plugins = [
        root.serve("good", Script::csi("good")),
        root.serve("bad", Script::csi("a_b")),
    ];
    let released = json!({
        "root": "", "node": "", "findings": [finding()],
        "healthy": [{"type": "", "name": "", "path": ""}],
        "skipped": [{"subject": "", "reason": ""}],
    });
    let ran = root.run("doctor --kubeconfig /no/cluster --node-name n -o json");
    assert_form(&ran.fails(1, "").json(), &released);
}

#[test]
fn check() {
    let root = Root::new();
    let case = json!({"name": "", "result": "", "seen": "", "why": ""});
    let refused = root.run(&format!("check -o json -- {NODEPLUG} mock csi --name a_b"));
    assert_form(
        &refused.fails(1, "").json(),
        &json!({"type": "", "name": "", "output": [], "cases": [case]}),
    );
    let exited = root.run("check -o json -- echo goodbye");
    assert_form(
        &exited.fails(1, "").json(),
        &json!({"type": null, "name": null, "output": [""]}),
    );
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_commands_that_read_a_cluster() {
    in_lab(&[], || {
        let root = Root::new();
        let source = json!({"volumeID": "vol-1"});
        lab::create_node();
        lab::create(
            &json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "v"}, "spec": {
                "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "awsElasticBlockStore": source,
            }}),
        );
        lab::create(
            &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": {
                "nodeName": lab::NODE, "containers": [{"name": "c", "image": "none"}],
                "volumes": [{"name": "v", "awsElasticBlockStore": source}],
            }}),
        );

        let status = json!({"plugins": [{
            "plugin": "", "driver": "", "controller": "", "volumes": 0, "volumesAtRisk": [""],
            "nodes": {"inTree": [], "migrated": [], "driverMissing": [""], "unknown": []},
            "podsAtRisk": [{"pod": "", "node": "", "volume": "", "route": ""}],
        }]});
        assert_form(
            &root.run("migration status -o json").fails(1, "").json(),
            &status,
        );

        let route = root.run(&format!(
            "migration route --node {} --pv v -o json",
            lab::NODE
        ));
        assert_form(
            &route.fails(1, "").json(),
            &json!({"route": "", "driver": "", "reason": ""}),
        );

        let report = json!({"root": null, "node": null, "nodes": 0, "healthy": [], "findings": [finding()], "skipped": []});
        assert_form(
            &root.run("doctor --cluster -o json").fails(1, "").json(),
            &report,
        );
    });
}
