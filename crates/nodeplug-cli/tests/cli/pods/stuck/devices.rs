//! Tests in which a pod requests a device plugin's resource, and gets no device.

use nodeplug_testkit::lab;
use serde_json::json;

use super::diagnosis::{all_clear, cause_of};
use super::manifests::{IMAGE, Pod, create_daemonset, host_path};
use super::wait_until_running;
use crate::pods::{wait_until, with_images};

const DEVICE_PLUGINS: &str = "/var/lib/kubelet/device-plugins";

/// Installs a plugin for `example.com/NAME` that mounts `dir` as the kubelet's device plugin
/// directory.
fn install(name: &str, dir: &str, flag: &str) {
    let container = json!({
        "name": "plugin",
        "image": IMAGE,
        "args": [
            "mock", "device", "--kubelet-socket", format!("--name=example.com/{name}"),
            "--root-dir=/tmp", format!("--device-plugin-dir={DEVICE_PLUGINS}"), flag,
        ],
        "volumeMounts": [{"name": "sockets", "mountPath": DEVICE_PLUGINS}],
    });
    let volumes = [host_path("sockets", dir)];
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
fn a_resource_with_nothing_allocatable_is_followed_to_its_plugin() {
    with_images(|| {
        install("widget", DEVICE_PLUGINS, "--count=2");
        install("sick", DEVICE_PLUGINS, "--unhealthy=4");
        install("crash", DEVICE_PLUGINS, "--no-such-flag");
        install("moved", "/var/lib/k0s/kubelet/device-plugins", "--count=1");
        for name in ["widget", "sick", "crash", "moved"] {
            create_pod(name, name, 1);
        }
        create_pod("typo", "widgte", 1);
        create_pod("greedy", "widget", 3);
        wait_until_running("widget");
        wait_until("the Node has the unhealthy devices", || {
            lab::node()["status"]["capacity"]["example.com/sick"] == "4"
        });

        all_clear("--pod widget");
        cause_of("sick", "no-allocatable-devices").says("all 4 devices are unhealthy");
        cause_of("crash", "driver-crashes").says("--no-such-flag");
        cause_of("typo", "no-allocatable-devices").says("Did you mean example.com/widget?");
        cause_of("greedy", "not-enough-devices").says("other pods use 1");
        cause_of("moved", "unwatched-directory").paste();
        wait_until_running("moved");
    });
}
