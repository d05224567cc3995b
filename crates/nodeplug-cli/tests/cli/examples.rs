//! Runs each example of the library crates as its documentation describes.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;
use std::{env, fs};

use nodeplug_testkit::isolation::{in_lab_with, repository_root};
use nodeplug_testkit::{Process, Script, eventually, lab};
use rustix::process::Signal;
use serde_json::json;

use crate::fixture::{CommandOutput, NODEPLUG, Root};
use crate::pod_volumes::objects;

pub(crate) const EXAMPLES_BUILT: &str = "NODEPLUG_TEST_EXAMPLES_BUILT";

/// Returns the path of an example's executable. The first call builds all examples.
///
/// Cargo does not build examples for a test run that selects specific targets, so an executable
/// that is already in the target directory may be stale. A caller that has just built the examples
/// sets [`EXAMPLES_BUILT`], so that no test waits for Cargo's lock.
pub(crate) fn build_example(name: &str) -> PathBuf {
    static BUILD: Once = Once::new();
    if env::var_os(EXAMPLES_BUILT).is_none() {
        // After a failed build, the next test builds again and so shows the compiler's errors too.
        BUILD.call_once_force(|_| build_examples());
    }
    Path::new(NODEPLUG).with_file_name("examples").join(name)
}

fn build_examples() {
    let target_dir = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    // With `--workspace`, the dependencies get the same features as in the build of the tests.
    cargo
        .current_dir(repository_root())
        .args(["build", "--workspace", "--locked", "--examples"])
        .arg("--target-dir")
        .arg(target_dir);

    // Cargo runs the tests with variables that describe this package. The build scripts of some
    // dependencies rerun when those variables change, so passing the variables on would rebuild
    // those dependencies here, and again in the next build.
    for (variable, _) in env::vars_os() {
        let text = variable.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&variable);
        }
    }

    CommandOutput::run(&mut cargo).succeeds();
}

/// Runs `body` in a lab, passing it the path of an example's executable.
pub(crate) fn in_lab_with_example(options: &[&str], name: &str, body: impl FnOnce(&str)) {
    // Build outside the lab. The test is run again inside the lab, which has no network access for
    // a build.
    let program = build_example(name).display().to_string();
    in_lab_with(options, &[(EXAMPLES_BUILT, "1")], || body(&program));
}

/// Creates the root's registry directory, and returns its path.
fn create_registry(root: &Root) -> PathBuf {
    let dir = root.path("plugins_registry");
    fs::create_dir_all(&dir).unwrap();
    dir
}

fn start_custom_handler(root: &Root) -> Process {
    Process::spawn(Command::new(build_example("custom_handler")).arg(create_registry(root)))
}

#[test]
fn custom_handler_registers_and_deregisters_a_logger() {
    let root = Root::new();
    let mut example = start_custom_handler(&root);

    let logger = root.serve("a.sock", Script::new("LoggerPlugin", "a", "v1"));
    example.wait_for_log("a.sock\" is registered");
    eventually("the logger is notified", || {
        logger.registration_results() == [true]
    });

    logger.shut_down();
    example.wait_for_log("\"a\" was deregistered: Removed");

    example.signal(Signal::INT);
    assert_eq!(example.wait(), Some(0));
}

#[test]
fn custom_handler_refuses_a_logger_without_v1() {
    let root = Root::new();
    let example = start_custom_handler(&root);

    let logger = root.serve("a.sock", Script::new("LoggerPlugin", "a", "v2"));

    example.wait_for_log("a.sock\" is failed");
    eventually("the logger is notified", || {
        logger.registration_results() == [false]
    });
    let reason = &logger.script().notifications[0].error;
    assert!(reason.contains("a logger must support v1"), "{reason}");
}

#[test]
fn device_plugin_exposes_dev_null_as_dev_void() {
    let root = Root::new();
    let _host = root.start_host("");
    let mut command = Command::new(build_example("device_plugin"));
    let example = Process::spawn(command.arg(root.path("device-plugins")));
    example.wait_for_log("registered");
    eventually("four devices are listed", || {
        root.run("device list -o json").stdout.contains("null-3")
    });

    let output = root.run("device allocate example.com/null --count 4 --owner a -o json");

    let allocation = output.succeeds().json();
    assert_eq!(allocation["devices"][0]["hostPath"], "/dev/null");
    assert_eq!(allocation["devices"][0]["containerPath"], "/dev/void");
}

