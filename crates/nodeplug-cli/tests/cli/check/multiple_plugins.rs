//! Tests of a command that starts several plugins, or several processes for one plugin.

use nodeplug_testkit::isolation::workspace_binary_path;
use serde_json::json;

use super::{case_observation, cases_not_passed, check, example_path};
use crate::fixture::{CommandOutput, NODEPLUG};

fn device_mock_command(name: &str) -> String {
    format!("{NODEPLUG} --root-dir {{root}} mock device --kubelet-socket --name {name}")
}

fn check_script(flags: &str, script: &str) -> CommandOutput {
    check(&format!("-o json {flags}"), &["sh", "-c", script])
}

/// Returns each case that did not pass, formatted as `plugin case`.
fn cases_not_passed_by_plugin(output: &CommandOutput) -> Vec<String> {
    let cases = output.json()["cases"].as_array().unwrap().clone();
    let not_passed = cases.iter().filter(|case| case["result"] != "pass");
    let line = |case: &serde_json::Value| format!("{} {}", case["plugin"]["name"], case["name"]);
    not_passed.map(|case| line(case).replace('"', "")).collect()
}

#[test]
fn each_plugin_gets_its_own_verdicts() {
    let defective = example_path("defective-plugin");
    let script = format!(
        "{} & exec {defective} {{root}} ignores-stream",
        device_mock_command("example.com/b")
    );

    let output = check_script("--plugins 2 --only dropped-stream,kill-9", &script).succeeds();

    assert_eq!(
        cases_not_passed_by_plugin(&output),
        ["example.com/a dropped-stream"]
    );
    assert_eq!(output.json()["cases"].as_array().unwrap().len(), 4);
    let plugin = |name| json!({"type": "DevicePlugin", "name": name});
    assert_eq!(
        output.json()["plugins"],
        json!([plugin("example.com/a"), plugin("example.com/b")])
    );
}

#[test]
fn a_rejected_resource_name_fails_only_that_plugin() {
    let script = format!(
        "{} & exec {}",
        device_mock_command("kubernetes.io/b"),
        device_mock_command("example.com/a")
    );

    let output = check_script("--plugins 2 --only name,kubelet-restart", &script).fails(1, "");

    assert_eq!(
        cases_not_passed_by_plugin(&output),
        ["kubernetes.io/b name"]
    );
}

#[test]
fn fewer_plugins_than_requested_fails_the_registers_case() {
    let output = check_script(
        "--plugins 2 --timeout 3s --only name",
        &device_mock_command("example.com/a"),
    );
    assert!(
        case_observation(&output.fails(1, ""), "registers")
            .starts_with("1 of 2 plugins registered")
    );
}

#[test]
fn a_plugin_that_registers_late_is_reported() {
    // The second plugin starts after the kubelet restart, which the script detects by the removal
    // of a stale socket. The script creates that socket before it starts the first plugin, so the
    // socket always exists by the time of the restart.
    let script = format!(
        "S={{root}}/device-plugins/sign
         {NODEPLUG} --root-dir {{root}} mock csi --endpoint $S &
         until [ -S $S ]; do sleep 0.05; done; kill -9 $!; wait
         {} & while [ -S $S ]; do sleep 0.05; done; exec {}",
        device_mock_command("example.com/a"),
        device_mock_command("example.com/late")
    );

    let output = check_script("--only registers,kubelet-restart,overlap", &script).succeeds();

    assert_eq!(
        cases_not_passed_by_plugin(&output),
        ["example.com/late registers"]
    );
}

/// The new instance's registrar connects to the old driver long before the new driver is serving.
#[test]
fn the_overlap_case_waits_for_a_driver_that_is_slower_than_its_registrar() {
    let script = format!(
        "S={{root}}/plugins/csi.sock
         (sleep 1; exec {NODEPLUG} --root-dir {{root}} mock csi --endpoint $S) &
         exec {} -csi-address $S -kubelet-registration-path $S \
             -plugin-registration-path {{root}}/plugins_registry",
        workspace_binary_path("nodeplug-registrar").display()
    );

    let output = check_script("--only overlap", &script).succeeds();

    assert_eq!(cases_not_passed(&output), [""; 0]);
}

#[test]
fn the_sigterm_case_is_skipped_if_no_signal_reaches_the_plugin() {
    let defective = example_path("defective-plugin");
    let script = format!("setsid {defective} {{root}} leaves-socket & exec sleep 600");

    let output = check_script("--only sigterm", &script).fails(1, "");

    assert_eq!(cases_not_passed(&output), ["skip sigterm"]);
    assert!(
        case_observation(&output, "sigterm").starts_with("defective-plugin (process"),
        "{output:?}"
    );
}
