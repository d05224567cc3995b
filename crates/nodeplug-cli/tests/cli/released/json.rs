//! Checks that each command's JSON output still has its released [shape](super::shape): the same
//! keys, with values of the same types. Each test is named after its command.

use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::{FakePlugin, Process, Script, lab};
use nodeplug_wire::proto::device::{ContainerAllocateResponse, DeviceSpec, Mount};
use serde_json::{Value, json};

use super::shape::assert_shape;
use crate::fixture::{NODEPLUG, Root};

fn capabilities_shape() -> Value {
    json!({
        "attach": true, "selinuxRelabel": true, "fsGroup": true, "supportsMetrics": true,
        "requiresFSResize": true,
    })
}

/// A host with a scripted plugin. The fields are dropped in order, so the root is deleted last.
struct Host {
    _process: Process,
    _plugin: FakePlugin,
    root: Root,
}

/// A host with a registered plugin, a failed one and a Flexvolume driver.
fn host_with_plugins() -> Host {
    let root = Root::new();
    let process = root.start_host("--with-samples");
    let refused = root.serve("refused", Script::csi("a_b"));
    root.wait_for_state("csi.example.com", "registered");
    root.wait_for_state("example.com/bind", "registered");
    root.wait_for_state("a_b", "failed");
    Host {
        _process: process,
        _plugin: refused,
        root,
    }
}

fn status_shape() -> Value {
    json!({"synced": true, "warnings": [], "plugins": [
        {
            "type": "", "name": "", "path": "", "endpoint": "", "versions": [""], "state": "",
            "active": true, "since": "", "error": null,
        },
        {"error": ""},
        {"endpoint": null, "capabilities": capabilities_shape()},
    ]})
}

#[test]
fn status() {
    let host = host_with_plugins();
    assert_shape(
        &host.root.run("status -o json").succeeds().json(),
        &status_shape(),
    );
}

#[test]
fn status_watch() {
    let host = host_with_plugins();
    let watch = host.root.spawn("status --watch -o json");
    watch.wait_for_log("\n");

    let first = serde_json::from_str(watch.log().lines().next().unwrap()).unwrap();
    assert_shape(&first, &status_shape());
}

/// A command that allocates one of the two devices of [`host_with_devices`].
const ALLOCATE: &str = "device allocate example.com/gpu --owner a --wait 60s -o json";

fn host_with_devices() -> Host {
    let root = Root::new();
    let process = root.start_host("");
    let script = Script::device("example.com/gpu").devices(2).with(|script| {
        script.allocation = ContainerAllocateResponse {
            mounts: vec![Mount::default()],
            devices: vec![DeviceSpec::default()],
            ..Default::default()
        };
    });
    let plugin = root.serve("gpu", script);
    Host {
        _process: process,
        _plugin: plugin,
        root,
    }
}

fn allocation_shape() -> Value {
    json!({
        "resource": "", "owner": "", "deviceIds": [""], "envs": {}, "annotations": {},
        "cdiDevices": [],
        "mounts": [{"containerPath": "", "hostPath": "", "readOnly": true}],
        "devices": [{"containerPath": "", "hostPath": "", "permissions": ""}],
    })
}

#[test]
fn device_allocate() {
    let host = host_with_devices();
    assert_shape(
        &host.root.run(ALLOCATE).succeeds().json(),
        &allocation_shape(),
    );
}

#[test]
fn device_list() {
    let host = host_with_devices();
    host.root.run(ALLOCATE).succeeds();

    let released = json!({"warnings": [], "resources": [{
        "name": "", "state": "", "capacity": 0, "allocatable": 0, "free": 0,
        "devices": [{"id": "", "healthy": true, "owner": "", "numaNodes": []}, {"owner": null}],
        "allocations": [{"owner": "", "deviceIds": [""]}],
    }]});
    assert_shape(
        &host.root.run("device list -o json").succeeds().json(),
        &released,
    );
}

#[test]
fn device_release() {
    let host = host_with_devices();
    host.root.run(ALLOCATE).succeeds();

    let output = host.root.run("device release --owner a -o json");
    assert_shape(
        &output.succeeds().json(),
        &json!({"released": [allocation_shape()]}),
    );
}

/// Runs a command against a host that has the sample DRA driver, and returns the JSON output.
fn run_with_dra_sample(command: &str) -> Value {
    let root = Root::new();
    let _host = root.start_host("--with-samples");
    root.run("wait dra.example.com").succeeds();
    root.run(command).succeeds().json()
}

fn claims_shape(devices: &[Value]) -> Value {
    json!({
        "driver": "",
        "claims": [{"namespace": "", "name": "", "uid": "", "error": null, "devices": devices}],
    })
}

#[test]
fn dra_prepare() {
    let device = json!({
        "requestNames": [], "poolName": "", "deviceName": "", "cdiDeviceIds": [""], "shareId": null,
    });
    let output = run_with_dra_sample("dra prepare dra.example.com --claim a -o json");
    assert_shape(&output, &claims_shape(&[device]));
}

