//! Runs the images from `scripts/package` and the manifests in `deploy/` as real pods.

mod daemonset;
mod doctor;
mod publisher;
mod stuck;
mod untaint;

use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use nodeplug_testkit::isolation::{in_lab, repository_root};
use nodeplug_testkit::{eventually_within, lab};
use serde_json::Value;

use crate::fixture::CommandOutput;

const BUSYBOX: &str = "lab.invalid/busybox:1";
/// A step may wait for several of the kubelet's back-offs.
const POD_DEADLINE: Duration = Duration::from_secs(180);

fn artifacts_dir() -> String {
    env::var("NODEPLUG_TEST_IMAGES")
        .unwrap_or_else(|_| panic!("run scripts/cluster-tests, which builds the images"))
}

/// Runs `body` in a lab whose kubelet has the three nodeplug images.
pub(crate) fn with_images(body: impl FnOnce()) {
    in_lab(&["--pods"], || {
        for name in ["nodeplug", "nodeplug-registrar", "nodeplug-livenessprobe"] {
            lab::run_command(&format!("lab-load {}/{name}-image.tar", artifacts_dir()));
        }
        let _report = DumpClusterOnPanic;
        body();
    });
}

struct DumpClusterOnPanic;

impl Drop for DumpClusterOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for list in ["pods -o wide", "events --sort-by=.lastTimestamp"] {
                let text = lab::try_kubectl(&format!("get -A {list}"), "");
                eprintln!("{}", text.unwrap_or_else(|error| error));
            }
        }
    }
}

/// Applies a manifest from `deploy/`, substituting the lab's node name.
#[track_caller]
fn deploy(file: &str) {
    let manifest = fs::read_to_string(repository_root().join("deploy").join(file)).unwrap();
    let manifest = manifest.replace("my-node", lab::NODE);
    lab::try_kubectl("apply -f -", &manifest).unwrap();
}

#[track_caller]
fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    eventually_within(POD_DEADLINE, what, condition);
}

#[track_caller]
fn wait_for_rollout(object: &str) {
    lab::kubectl(&format!(
        "rollout status -n kube-system {object} --timeout=180s"
    ));
}

/// Waits for a pod in the `default` namespace to succeed, and returns its log.
#[track_caller]
fn wait_for_success_and_read_log(pod: &str) -> String {
    let mut phase = Value::Null;
    wait_until(&format!("{pod} has ended"), || {
        phase = lab::get(&format!("pod/{pod}"))["status"]["phase"].take();
        phase == "Succeeded" || phase == "Failed"
    });
    let log = lab::kubectl(&format!("logs {pod}"));
    assert_eq!(phase, "Succeeded", "{log}");
    log
}

#[test]
#[ignore = "needs the images: run scripts/cluster-tests"]
fn the_archives_match_their_checksums_and_contain_static_executables() {
    let dir = tempfile::tempdir().unwrap();
    let script = r#"
        sha256sum --check SHA256SUMS
        for archive in *.tar.gz; do tar -xf "$archive" -C "$0"; done
        chroot "$0" /nodeplug/nodeplug --version
        chroot "$0" /nodeplug-registrar/livenessprobe -h"#;

    let mut shell = Command::new("sh");
    shell
        .args(["-ec", script])
        .arg(dir.path())
        .current_dir(artifacts_dir());

    let output = CommandOutput::run(&mut shell)
        .warns("-probe-timeout")
        .prints("nodeplug-image.tar: OK")
        .prints("nodeplug-krew.yaml: OK");
    assert_eq!(output.stdout.matches(": OK").count(), 7);
}
