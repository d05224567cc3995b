//! Tests in which a pod has a DRA claim that is not allocated, or not prepared.

use nodeplug_testkit::lab::{KUBELET_ROOT, NODE};
use serde_json::json;

use super::diagnosis::wait_for_only_finding;
use super::manifests::{IMAGE, Pod, create, create_daemonset, driver_name, host_path_volume};
use crate::pods::with_images;

const API: &str = "resource.k8s.io/v1";

/// Installs a driver with one device, and a DeviceClass called `name` that selects the device.
fn install_driver(name: &str, root: &str, image: &str) {
    let driver = driver_name(name);
    let container = json!({
        "name": "driver",
        "image": image,
        "args": ["mock", "dra", format!("--name={driver}"), format!("--root-dir={root}")],
        "volumeMounts": [
            {"name": "registry", "mountPath": format!("{root}/plugins_registry")},
            {"name": "plugins", "mountPath": format!("{root}/plugins")},
        ],
    });
    let volumes = [
        host_path_volume("registry", &format!("{root}/plugins_registry")),
        host_path_volume("plugins", &format!("{root}/plugins")),
    ];
    create_daemonset(name, json!({"containers": [container], "volumes": volumes}));

    let selector = json!({"cel": {"expression": format!("device.driver == '{driver}'")}});
    create(API, "DeviceClass", name, &json!({"selectors": [selector]}));
    let slice = json!({
        "driver": driver,
        "nodeName": NODE,
        "pool": {"name": NODE, "generation": 1, "resourceSliceCount": 1},
        "devices": [{"name": "only"}],
    });
    create(API, "ResourceSlice", name, &slice);
}

fn create_pod(name: &str, class: &str) {
    let request = json!({"name": "device", "exactly": {"deviceClassName": class}});
    let claim = json!({"devices": {"requests": [request]}});
    create(API, "ResourceClaim", name, &claim);

    let mut pod = Pod::new(name);
    pod.spec["resourceClaims"] = json!([{"name": "device", "resourceClaimName": name}]);
    pod.spec["containers"][0]["resources"] = json!({"claims": [{"name": "device"}]});
    pod.create();
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_claim_is_traced_to_its_class_and_its_driver() {
    with_images(|| {
        install_driver("image", KUBELET_ROOT, "lab.invalid/none:1");
        install_driver("moved", "/var/lib/k0s/kubelet", IMAGE);
        create_pod("image", "image");
        create_pod("moved", "moved");
        create_pod("typo", "mvoed");

        wait_for_only_finding("image", "driver-image-missing");
        wait_for_only_finding("moved", "unwatched-directory")
            .assert_contains("/var/lib/k0s/kubelet");
        wait_for_only_finding("typo", "claim-not-allocated").assert_contains("Did you mean moved?");

        create_pod("second", "image");
        wait_for_only_finding("second", "claim-not-allocated")
            .assert_contains("no node has free devices");
    });
}
