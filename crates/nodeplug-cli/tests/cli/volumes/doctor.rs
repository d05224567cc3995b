//! Tests of `doctor` on a host that has volumes and serves Podman.

use super::engines::node_with_engine_socket;
use super::*;

/// Runs `doctor` with this configuration of Podman, and returns `severity code` for each finding.
fn diagnose(node: &Node, podman_config: &str) -> Vec<String> {
    let config = node.root.write("containers.conf", podman_config);
    let output = CommandOutput::run(
        node.root
            .command("doctor -o json")
            .env("CONTAINERS_CONF", config),
    );
    let findings = output.json()["findings"].take();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let findings = findings.as_array().unwrap().iter();
    findings
        .map(|it| format!("{} {}", text(&it["severity"]), text(&it["code"])))
        .collect()
}

fn working_config(node: &Node) -> String {
    format!(
        "[engine]\nvolume_plugin_timeout = 150\nvolume_path = {:?}\n[engine.volume_plugins]\nnodeplug = {:?}\n",
        node.root.path("local"),
        node.root.path("engines.sock"),
    )
}

#[test]
fn a_connected_engine_with_a_mounted_volume_has_no_findings() {
    let node = node_with_engine_socket();
    node.engine_call_ok("Mount", "a");

    assert_eq!(diagnose(&node, &working_config(&node)), [""; 0]);
}

#[test]
fn each_mistake_in_the_engines_configuration_is_found() {
    let node = node_with_engine_socket();
    let working = working_config(&node);
    for (config, finding) in [
        (String::new(), "error engine-not-connected"),
        (
            working.replace("engines.sock", "other.sock"),
            "error engine-not-connected",
        ),
        (
            working.replace("volume_plugin_timeout = 150", ""),
            "warning engine-timeout-short",
        ),
    ] {
        assert_eq!(diagnose(&node, &config), [finding], "{config}");
    }
}

#[test]
fn a_host_that_no_longer_serves_the_engine_is_an_error() {
    let mut node = node_with_engine_socket();
    node.host_flags.clear();
    node.restart_host();
    node.root.wait_for_state(DRIVER, "registered");

    assert_eq!(diagnose(&node, ""), ["error engine-not-connected"]);
}

#[test]
fn a_local_volume_of_the_same_name_is_an_error() {
    let node = node_with_engine_socket();
    // `podman volume reload` creates this directory for a plugin's volume.
    std::fs::create_dir_all(node.root.path("local/data/_data")).unwrap();
    assert_eq!(diagnose(&node, &working_config(&node)), [""; 0]);

    node.root.write("local/data/_data/note", "");

    assert_eq!(
        diagnose(&node, &working_config(&node)),
        ["error hidden-by-local-volume"]
    );
}

#[test]
fn a_volume_without_its_driver_is_an_error() {
    let node = Node::with_volume();
    node.driver.unlink();
    node.root.wait_for_no_plugins();

    assert_eq!(diagnose(&node, ""), ["error volume-driver-missing"]);
}

#[test]
fn a_lost_mount_is_an_error() {
    let node = Node::with_volume();
    std::fs::remove_file(node.mount("a")).unwrap();

    assert_eq!(diagnose(&node, ""), ["error volume-unhealthy"]);
}

#[test]
fn a_damaged_record_is_reported() {
    let mut node = Node::with_volume();
    node.restore_record(&node.read_record()[..50]);
    node.root.wait_for_state(DRIVER, "registered");

    assert_eq!(diagnose(&node, ""), ["warning host-warning"]);
}

#[test]
fn a_mistyped_csi_endpoint_is_reported_before_any_volume_exists() {
    let node = Node::in_root(Root::new(), "--csi-endpoint /no/driver.sock");
    node.root.wait_for_warning("/no/driver.sock");

    assert_eq!(diagnose(&node, ""), ["warning host-warning"]);
}

#[test]
fn a_driver_without_a_registrar_is_called_even_if_it_has_no_volumes() {
    let root = Root::new();
    let socket = root.path("driver.sock");
    let driver = root.spawn(&format!("mock csi --endpoint {}", socket.display()));
    let _host = root.start_host(&format!("--csi-endpoint {}", socket.display()));
    root.wait_for_state("csi.example.com", "registered");
    root.run("doctor").succeeds().prints("csi.example.com");

    driver.signal(rustix::process::Signal::STOP);

    root.run("doctor").fails(1, "").prints("plugin-hangs");
}