#[test]
fn dra_unprepare() {
    let output = run_with_dra_sample("dra unprepare dra.example.com --claim a -o json");
    assert_shape(&output, &claims_shape(&[]));
}

fn flex_reply() -> Value {
    json!({"status": "Success", "message": "m", "device": "d", "volumeName": "v", "attached": true})
}

/// A root whose driver `a/b` answers every call with [`flex_reply`].
fn root_with_driver() -> Root {
    let root = Root::new();
    let reply = flex_reply();
    let driver = root.write("driver", format!("#!/bin/sh\necho '{reply}'"));
    root.run(&format!("flex install a/b {driver}")).succeeds();
    root
}

#[test]
fn flex_call_init() {
    let output = root_with_driver().run("flex call a/b init -o json");
    assert_shape(
        &output.succeeds().json(),
        &json!({"capabilities": capabilities_shape()}),
    );
}

#[test]
fn flex_call_of_each_operation() {
    let root = root_with_driver();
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
        let output = root.run(&format!("flex call a/b {call} -o json"));
        assert_shape(&output.succeeds().json(), &flex_reply());
    }
}

/// Translates a file that has `count` volumes.
fn translate(count: usize) -> Value {
    let root = Root::new();
    let volume = json!({"kind": "PersistentVolume", "spec": {"cinder": {"volumeID": "c"}}});
    let input = root.write("input", json!(vec![volume; count]).to_string());
    let output = root.run(&format!("migration translate --to csi -o json {input}"));
    output.succeeds().json()
}

fn translated_shape() -> Value {
    json!({"kind": "", "spec": {"csi": {"driver": "", "volumeHandle": ""}}})
}

#[test]
fn migration_translate_of_one_object() {
    assert_shape(&translate(1), &translated_shape());
}

#[test]
fn migration_translate_of_several_objects() {
    let released = json!({"apiVersion": "", "kind": "", "items": [translated_shape()]});
    assert_shape(&translate(2), &released);
}

fn finding_shape() -> Value {
    json!({"code": "", "severity": "", "subject": "", "message": "", "fix": ""})
}

#[test]
fn doctor() {
    let root = Root::new();
    let _host = root.start_host("");
    let _plugins = [
        root.serve("good", Script::csi("good")),
        root.serve("bad", Script::csi("a_b")),
    ];
    root.wait_for_state("good", "registered");
    let released = json!({
        "root": "", "node": "", "findings": [finding_shape()],
        "healthy": [{"type": "", "name": "", "path": ""}],
        "skipped": [{"subject": "", "reason": ""}],
    });
    let output = root.run("doctor --kubeconfig /no/cluster --node-name n -o json");
    assert_shape(&output.fails(1, "").json(), &released);
}

#[test]
fn check_of_a_plugin() {
    let case = json!({"name": "", "result": "", "seen": "", "why": ""});
    let released = json!({"type": "", "name": "", "output": [], "cases": [case]});
    let output = Root::new().run(&format!("check -o json -- {NODEPLUG} mock csi --name a_b"));
    assert_shape(&output.fails(1, "").json(), &released);
}

#[test]
fn check_of_a_program_that_exits() {
    let released = json!({"type": null, "name": null, "output": [""]});
    let output = Root::new().run("check -o json -- echo goodbye");
    assert_shape(&output.fails(1, "").json(), &released);
}

/// Runs a command in a cluster whose only pod needs a CSI driver that is not installed. Asserts
/// that the command fails, and returns its JSON output.
fn run_with_pod_at_risk(command: &str) -> Value {
    let source = json!({"volumeID": "vol-1"});
    lab::create_node();
    lab::create(&json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": "v"},
        "spec": {
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "awsElasticBlockStore": source,
        },
    }));
    lab::create(&json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "p"},
        "spec": {
            "nodeName": lab::NODE,
            "containers": [{"name": "c", "image": "none"}],
            "volumes": [{"name": "v", "awsElasticBlockStore": source}],
        },
    }));
    Root::new().run(command).fails(1, "").json()
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn migration_status() {
    in_lab(&[], || {
        let released = json!({"plugins": [{
            "plugin": "", "driver": "", "controller": "", "volumes": 0, "volumesAtRisk": [""],
            "nodes": {"inTree": [], "migrated": [], "driverMissing": [""], "unknown": []},
            "podsAtRisk": [{"pod": "", "node": "", "volume": "", "route": ""}],
        }]});
        assert_shape(&run_with_pod_at_risk("migration status -o json"), &released);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn migration_route() {
    in_lab(&[], || {
        let released = json!({"route": "", "driver": "", "reason": ""});
        let command = format!("migration route --node {} --pv v -o json", lab::NODE);
        assert_shape(&run_with_pod_at_risk(&command), &released);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn doctor_cluster() {
    in_lab(&[], || {
        let released = json!({
            "root": null, "node": null, "nodes": 0, "healthy": [], "findings": [finding_shape()],
            "skipped": [],
        });
        assert_shape(&run_with_pod_at_risk("doctor --cluster -o json"), &released);
    });
}
