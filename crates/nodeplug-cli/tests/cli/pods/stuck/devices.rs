//! Tests in which a pod requests a device plugin's resource, and gets no device.

use nodeplug_testkit::lab;
use serde_json::json;

use super::diagnosis::{wait_for_clean_report, wait_for_only_finding};
use super::manifests::{IMAGE, Pod, create_daemonset, host_path_volume};
use super::wait_until_running;
use crate::pods::{wait_until, with_images};

const DEVICE_PLUGINS: &str = "/var/lib/kubelet/device-plugins";

/// Installs a plugin for `example.com/NAME` that mounts `dir` as the kubelet's device plugin
/// directory.
fn install_plugin(name: &str, dir: &str, flag: &str) {
    let container = json!({
        "name": "plugin",
        "image": IMAGE,
        "args": [
            "mock", "device", "--kubelet-socket", format!("--name=example.com/{name}"),
            "--root-dir=/tmp", format!("--device-plugin-dir={DEVICE_PLUGINS}"), flag,
        ],
        "volumeMounts": [{"name": "sockets", "mountPath": DEVICE_PLUGINS}],
    });
    let volumes = [host_path_volume("sockets", dir)];
    create_daemonset(name, json!({"containers": [container], "volumes": volumes}));
}

fn create_pod(name: &str, resource: &str, count: u32) {
    let mut pod = Pod::new(name);
    let limits = json!({format!("example.com/{resource}"): count});
    pod.spec["containers"][0]["resources"] = json!({"limits": limits});
    pod.create();
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_resource_with_nothing_allocatable_is_traced_to_its_plugin() {
    with_images(|| {
        install_plugin("widget", DEVICE_PLUGINS, "--count=2");
        install_plugin("sick", DEVICE_PLUGINS, "--unhealthy=4");
        install_plugin("crash", DEVICE_PLUGINS, "--no-such-flag");
        install_plugin("moved", "/var/lib/k0s/kubelet/device-plugins", "--count=1");
        for name in ["widget", "sick", "crash", "moved"] {
            create_pod(name, name, 1);
        }
        create_pod("typo", "widgte", 1);
        create_pod("greedy", "widget", 3);
        wait_until_running("widget");
        wait_until("the Node has the unhealthy devices", || {
            lab::node()["status"]["capacity"]["example.com/sick"] == "4"
        });

        wait_for_clean_report("--pod widget");
        wait_for_only_finding("sick", "no-allocatable-devices")
            .assert_contains("all 4 devices are unhealthy");
        wait_for_only_finding("crash", "driver-crashes").assert_contains("--no-such-flag");
        wait_for_only_finding("typo", "no-allocatable-devices")
            .assert_contains("Did you mean example.com/widget?");
        wait_for_only_finding("greedy", "not-enough-devices").assert_contains("other pods use 1");
        wait_for_only_finding("moved", "unwatched-directory").run_suggested_command();
        wait_until_running("moved");
    });
}
