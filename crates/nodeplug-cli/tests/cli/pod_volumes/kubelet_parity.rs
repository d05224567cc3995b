//! Runs the same pods first with nodeplug and then with a real kubelet, in the same root and with
//! the same drivers, and compares the results.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nodeplug::flex::Executable;
use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::{eventually, eventually_within};

use super::objects::{
    claim_volume, create_claim, create_csidriver, create_persistent_volume, create_pod,
    wait_until_bound,
};
use super::*;

/// A CSI driver with no optional node capabilities.
const PLAIN_DRIVER: &str = "plain.example.com";
/// A CSI driver that stages volumes, and whose CSIDriver requests pod info, tokens and
/// republishing.
const FULL_DRIVER: &str = "full.example.com";
const EBS_DRIVER: &str = "ebs.csi.aws.com";
const FLEX_LOG: &str = "/var/lib/flex-calls";

/// A FlexVolume driver that does not attach, and implements `mount` itself.
const SHARE_DRIVER: &str = r#"#!/bin/sh
echo "share $*" >>/var/lib/flex-calls
case $1 in
  mount) mount -t tmpfs -o mode=700 none "$2" && touch "$2/file" ;;
  unmount) umount "$2" ;;
esac
echo '{"status": "Success", "capabilities": {"attach": false}}'
"#;
/// A FlexVolume driver that attaches, and leaves the pod's mount and both unmounts to the host's
/// built-in fallbacks.
const DISK_DRIVER: &str = r#"#!/bin/sh
echo "disk $*" >>/var/lib/flex-calls
case $1 in
  mount | unmount | unmountdevice) echo '{"status": "Not supported"}'; exit ;;
  mountdevice) mount -t tmpfs -o mode=700 none "$2" && touch "$2/file" ;;
esac
echo "{\"status\": \"Success\", \"attached\": true, \"device\": \"/dev/of-$1\"}"
"#;

struct Drivers([FakePlugin; 3]);

impl Drivers {
    fn install(root: &Root) -> Self {
        for (name, script) in [
            ("example.com/share", SHARE_DRIVER),
            ("example.com/disk", DISK_DRIVER),
        ] {
            let executable = Executable::new(root.path("volumeplugins"), name).unwrap();
            executable.install(script.as_bytes()).unwrap();
        }
        let lifecycle_modes = ["Persistent", "Ephemeral"];
        create_csidriver(
            PLAIN_DRIVER,
            json!({"attachRequired": false, "volumeLifecycleModes": lifecycle_modes}),
        );
        let full = json!({
            "podInfoOnMount": true,
            "requiresRepublish": true,
            "tokenRequests": [{"audience": "vault", "expirationSeconds": 1200}, {"audience": ""}],
            "volumeLifecycleModes": lifecycle_modes,
        });
        create_csidriver(FULL_DRIVER, full);
        create_csidriver(
            EBS_DRIVER,
            json!({"podInfoOnMount": true, "fsGroupPolicy": "File"}),
        );

        let stage_unstage = NodeCapability::StageUnstageVolume;
        let all_capabilities = [
            stage_unstage,
            NodeCapability::SingleNodeMultiWriter,
            NodeCapability::VolumeMountGroup,
        ];
        Self([
            serve_driver(root, PLAIN_DRIVER, &[]),
            serve_driver(root, FULL_DRIVER, &all_capabilities),
            serve_driver(root, EBS_DRIVER, &[stage_unstage]),
        ])
    }

    /// Returns the requests that the drivers have received. A repeated request counts once, and the
    /// attach/detach controller's calls are ignored.
    fn requests(&self) -> Observations {
        let mut seen = Observations::new();
        for driver in &self.0 {
            let requests = driver.script().storage.requests;
            seen.extend(
                requests
                    .iter()
                    .map(|(_, request)| normalize_tokens(request)),
            );
        }
        for call in fs::read_to_string(FLEX_LOG).unwrap().lines() {
            let name = call.split(' ').nth(1).unwrap();
            if name.contains("mount") || name == "waitforattach" {
                seen.insert(call.to_owned());
            }
        }
        seen
    }

