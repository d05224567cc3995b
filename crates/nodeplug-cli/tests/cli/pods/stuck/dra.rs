//! Tests in which a pod has a DRA claim that is not allocated, or not prepared.

use nodeplug_testkit::lab::{KUBELET_ROOT, NODE};
use serde_json::json;

use super::diagnosis::cause_of;
use super::manifests::{IMAGE, Pod, create, create_daemonset, driver_name, host_path};
use crate::pods::with_images;

const API: &str = "resource.k8s.io/v1";

/// Installs a driver with one device, and a class of the same short name.
fn install(name: &str, root: &str, image: &str) {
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
        host_path("registry", &format!("{root}/plugins_registry")),
        host_path("plugins", &format!("{root}/plugins")),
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
fn a_claim_is_followed_to_its_class_and_its_driver() {
    with_images(|| {
        install("image", KUBELET_ROOT, "lab.invalid/none:1");
        install("moved", "/var/lib/k0s/kubelet", IMAGE);
        create_pod("image", "image");
        create_pod("moved", "moved");
        create_pod("typo", "mvoed");

        cause_of("image", "driver-image-missing");
        cause_of("moved", "unwatched-directory").says("/var/lib/k0s/kubelet");
        cause_of("typo", "claim-not-allocated").says("Did you mean moved?");

        create_pod("second", "image");
        cause_of("second", "claim-not-allocated").says("no node has free devices");
    });
}
