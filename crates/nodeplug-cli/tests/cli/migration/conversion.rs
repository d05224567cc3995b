//! Runs the commands of "Converting a volume" in docs/migration.md verbatim, in a real cluster.

use std::fs;
use std::path::Path;
use std::process::Command;

use nodeplug_testkit::isolation::{in_lab, repository_root};
use nodeplug_testkit::{Process, eventually, lab};
use serde_json::{Value, json};

use crate::fixture::{CommandOutput, NODEPLUG, Root};

/// Returns the block of commands under a heading of docs/migration.md.
fn documented_script(heading: &str) -> String {
    let manual = fs::read_to_string(repository_root().join("docs/migration.md")).unwrap();
    let (_, section) = manual.split_once(&format!("### {heading}\n")).unwrap();
    let (_, block) = section.split_once("```sh\n").unwrap();
    block.split_once("```").unwrap().0.into()
}

fn documented_steps(heading: &str) -> Vec<String> {
    let step = |line: &str| line.trim_end_matches(" &&").into();
    documented_script(heading).lines().map(step).collect()
}

fn run_shell(dir: &Root, script: &str) -> CommandOutput {
    let bin_dir = Path::new(NODEPLUG).parent().unwrap().display();
    let path = format!("{bin_dir}:{}", std::env::var("PATH").unwrap());
    let mut shell = Command::new("sh");
    CommandOutput::run(
        shell
            .args(["-c", script])
            .env("PATH", path)
            .current_dir(dir.path("")),
    )
}

fn run_step(dir: &Root, step: &str) {
    run_shell(dir, step).succeeds();
}

/// A fake kubectl for a cluster whose only object is stored in the file `object`.
const FAKE_KUBECTL: &str = r#"kubectl() {
    echo "$1" >>calls
    case $1 in
    get) cat object ;;
    patch) test -e object ;;
    delete) rm object ;;
    create) test -s "$3" && cp "$3" created ;;
    esac
}
"#;

/// Runs the whole script under `heading` three times: with an object that the translation rejects,
/// with the corrected object, and once more as if pasted by mistake. Asserts that the first and the
/// last run fail without deleting the object.
#[track_caller]
fn assert_safe_to_paste(heading: &str, refused: &Value, corrected: &Value) {
    let dir = Root::new();
    let script = format!("{FAKE_KUBECTL}{}", documented_script(heading));
    let read = |file: &str| fs::read_to_string(dir.path(file)).unwrap();

    dir.write("object", refused.to_string());
    run_shell(&dir, &script).fails(1, "");
    let calls = read("calls");
    assert!(
        !calls.contains("delete") && !calls.contains("create"),
        "{calls}"
    );

    dir.write("object", corrected.to_string());
    run_shell(&dir, &script).succeeds();
    assert!(read("created").contains("cinder.csi.openstack.org"));

    let saved_files = || {
        run_shell(&dir, "cat *.old.yaml *.new.yaml")
            .succeeds()
            .stdout
    };
    let saved = saved_files();
    dir.write("object", read("created"));
    run_shell(&dir, &script).fails(1, "");
    assert_eq!(saved_files(), saved);
    assert!(dir.path("object").exists());
}

#[test]
fn the_steps_for_a_volume_are_safe_to_paste() {
    let volume = |id| {
        let spec = json!({"capacity": {"storage": "1Gi"}, "cinder": {"volumeID": id}});
        json!({"kind": "PersistentVolume", "metadata": {"name": "pv-1"}, "spec": spec})
    };
    assert_safe_to_paste("A PersistentVolume", &volume("${ID}"), &volume("c"));
}

#[test]
fn the_steps_for_a_class_are_safe_to_paste() {
    let class = |name| {
        let provisioner = "kubernetes.io/cinder";
        json!({"kind": "StorageClass", "metadata": {"name": name}, "provisioner": provisioner})
    };
    assert_safe_to_paste("A StorageClass", &class("Not a name"), &class("fast"));
}

#[test]
fn the_steps_for_an_inline_volume_are_safe_to_paste() {
    let pod = |id| {
        let spec = json!({"volumes": [{"name": "files", "cinder": {"volumeID": id}}]});
        json!({"kind": "Pod", "metadata": {"namespace": "shop"}, "spec": spec})
    };
    assert_safe_to_paste("An inline volume", &pod("${ID}"), &pod("c"));
}

fn apply(object: &Value) {
    lab::try_kubectl("apply -f -", &object.to_string()).unwrap();
}

fn in_lab_with_shop_namespace(body: impl FnOnce()) {
    in_lab(&["--controller-manager"], || {
        lab::kubectl("create namespace shop");
        body();
    });
}

