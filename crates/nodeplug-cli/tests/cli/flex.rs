use std::fs;

use nodeplug_testkit::isolation::{in_lab, in_namespaces};
use nodeplug_testkit::lab::{self, KUBELET_ROOT, NODE};
use nodeplug_testkit::{eventually, http_get};
use serde_json::json;

use crate::fixture::{Ran, Root, metrics_address};

fn install(root: &Root, name: &str, script: &str) -> Ran {
    fs::write(root.path("source"), script).unwrap();
    root.run(&format!(
        "flex install {name} {}",
        root.path("source").display()
    ))
}

#[test]
fn an_installed_driver_shows_in_wait_status_and_metrics() {
    let root = Root::new();
    let host = root.host("--metrics-address 127.0.0.1:0");
    install(
        &root,
        "acme/disk",
        "#!/bin/sh\necho '{\"status\":\"Success\"}'",
    )
    .ok();
    root.run("wait acme/disk").ok();
    let driver = root.expect("acme/disk", "registered");
    assert_eq!(
        (&driver["type"], &driver["capabilities"]["attach"]),
        (&json!("FlexVolume"), &json!(true))
    );
    assert!(
        http_get(&metrics_address(&host), "/metrics")
            .1
            .contains(r#"{type="FlexVolume",state="registered"} 1"#)
    );

    install(&root, "acme/disk", "#!/bin/sh\r\n").fails(1, "CRLF");
    install(&root, "../disk", "#!/bin/sh\n").fails(2, "not a valid driver name");
    assert_eq!(
        root.run("flex call acme/disk init -o json").ok().json()["status"],
        "Success"
    );
    fs::remove_dir_all(root.path("volumeplugins")).unwrap();
    host.wait_for_log("has been made again");
}

#[test]
fn a_directory_that_cannot_be_made_stops_nothing_else() {
    let root = Root::new();
    let host = root.host("--with-samples --volume-plugin-dir /dev/null/plugins");
    root.run("wait csi.example.com").ok();
    assert!(
        root.run("status")
            .stdout
            .contains("cannot make /dev/null/plugins")
    );
    assert_eq!(host.log().matches("cannot make").count(), 1);
}

#[test]
fn a_traced_call_warns_of_its_noise_and_leaks_no_secret() {
    let root = Root::new();
    install(
        &root,
        "acme/disk",
        "#!/bin/sh\nset -x\n: \"$@\" hunter2\necho '{\"status\":\"Success\"}'",
    )
    .ok();
    for json in [
        "--secret key=hunter2",
        r#"{"kubernetes.io/secret/key":"aHVudGVyMg=="}"#,
    ] {
        let log = root
            .run(&format!("flex call acme/disk mount /x {json}"))
            .fails(0, "the kubelet would reject")
            .stderr;
        assert!(
            log.contains("[redacted]") && !log.contains("hunter2") && !log.contains("aHVudGVyMg"),
            "{log}"
        );
    }
    root.run("flex call acme/disk mount /x {,}")
        .fails(2, "not a JSON object");
    root.run("flex call acme/disk mount /x {} --read-only")
        .fails(2, "flags that describe");
    root.run("flex call acme/disk mount")
        .fails(2, "usage: mount DIR [JSON]");
    root.run("flex call acme/other init")
        .fails(1, "acme~other/other: the file is missing");
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn the_sample_driver_mounts_and_unmounts() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = root.spawn("run --with-samples");
        root.run("wait example.com/bind").ok();
        let [source, target] = ["source", "target"].map(|name| root.path(name));
        [&source, &target]
            .into_iter()
            .for_each(|dir| fs::create_dir(dir).unwrap());
        fs::write(source.join("file"), "content").unwrap();
        root.run(&format!(
            "flex call example.com/bind mount {} --option source={}",
            target.display(),
            source.display()
        ))
        .ok();
        assert_eq!(fs::read_to_string(target.join("file")).unwrap(), "content");
        root.run(&format!(
            "flex call example.com/bind unmount {}",
            target.display()
        ))
        .ok();
        assert!(!target.join("file").exists());
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn mount_gets_the_same_arguments_as_from_the_kubelet() {
    in_lab(&["--kubelet"], || {
        let root = Root::at(KUBELET_ROOT);
        let calls = || fs::read_to_string("/run/calls").unwrap_or_default();
        let script = "#!/bin/sh\n[ $1 != mount ] || printf '%s|%s\\n' \"$2\" \"$3\" >>/run/calls\n\
                      echo '{\"status\":\"Success\",\"capabilities\":{\"attach\":false}}'";
        install(&root, "acme/disk", script).ok();
        lab::kubectl("create secret generic login --type acme/disk --from-literal key=hunter2");
        let volume = json!({"driver": "acme/disk", "fsType": "ext4", "secretRef": {"name": "login"}, "options": {"z": "<é&>"}});
        lab::create(
            &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": {
                "nodeName": NODE, "hostNetwork": true, "securityContext": {"fsGroup": 7},
                "volumes": [{"name": "data", "flexVolume": volume}],
                "containers": [{"name": "c", "image": "none", "volumeMounts": [{"name": "data", "mountPath": "/data"}]}],
            }}),
        );
        eventually("the kubelet has called mount", || calls().ends_with('\n'));
        lab::control("stop-kubelet");

        let uid = lab::get("pod/pod")["metadata"]["uid"]
            .as_str()
            .unwrap()
            .to_owned();
        let options = nodeplug::flex::Options::new("data")
            .fs_type("ext4")
            .option("z", "<é&>");
        let options = options
            .pod("default", "pod", &uid)
            .fs_group(7)
            .secret("key", "hunter2");
        let before = calls().lines().count();
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let executable =
                nodeplug::flex::Executable::new(root.path("volumeplugins"), "acme/disk").unwrap();
            let driver = nodeplug::flex::Driver::load(executable).await.unwrap();
            drop(
                driver
                    .mount(
                        &root.path(format!("pods/{uid}/volumes/acme~disk/data")),
                        &options,
                    )
                    .await
                    .unwrap(),
            );
        });
        assert_eq!(calls().lines().nth(before), calls().lines().next());
    });
}
