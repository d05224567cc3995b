//! Tests of `nodeplug flex`, and of Flexvolume drivers under a running host.

use std::fs;

use nodeplug::flex::{Driver, Executable, Options};
use nodeplug_testkit::isolation::{in_lab, in_namespaces};
use nodeplug_testkit::lab::{self, KUBELET_ROOT, NODE};
use nodeplug_testkit::{Process, eventually, http_get};
use serde_json::json;

use crate::fixture::{CommandOutput, Root, metrics_address};

/// A driver that answers every call with success.
const SUCCEEDING_DRIVER: &str = r#"#!/bin/sh
echo '{"status":"Success"}'
"#;

/// Like [`SUCCEEDING_DRIVER`], but it traces its arguments and a secret on standard error.
const TRACING_DRIVER: &str = r#"#!/bin/sh
set -x
: "$@" hunter2
echo '{"status":"Success"}'
"#;

/// A driver that adds a line to `/run/calls` for each `mount`. The lab has a `/run` of its own.
const RECORDING_DRIVER: &str = r#"#!/bin/sh
[ $1 != mount ] || printf '%s|%s\n' "$2" "$3" >>/run/calls
echo '{"status":"Success","capabilities":{"attach":false}}'
"#;

fn install(root: &Root, name: &str, script: &str) -> CommandOutput {
    let source = root.write("source", script);
    root.run(&format!("flex install {name} {source}"))
}

/// Creates a root in which `script` is installed as the driver `acme/disk`. No host is started.
fn root_with_driver(script: &str) -> Root {
    let root = Root::new();
    install(&root, "acme/disk", script).succeeds();
    root
}

/// Starts a host, installs `acme/disk` under it, and waits until the driver is registered.
fn start_host_with_driver(root: &Root) -> Process {
    let host = root.start_host("--metrics-address 127.0.0.1:0");
    install(root, "acme/disk", SUCCEEDING_DRIVER).succeeds();
    root.run("wait acme/disk").succeeds();
    host
}

#[test]
fn status_has_an_installed_drivers_type_and_capabilities() {
    let root = Root::new();
    let _host = start_host_with_driver(&root);

    let driver = root.wait_for_state("acme/disk", "registered");

    assert_eq!(driver["type"], "FlexVolume");
    assert_eq!(driver["capabilities"]["attach"], true);
}

#[test]
fn install_warns_if_the_host_will_refuse_the_driver() {
    let root = root_with_driver("#!/bin/sh\n");
    rustix::fs::chmod(root.path("volumeplugins"), 0o777.into()).unwrap();

    install(&root, "acme/disk", "#!/bin/sh\n").warns("chmod o-w");
}

#[test]
fn metrics_count_an_installed_driver() {
    let root = Root::new();
    let host = start_host_with_driver(&root);

    let (_, metrics) = http_get(&metrics_address(&host), "/metrics");

    let series = r#"{type="FlexVolume",state="registered"} 1"#;
    assert!(metrics.contains(series), "{metrics}");
}

#[test]
fn a_deleted_plugin_directory_is_recreated() {
    let root = Root::new();
    let host = start_host_with_driver(&root);

    fs::remove_dir_all(root.path("volumeplugins")).unwrap();

    host.wait_for_log("has been re-created");
}

#[test]
fn a_plugin_directory_that_cannot_be_created_does_not_affect_other_plugins() {
    let root = Root::new();
    let host = root.start_host("--with-samples --volume-plugin-dir /dev/null/plugins");

    root.run("wait csi.example.com").succeeds();

    root.run("status").prints("cannot create /dev/null/plugins");
    assert_eq!(host.log().matches("cannot create").count(), 1);
}

#[test]
fn an_upgrade_with_windows_line_ends_is_refused_and_the_old_driver_stays() {
    let root = root_with_driver(SUCCEEDING_DRIVER);

    install(&root, "acme/disk", "#!/bin/sh\r\n").fails(1, "CRLF");

    let reply = root
        .run("flex call acme/disk init -o json")
        .succeeds()
        .json();
    assert_eq!(reply["status"], "Success");
}

#[test]
fn a_name_that_escapes_the_directory_is_a_usage_error() {
    install(&Root::new(), "../disk", "#!/bin/sh\n").fails(2, "not a valid driver name");
}

#[test]
fn a_call_warns_about_output_that_the_kubelet_would_reject() {
    let output = root_with_driver(TRACING_DRIVER).run("flex call acme/disk mount /x");
    output.warns("the kubelet would reject");
}

#[track_caller]
fn assert_secret_is_hidden(last_arguments: &str) {
    let output = root_with_driver(TRACING_DRIVER)
        .run(&format!("flex call acme/disk mount /x {last_arguments}"));

    let log = output.warns("the kubelet would reject").stderr;
    assert!(log.contains("[redacted]"), "{log}");
    assert!(!log.contains("hunter2"), "{log}");
    // The same secret in base64, which is how the driver receives it.
    assert!(!log.contains("aHVudGVyMg"), "{log}");
}

