//! Runs the same pods first with nodeplug and then with a real kubelet, in the same root and with
//! the same drivers, and compares the results.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nodeplug::flex::Executable;
use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::{eventually, settles_within, within};

use super::objects::{claim, claim_volume, csidriver, persistent_volume, pod, wait_until_bound};
use super::*;

const PLAIN: &str = "plain.example.com";
const FULL: &str = "full.example.com";
const EBS: &str = "ebs.csi.aws.com";
const FLEX_LOG: &str = "/var/lib/flex-calls";
const DEADLINE: Duration = Duration::from_secs(90);

/// A driver that does not attach, and implements `mount` itself.
const SHARE_DRIVER: &str = r#"#!/bin/sh
echo "share $*" >>/var/lib/flex-calls
case $1 in
  mount) mount -t tmpfs -o mode=700 none "$2" && touch "$2/file" ;;
  unmount) umount "$2" ;;
esac
echo '{"status": "Success", "capabilities": {"attach": false}}'
"#;
/// A driver that attaches, and leaves the pod's mount and both unmounts to the fallbacks.
const DISK_DRIVER: &str = r#"#!/bin/sh
echo "disk $*" >>/var/lib/flex-calls
case $1 in
  mount | unmount | unmountdevice) echo '{"status": "Not supported"}'; exit ;;
  mountdevice) mount -t tmpfs -o mode=700 none "$2" && touch "$2/file" ;;
esac
echo "{\"status\": \"Success\", \"attached\": true, \"device\": \"/dev/of-$1\"}"
"#;

/// The observable results of a run, as lines that can be compared.
type Seen = BTreeSet<String>;

struct Drivers([Fake; 3]);

impl Drivers {
    fn install(root: &Root) -> Self {
        for (name, script) in [
            ("example.com/share", SHARE_DRIVER),
            ("example.com/disk", DISK_DRIVER),
        ] {
            let executable = Executable::new(root.path("volumeplugins"), name).unwrap();
            executable.install(script.as_bytes()).unwrap();
        }
        let both = ["Persistent", "Ephemeral"];
        csidriver(
            PLAIN,
            json!({"attachRequired": false, "volumeLifecycleModes": both}),
        );
        let full = json!({
            "podInfoOnMount": true,
            "requiresRepublish": true,
            "tokenRequests": [{"audience": "vault", "expirationSeconds": 1200}, {"audience": ""}],
            "volumeLifecycleModes": both,
        });
        csidriver(FULL, full);
        csidriver(
            EBS,
            json!({"podInfoOnMount": true, "fsGroupPolicy": "File"}),
        );

        let stages = NodeCall::StageUnstageVolume;
        let all = [
            stages,
            NodeCall::SingleNodeMultiWriter,
            NodeCall::VolumeMountGroup,
        ];
        Self([
            serve_driver(root, PLAIN, &[]),
            serve_driver(root, FULL, &all),
            serve_driver(root, EBS, &[stages]),
        ])
    }

    /// Returns the requests that the drivers have received. A repeated request counts once, and the
    /// controller's calls are ignored.
    fn requests(&self) -> Seen {
        let mut seen = Seen::new();
        for driver in &self.0 {
            let requests = driver.script().storage.requests;
            seen.extend(requests.iter().map(|(_, request)| without_tokens(request)));
        }
        for call in fs::read_to_string(FLEX_LOG).unwrap().lines() {
            let name = call.split(' ').nth(1).unwrap();
            if name.contains("mount") || name == "waitforattach" {
                seen.insert(call.to_owned());
            }
        }
        seen
    }

    fn forget_requests(&self) {
        for driver in &self.0 {
            driver.edit(|script| script.storage.requests.clear());
        }
        fs::write(FLEX_LOG, "").unwrap();
    }
}

/// Normalizes the tokens in a request. Tokens and their timestamps differ on each run, but the
/// audience, the bound pod and the lifetime must be the same.
fn without_tokens(request: &str) -> String {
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

    let mut source = csi(FULL, "a/b c");
    source["volumeAttributes"] = json!({"tier": "fast"});
    source["nodeStageSecretRef"] = secret("stage");
    source["nodePublishSecretRef"] = secret("publish");
    claim(
        "shared",
        json!({"csi": source, "mountOptions": ["noatime", "nosuid"]}),
    );
    claim(
        "block",
        json!({"csi": csi(FULL, "raw"), "volumeMode": "Block"}),
    );
    for (name, driver, mode) in [
        ("one-pod", FULL, "ReadWriteOncePod"),
        ("once", PLAIN, "ReadWriteOnce"),
        ("many", PLAIN, "ReadWriteMany"),
        ("readers", PLAIN, "ReadOnlyMany"),
        ("read-only", PLAIN, "ReadWriteOnce"),
    ] {
        claim(
            name,
            json!({"csi": csi(driver, name), "accessModes": [mode]}),
        );
    }
    claim(
        "untyped",
        json!({"csi": {"driver": PLAIN, "volumeHandle": "untyped", "readOnly": true}}),
    );
    claim(
        "ebs",
        json!({"awsElasticBlockStore": {"volumeID": "vol-1", "fsType": "xfs", "partition": 2}}),
    );
    let source = json!({"driver": "example.com/disk", "fsType": "ext4", "options": {"lun": "1"}});
    claim("flex-disk", json!({"flexVolume": source}));
    wait_until_bound();
}