    fn clear_requests(&self) {
        for driver in &self.0 {
            driver.edit(|script| script.storage.requests.clear());
        }
        fs::write(FLEX_LOG, "").unwrap();
    }
}

/// Normalizes the tokens in a request. Tokens and their timestamps differ on each run, but the
/// audience, the bound pod and the lifetime must be the same.
fn normalize_tokens(request: &str) -> String {
    use base64::Engine;
    let parts = request
        .split(r#"\""#)
        .map(|part| match part.split('.').collect::<Vec<_>>()[..] {
            [header, claims, _] if header.starts_with("eyJ") => {
                let claims = base64::engine::general_purpose::URL_SAFE_NO_PAD.decode(claims);
                let claims: Value = serde_json::from_slice(&claims.unwrap()).unwrap();
                let lifetime = claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap();
                json!([claims["aud"], claims["kubernetes.io"]["pod"], lifetime]).to_string()
            }
            _ if humantime::parse_rfc3339(part).is_ok() => "TIME".to_owned(),
            _ => part.to_owned(),
        });
    parts.collect::<Vec<_>>().join("'")
}

fn create_claims() {
    lab::kubectl("create secret generic stage --from-literal=key=for-stage");
    lab::kubectl("create secret generic publish --from-literal=key=for-publish");
    lab::kubectl("create secret generic flex --type=example.com/share --from-literal=key=<&>");
    let secret = |name| json!({"namespace": "default", "name": name});
    let csi = |driver, handle| json!({"driver": driver, "volumeHandle": handle, "fsType": "ext4"});

    let mut source = csi(FULL_DRIVER, "a/b c");
    source["volumeAttributes"] = json!({"tier": "fast"});
    source["nodeStageSecretRef"] = secret("stage");
    source["nodePublishSecretRef"] = secret("publish");
    create_claim(
        "shared",
        json!({"csi": source, "mountOptions": ["noatime", "nosuid"]}),
    );
    create_claim(
        "block",
        json!({"csi": csi(FULL_DRIVER, "raw"), "volumeMode": "Block"}),
    );
    for (name, driver, mode) in [
        ("one-pod", FULL_DRIVER, "ReadWriteOncePod"),
        ("once", PLAIN_DRIVER, "ReadWriteOnce"),
        ("many", PLAIN_DRIVER, "ReadWriteMany"),
        ("readers", PLAIN_DRIVER, "ReadOnlyMany"),
        ("read-only", PLAIN_DRIVER, "ReadWriteOnce"),
    ] {
        create_claim(
            name,
            json!({"csi": csi(driver, name), "accessModes": [mode]}),
        );
    }
    create_claim(
        "untyped",
        json!({"csi": {"driver": PLAIN_DRIVER, "volumeHandle": "untyped", "readOnly": true}}),
    );
    create_claim(
        "ebs",
        json!({"awsElasticBlockStore": {"volumeID": "vol-1", "fsType": "xfs", "partition": 2}}),
    );
    let source = json!({"driver": "example.com/disk", "fsType": "ext4", "options": {"lun": "1"}});
    create_claim("flex-disk", json!({"flexVolume": source}));
    wait_until_bound();
}

/// Creates the pods, and returns their names.
fn create_pods() -> [&'static str; 5] {
    let security_context = json!({"fsGroup": 2000});
    let read_only = json!({"name": "ro", "persistentVolumeClaim": {"claimName": "read-only", "readOnly": true}});
    let mut volumes = ["shared", "one-pod", "once", "many", "readers", "untyped"]
        .map(claim_volume)
        .to_vec();
    volumes.push(read_only);
    create_pod(
        "claims",
        json!({"volumes": volumes, "securityContext": security_context}),
    );

    let claim_spec = create_persistent_volume(
        "inline-generic",
        json!({"csi": {"driver": FULL_DRIVER, "volumeHandle": "generic"}}),
    );
    let volumes = json!([
        claim_volume("shared"),
        {"name": "generic", "ephemeral": {"volumeClaimTemplate": {"spec": claim_spec}}},
        {"name": "typed", "csi": {"driver": PLAIN_DRIVER, "fsType": "tmpfs"}},
        {"name": "secret", "csi": {
            "driver": FULL_DRIVER, "readOnly": true,
            "volumeAttributes": {"path": "/a"}, "nodePublishSecretRef": {"name": "publish"},
        }},
    ]);
    create_pod(
        "inline",
        json!({"volumes": volumes, "securityContext": security_context}),
    );

    create_pod("block", json!({"volumes": [claim_volume("block")]}));
    let in_tree =
        json!({"name": "in-tree", "awsElasticBlockStore": {"volumeID": "vol-2", "readOnly": true}});
    create_pod(
        "migrated",
        json!({"volumes": [claim_volume("ebs"), in_tree], "securityContext": security_context}),
    );
    let source = json!({"driver": "example.com/share", "secretRef": {"name": "flex"}, "options": {"a": "b"}});
    let volumes = json!([claim_volume("flex-disk"), {"name": "share", "flexVolume": source}]);
    create_pod(
        "flex",
        json!({"volumes": volumes, "securityContext": security_context}),
    );
    ["claims", "inline", "block", "migrated", "flex"]
}

/// Returns the groups and modes in the mounts at `paths`, their `vol_data.json` files, and the
/// Node's `volumesInUse`.
fn mount_state(paths: &[String]) -> Observations {
    let mut seen = Observations::from([format!("in use: {}", volumes_in_use())]);
    for path in paths.iter().filter(|path| !path.contains("volumeDevices")) {
        for file in [Path::new(path), &Path::new(path).join("file")] {
            let mode = fs::metadata(file).map(|file| (file.gid(), format!("{:o}", file.mode())));
            seen.insert(format!("{}: {mode:?}", file.display()));
        }
        let description = fs::read_to_string(Path::new(path).with_file_name("vol_data.json"));
        seen.insert(format!("{path}: {}", description.unwrap_or_default()));
    }
    seen
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn drivers_get_the_same_requests_and_paths_as_from_the_kubelet() {
    in_lab(&["--pods"], || {
        lab::run_command("stop-kubelet");
        let root = Root::at(lab::KUBELET_ROOT);
        let drivers = Drivers::install(&root);
        let _attacher = Attacher::start();
        create_claims();
        let mut host = root.start_host_as_node("--force");
        let pods = create_pods();

        let mut paths = Vec::new();
        for pod in pods {
            let output = root.run(&format!(
                "volume mount-pod default/{pod} --wait 60s -o json"
            ));
            for volume in output.succeeds().json()["volumes"].as_array().unwrap() {
                paths.push(volume["path"].as_str().unwrap().to_owned());
            }
        }
        assert_eq!(paths.len(), 16);
        let (mount_requests, state) = (drivers.requests(), mount_state(&paths));
        drivers.clear_requests();
        for pod in pods {
            root.run(&format!("volume unmount-pod default/{pod}"))
                .succeeds();
        }
        let unmount_requests = drivers.requests();
        eventually("nothing is in use", || volumes_in_use().is_null());
        assert_eq!(host.terminate(), Some(0));
        drivers.clear_requests();

        lab::run_command("start-kubelet");
        // Compare the mounts first. Once they are complete, the kubelet has made all its requests.
        expect_same("the mounts", &state, || mount_state(&paths));
        expect_same("the requests to mount", &mount_requests, || {
            drivers.requests()
        });

        lab::kubectl("delete pods --all --wait=false");
        eventually_within(DEADLINE, "the kubelet has unmounted all volumes", || {
            volumes_in_use().is_null()
        });
        expect_same("the requests to unmount", &unmount_requests, || {
            &drivers.requests() - &mount_requests
        });
    });
}