#[test]
fn a_secret_from_a_flag_is_hidden_in_the_drivers_output() {
    assert_secret_is_hidden("--secret key=hunter2");
}

#[test]
fn secrets_from_a_file_reach_the_driver() {
    let script = "#!/bin/sh\nprintf %s \"$3\" >\"$2\"\necho '{\"status\":\"Success\"}'";
    let root = root_with_driver(script);
    let file = root.write("secrets.yaml", "key: hunter2");
    let record = root.path("record");

    let flags = format!("{} --secrets-file {file}", record.display());
    root.run(&format!("flex call acme/disk mount {flags}"))
        .succeeds();

    let options: serde_json::Value = serde_json::from_slice(&fs::read(record).unwrap()).unwrap();
    assert_eq!(options["kubernetes.io/secret/key"], "aHVudGVyMg==");
}

#[test]
fn a_secret_in_the_json_argument_is_hidden_in_the_drivers_output() {
    assert_secret_is_hidden(r#"{"kubernetes.io/secret/key":"aHVudGVyMg=="}"#);
}

#[test]
fn an_invalid_json_argument_is_a_usage_error() {
    let output = root_with_driver(SUCCEEDING_DRIVER).run("flex call acme/disk mount /x {,}");
    output.fails(2, "not a JSON object");
}

#[test]
fn a_json_argument_together_with_volume_flags_is_a_usage_error() {
    let output =
        root_with_driver(SUCCEEDING_DRIVER).run("flex call acme/disk mount /x {} --read-only");
    output.fails(2, "flags that describe");
}

#[test]
fn too_few_arguments_print_the_usage_of_the_call() {
    let output = root_with_driver(SUCCEEDING_DRIVER).run("flex call acme/disk mount");
    output.fails(2, "usage: mount DIR [JSON]");
}

#[test]
fn a_call_to_a_driver_that_is_not_installed_names_the_missing_file() {
    let output = root_with_driver(SUCCEEDING_DRIVER).run("flex call acme/other init");
    output.fails(1, "acme~other/other: the file is missing");
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn the_sample_driver_mounts_and_unmounts() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = root.spawn("run --with-samples");
        root.run("wait example.com/bind").succeeds();
        let call = |args: String| root.run(&format!("flex call example.com/bind {args}"));

        let source = root.path("source").display().to_string();
        let target = root.path("target").display().to_string();
        fs::create_dir(&source).unwrap();
        fs::create_dir(&target).unwrap();
        root.write("source/file", "content");

        call(format!("mount {target} --option source={source}")).succeeds();
        assert_eq!(
            fs::read_to_string(root.path("target/file")).unwrap(),
            "content"
        );

        call(format!("unmount {target}")).succeeds();
        assert!(!root.path("target/file").exists());
    });
}

/// Creates a pod with a volume of `acme/disk`, and returns the pod's UID.
fn create_pod() -> String {
    lab::kubectl("create secret generic login --type acme/disk --from-literal key=hunter2");
    let volume = json!({
        "driver": "acme/disk",
        "fsType": "ext4",
        "secretRef": {"name": "login"},
        // Go escapes some of these characters in JSON.
        "options": {"z": "<é&>"},
    });
    lab::create(&json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "pod"},
        "spec": {
            "nodeName": NODE,
            "hostNetwork": true,
            "securityContext": {"fsGroup": 7},
            "volumes": [{"name": "data", "flexVolume": volume}],
            "containers": [{
                "name": "c",
                "image": "none",
                "volumeMounts": [{"name": "data", "mountPath": "/data"}],
            }],
        },
    }));
    let pod = lab::get("pod/pod");
    pod["metadata"]["uid"].as_str().unwrap().to_owned()
}

/// Mounts the volume of [`create_pod`] through the library.
#[tokio::main(flavor = "current_thread")]
async fn mount_through_library(root: &Root, uid: &str) {
    let options = Options::new("data")
        .fs_type("ext4")
        .option("z", "<é&>")
        .pod("default", "pod", uid)
        .fs_group(7)
        .secret("key", "hunter2");
    let target = root.path(format!("pods/{uid}/volumes/acme~disk/data"));

    let executable = Executable::new(root.path("volumeplugins"), "acme/disk").unwrap();
    let driver = Driver::load(executable).await.unwrap();
    let _reply = driver.mount(&target, &options).await.unwrap();
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_library_passes_the_same_mount_arguments_as_the_kubelet() {
    in_lab(&["--kubelet"], || {
        let root = Root::at(KUBELET_ROOT);
        let calls = || fs::read_to_string("/run/calls").unwrap_or_default();
        install(&root, "acme/disk", RECORDING_DRIVER).succeeds();

        let uid = create_pod();
        eventually("the kubelet has called mount", || calls().ends_with('\n'));
        lab::run_command("stop-kubelet");
        let kubelet_call_count = calls().lines().count();

        mount_through_library(&root, &uid);

        let calls = calls();
        let calls: Vec<_> = calls.lines().collect();
        assert_eq!(calls[kubelet_call_count], calls[0]);
    });
}