#[test]
fn device_plugin_passes_every_case_of_check() {
    let root = Root::new();
    let mut check = root.command("check -o json --");
    check
        .arg(build_example("device_plugin"))
        .arg("{root}/device-plugins");

    let report = CommandOutput::run(&mut check).succeeds().json();

    assert_eq!(report["name"], "example.com/null");
    let cases = report["cases"].as_array().unwrap();
    assert!(cases.iter().any(|case| case["name"] == "sigterm"));
    for case in cases {
        assert_eq!(case["result"], "pass", "{case}");
    }
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn node_agent_keeps_the_csinode_in_sync_until_it_is_interrupted() {
    in_lab_with_example(&[], "node_agent", |program| {
        lab::create_node();
        let root = Root::new();
        let mut example = Process::spawn(
            Command::new(program)
                .arg(lab::NODE)
                .arg(create_registry(&root))
                .env("KUBECONFIG", env::var("NODE_KUBECONFIG").unwrap()),
        );

        let driver = root.serve("a.sock", Script::csi("a"));
        lab::expect_csi_drivers(&["a"]);
        eventually("the driver is notified", || {
            driver.registration_results() == [true]
        });

        driver.shut_down();
        lab::expect_csi_drivers(&[]);

        example.signal(Signal::INT);
        assert_eq!(example.wait(), Some(0));
    });
}

fn create_pod_with_volume_device_and_claim(name: &str) {
    let request = json!({"name": "first", "exactly": {"deviceClassName": "any"}});
    objects::create(
        "resource.k8s.io/v1",
        "ResourceClaim",
        name,
        json!({"devices": {"requests": [request]}}),
    );
    let resources =
        json!({"limits": {"example.com/gpu": 1}, "claims": [{"name": "c", "request": "first"}]});
    let spec = json!({
        "volumes": [{"name": "v", "csi": {"driver": "csi"}}],
        "resourceClaims": [{"name": "c", "resourceClaimName": name}],
        "containers": [{"name": "main", "image": "none", "resources": resources}],
    });
    objects::create_pod(name, spec);
    objects::allocate_claim(name, name);
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn pod_agent_prepares_pods_and_releases_them_even_after_a_restart() {
    in_lab_with_example(&[], "pod_agent", |program| {
        lab::create_node();
        objects::create_csidriver("csi", json!({"volumeLifecycleModes": ["Ephemeral"]}));
        let root = Root::new();
        create_registry(&root);
        let csi = root.serve("csi.sock", Script::csi("csi"));
        let script =
            Script::dra("dra").with(|script| script.claim_request_names = vec!["first", "second"]);
        let dra = root.serve("dra.sock", script);
        let _gpus = root.serve("gpu.sock", Script::device("example.com/gpu").devices(2));
        let mut command = Command::new(program);
        command
            .arg(lab::NODE)
            .arg(root.path(""))
            .env("KUBECONFIG", lab::node_kubeconfig());
        let mut agent = Process::spawn(&mut command);

        for (pod, gpu) in [("a", 0), ("b", 1)] {
            create_pod_with_volume_device_and_claim(pod);
            agent.wait_for_log(&format!("default/{pod} is ready"));
            agent.wait_for_log(&format!(r#"default/{pod}: main has ["{gpu}"]"#));
            agent.wait_for_log(&format!(
                r#"default/{pod}: main has ["example.com/device=first"]"#
            ));
        }
        assert_eq!(csi.script().storage.volumes.len(), 2);
        let report = root.run(&format!(
            "doctor --root-dir {} --node-name {}",
            root.path("").display(),
            lab::NODE
        ));
        assert!(
            report.stdout.contains("example.com/gpu")
                && !report.stdout.contains("kubelet-socket-missing"),
            "{report:?}"
        );

        lab::kubectl("delete pod a --force");
        agent.wait_for_log("is released");
        agent.kill();
        lab::kubectl("delete pod b --force");
        Process::spawn(&mut command).wait_for_log("is released");

        assert!(csi.script().storage.is_idle());
        assert_eq!(dra.call_count("NodeUnprepareResources"), 2);
        let file = fs::read_to_string(root.path("device-allocations.json")).unwrap();
        assert!(file.contains(r#""allocations":[]"#), "{file}");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn pod_agent_keeps_its_node_ready_and_yields_only_to_anothers_lease() {
    in_lab_with_example(&[], "pod_agent", |program| {
        lab::create_node();
        let root = Root::new();
        let mut command = Command::new(program);
        command.arg(lab::NODE).arg(root.path(""));
        let mut agent = Process::spawn(command.env("KUBECONFIG", lab::node_kubeconfig()));
        let condition = || lab::node()["status"]["conditions"][0].clone();

        eventually("the Node is Ready", || condition()["status"] == "True");
        let first = condition();
        assert_eq!(first["type"], "Ready");

        let lease = format!("-n kube-node-lease lease/{}", lab::NODE);
        let renewed_at = || lab::get(&lease)["spec"]["renewTime"].take();
        eventually("the agent holds the Lease", || renewed_at().is_string());
        agent.kill();
        let before_restart = renewed_at();
        let mut agent = Process::spawn(&mut command);
        eventually("the Lease is renewed", || renewed_at() != before_restart);
        eventually("there is another heartbeat", || {
            condition()["lastHeartbeatTime"] != first["lastHeartbeatTime"]
        });

        agent.kill();
        let renewal = json!({"spec": {"renewTime": humantime::format_rfc3339_micros(std::time::SystemTime::now()).to_string(), "leaseDurationSeconds": 600}});
        lab::kubectl(&format!(
            "patch {lease} --field-manager=kubelet --type=merge -p {renewal}"
        ));
        assert_eq!(Process::spawn(&mut command).wait(), Some(1));
    });
}