/// Creates the pods, and returns their names.
fn create_pods() -> [&'static str; 5] {
    let group = json!({"fsGroup": 2000});
    let read_only = json!({"name": "ro", "persistentVolumeClaim": {"claimName": "read-only", "readOnly": true}});
    let mut volumes = ["shared", "one-pod", "once", "many", "readers", "untyped"]
        .map(claim_volume)
        .to_vec();
    volumes.push(read_only);
    pod(
        "claims",
        json!({"volumes": volumes, "securityContext": group}),
    );

    let template = persistent_volume(
        "inline-generic",
        json!({"csi": {"driver": FULL, "volumeHandle": "generic"}}),
    );
    let volumes = json!([
        claim_volume("shared"),
        {"name": "generic", "ephemeral": {"volumeClaimTemplate": {"spec": template}}},
        {"name": "typed", "csi": {"driver": PLAIN, "fsType": "tmpfs"}},
        {"name": "secret", "csi": {
            "driver": FULL, "readOnly": true,
            "volumeAttributes": {"path": "/a"}, "nodePublishSecretRef": {"name": "publish"},
        }},
    ]);
    pod(
        "inline",
        json!({"volumes": volumes, "securityContext": group}),
    );

    pod("block", json!({"volumes": [claim_volume("block")]}));
    let in_tree =
        json!({"name": "in-tree", "awsElasticBlockStore": {"volumeID": "vol-2", "readOnly": true}});
    pod(
        "migrated",
        json!({"volumes": [claim_volume("ebs"), in_tree], "securityContext": group}),
    );
    let source = json!({"driver": "example.com/share", "secretRef": {"name": "flex"}, "options": {"a": "b"}});
    let volumes = json!([claim_volume("flex-disk"), {"name": "share", "flexVolume": source}]);
    pod(
        "flex",
        json!({"volumes": volumes, "securityContext": group}),
    );
    ["claims", "inline", "block", "migrated", "flex"]
}

/// Returns the groups and modes in the mounts at `paths`, their `vol_data.json` files, and the
/// Node's `volumesInUse`.
fn state_of(paths: &[String]) -> Seen {
    let mut seen = Seen::from([format!("in use: {}", volumes_in_use())]);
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

/// Waits until the kubelet's results have settled, and asserts that they equal nodeplug's.
#[track_caller]
fn expect_same(what: &str, ours: &Seen, kubelets: impl Fn() -> Seen) {
    let has_settled = settles_within(DEADLINE, || kubelets() == *ours);
    let kubelets = kubelets();
    let only = |one: &Seen, other| Vec::from_iter(one.difference(other).cloned()).join("\n");
    assert!(
        kubelets == *ours,
        "{what} differ.\nOnly ours:\n{}\nOnly the kubelet's:\n{}",
        only(ours, &kubelets),
        only(&kubelets, ours)
    );
    assert!(has_settled, "{what} keep changing");
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn drivers_get_the_same_requests_and_paths_as_from_the_kubelet() {
    in_lab(&["--pods"], || {
        lab::control("stop-kubelet");
        let root = Root::at(lab::KUBELET_ROOT);
        let drivers = Drivers::install(&root);
        let _attacher = Attacher::start();
        create_claims();
        let mut host = root.node_host("--force");
        let pods = create_pods();

        let mut paths = Vec::new();
        for pod in pods {
            let output = root.run(&format!(
                "volume mount-pod default/{pod} --wait 60s -o json"
            ));
            for volume in output.ok().json()["volumes"].as_array().unwrap() {
                paths.push(volume["path"].as_str().unwrap().to_owned());
            }
        }
        assert_eq!(paths.len(), 16);
        let (mounts, state) = (drivers.requests(), state_of(&paths));
        drivers.forget_requests();
        for pod in pods {
            root.run(&format!("volume unmount-pod default/{pod}")).ok();
        }
        let unmounts = drivers.requests();
        eventually("nothing is in use", || volumes_in_use().is_null());
        assert_eq!(host.terminate(), Some(0));
        drivers.forget_requests();

        lab::control("start-kubelet");
        // Compare the mounts first. Once they are complete, the kubelet has made all its requests.
        expect_same("the mounts", &state, || state_of(&paths));
        expect_same("the requests to mount", &mounts, || drivers.requests());

        lab::kubectl("delete pods --all --wait=false");
        within(DEADLINE, "the kubelet has unmounted all", || {
            volumes_in_use().is_null()
        });
        expect_same("the requests to unmount", &unmounts, || {
            &drivers.requests() - &mounts
        });
    });
}
