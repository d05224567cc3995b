//! Kills the example agent and reboots its node at random moments, while pods come, grow and go.

use std::fs;
use std::path::Path;
use std::process::Command;

use nodeplug_testkit::{Process, eventually_within};

use super::objects::{
    self, claim_volume, create_claim, create_csidriver, create_pod, wait_until_bound,
};
use super::resize_parity::resize;
use super::*;
use crate::examples::in_lab_with_example;
use crate::fixture::CommandOutput;

const GPU: &str = "example.com/gpu";
const CLAIMS: [&str; 2] = ["a", "b"];
const ROUNDS: usize = 40;
const MAX_PODS: usize = 4;

/// Creates a pod that has a subPath of a shared claim, a device and a ResourceClaim.
fn start_pod(name: &str, claim: &str) {
    let main = json!({
        "name": "main", "image": "none",
        "volumeMounts": [{"name": claim, "mountPath": "/data", "subPath": "kept"}],
        "resources": {"limits": {GPU: 1}, "claims": [{"name": "c"}]},
    });
    let claims = json!([{"name": "c", "resourceClaimName": name}]);
    create_pod(
        name,
        json!({"containers": [main], "volumes": [claim_volume(claim)], "resourceClaims": claims}),
    );
    let request = json!({"name": "first", "exactly": {"deviceClassName": "any"}});
    objects::create(
        "resource.k8s.io/v1",
        "ResourceClaim",
        name,
        json!({"devices": {"requests": [request]}}),
    );
    objects::allocate_claim(name, name);
}

fn sub_path_mounts() -> Vec<String> {
    let table = fs::read_to_string("/proc/self/mountinfo").unwrap();
    let mount_points = table.lines().filter_map(|line| line.split(' ').nth(4));
    mount_points
        .filter(|path| path.contains("/volume-subpaths/"))
        .map(String::from)
        .collect()
}

/// Removes the mounts and changes the boot ID, both only in the lab's mount namespace.
fn reboot(root: &Root, round: usize) {
    for path in sub_path_mounts() {
        CommandOutput::run(Command::new("umount").arg(path)).succeeds();
    }
    let file = root.path(format!("boot-{round}"));
    fs::write(&file, format!("{round}\n")).unwrap();
    CommandOutput::run(
        Command::new("mount")
            .arg("--bind")
            .arg(file)
            .arg("/proc/sys/kernel/random/boot_id"),
    )
    .succeeds();
}

fn is_empty(dir: &Path) -> bool {
    fs::read_dir(dir).unwrap().next().is_none()
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn nothing_is_lost_or_left_behind_after_kills_and_reboots() {
    in_lab_with_example(&["--controller-manager"], "pod_agent", |program| {
        let seed = std::env::var("NODEPLUG_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
        let mut rng = fastrand::Rng::with_seed(seed);
        let root = Root::at(lab::KUBELET_ROOT);
        fs::create_dir_all(root.path("plugins_registry")).unwrap();
        let csi = serve_driver(
            &root,
            "csi",
            &[
                NodeCapability::StageUnstageVolume,
                NodeCapability::ExpandVolume,
            ],
        );
        csi.edit(|script| script.storage.dir = Some(root.path("disks")));
        let gpus = root.serve("gpu.sock", Script::device(GPU).devices(MAX_PODS));
        let dra = root.serve("dra.sock", Script::dra("dra"));
        // Slow calls let most kills land in the middle of a step.
        for plugin in [&csi, &gpus, &dra] {
            plugin.edit(|script| script.delay = Duration::from_millis(20));
        }
        create_managed_node();
        create_csidriver("csi", json!({"attachRequired": false}));
        for claim in CLAIMS {
            create_claim(
                claim,
                json!({"csi": {"driver": "csi", "volumeHandle": claim}}),
            );
            fs::create_dir_all(root.path(format!("disks/{claim}/kept"))).unwrap();
            fs::write(root.path(format!("disks/{claim}/kept/file")), claim).unwrap();
        }
        wait_until_bound();
        let mut command = Command::new(program);
        command
            .args([lab::NODE, lab::KUBELET_ROOT])
            .env("KUBECONFIG", lab::node_kubeconfig());

        let mut pods: Vec<String> = Vec::new();
        for round in 0..ROUNDS {
            if pods.len() == MAX_PODS || (pods.len() > 1 && rng.bool()) {
                lab::kubectl(&format!(
                    "delete pod {} --force",
                    pods.remove(rng.usize(..pods.len()))
                ));
            } else {
                pods.push(format!("pod-{round}"));
                start_pod(&pods[pods.len() - 1], CLAIMS[round % CLAIMS.len()]);
            }
            if round == ROUNDS / 2 {
                CLAIMS.into_iter().for_each(resize);
            }
            let mut agent = Process::spawn(&mut command);
            thread::sleep(Duration::from_millis(rng.u64(50..500)));
            agent.kill();
            if rng.u8(..5) == 0 {
                reboot(&root, round);
            }
        }

        // Every device can be allocated again, so none has leaked.
        while pods.len() < MAX_PODS {
            pods.push(format!("last-{}", pods.len()));
            start_pod(&pods[pods.len() - 1], CLAIMS[pods.len() % CLAIMS.len()]);
        }
        let agent = Process::spawn(&mut command);
        for pod in &pods {
            agent.wait_for_log(&format!("default/{pod} is ready"));
        }
        eventually_within(DEADLINE, "each pod has one subPath", || {
            sub_path_mounts().len() == MAX_PODS
        });
        assert!(
            sub_path_mounts()
                .iter()
                .all(|path| Path::new(path).join("file").exists())
        );
        for pod in &pods {
            let claim = lab::get(&format!("pod/{pod}"))["spec"]["volumes"][0]["name"].take();
            let claim = format!("pvc/{}", claim.as_str().unwrap());
            eventually_within(DEADLINE, "the claim has grown", || {
                lab::get(&claim)["status"]["capacity"]["storage"] == "2Gi"
            });
        }

        lab::kubectl("delete pods --all --force");
        eventually_within(DEADLINE, "nothing is left", || {
            ["pods", "pod-records"]
                .iter()
                .all(|dir| is_empty(&root.path(dir)))
                && csi.script().storage.is_idle()
        });
        assert_eq!(sub_path_mounts(), [""; 0]);
        for claim in CLAIMS {
            assert_eq!(
                fs::read_to_string(root.path(format!("disks/{claim}/kept/file"))).unwrap(),
                claim
            );
        }
    });
}