/// Creates a bound volume as the in-tree provisioner would have.
fn create_bound_volume() {
    let annotations = json!({"pv.kubernetes.io/provisioned-by": "kubernetes.io/aws-ebs"});
    apply(&json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": "pv-1", "annotations": annotations},
        "spec": {
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "persistentVolumeReclaimPolicy": "Delete",
            "awsElasticBlockStore": {"volumeID": "aws://eu-west-1a/vol-1"},
        },
    }));
    apply(&json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": "data", "namespace": "shop"},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
    }));
    eventually("the claim is bound", || claim_phase("data") == "Bound");
}

fn claim_phase(name: &str) -> Value {
    lab::get(&format!("pvc {name} -n shop"))["status"]["phase"].take()
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_volume_is_rebound_and_is_never_deleted_while_its_reclaim_policy_is_delete() {
    in_lab_with_shop_namespace(|| {
        create_bound_volume();
        let columns = "jsonpath=[{.spec.persistentVolumeReclaimPolicy} {.status.phase} {.metadata.deletionTimestamp}]{\"\\n\"}";
        let watch =
            Process::spawn(Command::new("kubectl").args(["get", "pv", "--watch", "-o", columns]));
        watch.wait_for_log("[Delete Bound ]");

        let dir = Root::new();
        let mut has_modified_cluster = false;
        for step in documented_steps("A PersistentVolume") {
            run_step(&dir, &step);
            has_modified_cluster |= step.starts_with("kubectl") && !step.starts_with("kubectl get");
            if !has_modified_cluster {
                continue;
            }
            // If the operator stops here, the disk is kept regardless of what happens to the claim.
            for volume in lab::get("pv")["items"].as_array().unwrap() {
                assert_eq!(
                    volume["spec"]["persistentVolumeReclaimPolicy"], "Retain",
                    "after {step}"
                );
            }
            if step.contains("finalizers") {
                eventually("the controller has marked the claim as lost", || {
                    claim_phase("data") == "Lost"
                });
            }
        }

        let volume = lab::get("pv pv-1");
        assert_eq!(volume["spec"]["csi"]["volumeHandle"], "vol-1");
        assert_eq!(
            volume["spec"]["claimRef"]["uid"],
            lab::get("pvc data -n shop")["metadata"]["uid"]
        );
        assert_eq!(
            volume["metadata"]["annotations"]["pv.kubernetes.io/provisioned-by"],
            "ebs.csi.aws.com"
        );
        assert!(
            !volume.to_string().contains("awsElasticBlockStore"),
            "{volume}"
        );

        // The `2` is the first digit of the deletion timestamp.
        watch.wait_for_log("[Retain Bound 2");
        for state in watch.log().lines().filter(|line| line.starts_with('[')) {
            assert!(
                state == "[Delete Bound ]" || state.starts_with("[Retain"),
                "{state}"
            );
            assert!(
                !state.contains("Released") && !state.contains("Failed"),
                "{state}"
            );
        }
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_converted_class_names_the_csi_driver_and_stays_the_default() {
    in_lab_with_shop_namespace(|| {
        let default_class_key = "storageclass.kubernetes.io/is-default-class";
        apply(&json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": {"name": "fast", "annotations": {default_class_key: "true"}},
            "provisioner": "kubernetes.io/gce-pd",
            "parameters": {"zones": "a, b"},
        }));

        let dir = Root::new();
        documented_steps("A StorageClass")
            .iter()
            .for_each(|step| run_step(&dir, step));

        let class = lab::get("storageclass fast");
        assert_eq!(class["provisioner"], "pd.csi.storage.gke.io");
        assert_eq!(
            class["metadata"]["annotations"],
            json!({default_class_key: "true"})
        );
        assert_eq!(
            class["allowedTopologies"][0]["matchLabelExpressions"][0]["values"],
            json!(["a", "b"])
        );
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn an_inline_volume_becomes_a_bound_claim_of_its_workload() {
    in_lab_with_shop_namespace(|| {
        let labels = json!({"app": "web"});
        let volume =
            json!({"name": "files", "azureFile": {"secretName": "key", "shareName": "files"}});
        let pod = json!({"containers": [{"name": "web", "image": "none"}], "volumes": [volume]});
        apply(&json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "web", "namespace": "shop"},
            "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
        }));

        let dir = Root::new();
        documented_steps("An inline volume")
            .iter()
            .for_each(|step| run_step(&dir, step));

        let expected =
            json!([{"name": "files", "persistentVolumeClaim": {"claimName": "web-files"}}]);
        assert_eq!(
            lab::get("deployment web -n shop")["spec"]["template"]["spec"]["volumes"],
            expected
        );
        let spec = &lab::get("pv shop.web-files")["spec"];
        assert_eq!(spec["persistentVolumeReclaimPolicy"], "Retain");
        assert_eq!(spec["capacity"]["storage"], "10Gi");
    });
}
