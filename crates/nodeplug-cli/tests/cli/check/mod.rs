//! Tests of `nodeplug check`: the mocks pass every case, and each case catches the defect that it
//! targets.

mod ci;
mod images;
mod multiple_plugins;
mod volumes;

use std::fs;
use std::path::Path;
use std::process::Command;

use nodeplug_testkit::{Process, Script, eventually};
use rustix::process::Signal;

use crate::fixture::{CommandOutput, NODEPLUG, Root};

/// Runs `check` on a plugin's command line. `flags` are split at spaces.
pub(crate) fn check(flags: &str, command: &[&str]) -> CommandOutput {
    CommandOutput::run(
        Command::new(NODEPLUG)
            .arg("check")
            .args(flags.split_whitespace())
            .arg("--")
            .args(command),
    )
}

/// Returns each case that did not pass, formatted as `result name`.
pub(crate) fn cases_not_passed(output: &CommandOutput) -> Vec<String> {
    let mut lines = Vec::new();
    for case in output.json()["cases"].as_array().unwrap() {
        let result = case["result"].as_str().unwrap();
        let name = case["name"].as_str().unwrap();
        if result != "pass" {
            lines.push(format!("{result} {name}"));
        }
    }
    lines
}

/// Returns what the first case called `name` observed, which is its `seen` field in the report.
#[track_caller]
pub(crate) fn case_observation(output: &CommandOutput, name: &str) -> String {
    let cases = output.json()["cases"].as_array().unwrap().clone();
    let case = cases.iter().find(|case| case["name"] == name);
    case.unwrap_or_else(|| panic!("{output:?}"))["seen"]
        .as_str()
        .unwrap()
        .into()
}

/// Returns the path of one of the defective example programs.
fn example_path(name: &str) -> String {
    let path = Path::new(NODEPLUG).with_file_name("examples").join(name);
    assert!(
        path.exists(),
        "the examples are not built; run cargo test without selecting a target"
    );
    path.to_str().unwrap().into()
}

#[track_caller]
fn assert_mock_passes(mock: &[&str], case_count: usize) {
    let mut command = vec![NODEPLUG, "--root-dir", "{root}", "mock"];
    command.extend(mock);

    let output = check("-o json", &command).succeeds();
    assert!(cases_not_passed(&output).is_empty(), "{output:?}");
    assert_eq!(
        output.json()["cases"].as_array().unwrap().len(),
        case_count,
        "{output:?}"
    );
}

#[test]
fn the_csi_mock_passes_every_case() {
    assert_mock_passes(&["csi"], 13);
}

#[test]
fn the_dra_mock_passes_every_case() {
    assert_mock_passes(&["dra"], 13);
}

#[test]
fn the_device_mock_passes_every_case() {
    assert_mock_passes(&["device"], 15);
}

#[test]
fn the_device_mock_passes_every_case_when_it_registers_through_kubelet_sock() {
    assert_mock_passes(&["device", "--kubelet-socket"], 14);
}

/// Checks `defective_plugin.rs` with one of its defects. Asserts that exactly the `expected` cases
/// do not pass, and that the exit status is 1 only if a case fails.
#[track_caller]
fn assert_caught(defect: &str, expected: &[&str]) -> CommandOutput {
    assert_caught_with_flags("", defect, expected)
}

#[track_caller]
fn assert_caught_with_flags(flags: &str, defect: &str, expected: &[&str]) -> CommandOutput {
    let command = [&example_path("defective-plugin"), "{root}", defect];
    let output = check(&format!("-o json --timeout 5s {flags}"), &command);
    assert_eq!(cases_not_passed(&output), expected, "{output:?}");

    let has_failure = expected.iter().any(|line| line.starts_with("fail"));
    assert_eq!(output.code, i32::from(has_failure), "{output:?}");
    output
}

#[test]
fn a_socket_outside_the_registry_fails_the_registers_case() {
    let output = assert_caught("wrong-directory", &["fail registers"]);
    assert!(
        case_observation(&output, "registers").ends_with("/a.sock"),
        "{output:?}"
    );
}

#[test]
fn an_invalid_name_fails_the_name_case() {
    assert_caught("invalid-name", &["fail name"]);
}

#[test]
fn an_unknown_version_fails_the_versions_case() {
    assert_caught("unknown-version", &["fail versions"]);
}

#[test]
fn an_empty_node_id_fails_the_node_info_case() {
    assert_caught("empty-node-id", &["fail node-info"]);
}

#[test]
fn a_misspelt_health_value_fails_the_device_list_case() {
    assert_caught("misspelt-health", &["fail device-list"]);
}

#[test]
fn an_endpoint_that_is_a_url_fails_the_endpoint_case() {
    assert_caught("endpoint-is-url", &["fail endpoint"]);
}

#[test]
fn a_stock_tonic_server_fails_the_authority_case() {
    assert_caught("stock-tonic", &["fail authority"]);
}

#[test]
fn a_slow_plugin_fails_the_deadlines_case() {
    assert_caught("slow", &["fail deadlines"]);
}

#[test]
fn a_device_plugin_that_registers_only_once_fails_the_kubelet_restart_case() {
    let expected = [
        "fail kubelet-restart",
        "warn dropped-stream",
        "warn deleted-socket",
        "warn overlap",
        "warn second-register",
    ];
    assert_caught("registers-once", &expected);
}

#[test]
fn the_dropped_stream_case_warns_about_a_device_plugin_that_ignores_its_stream() {
    assert_caught("ignores-stream", &["warn dropped-stream", "warn overlap"]);
}

#[test]
fn the_deleted_socket_case_warns_about_a_plugin_that_never_binds_again() {
    assert_caught("binds-once", &["warn deleted-socket"]);
}

#[test]
fn a_plugin_that_cannot_start_with_a_stale_socket_fails_the_kill_9_case() {
    assert_caught("trips-over-stale-socket", &["fail kill-9"]);
}

#[test]
fn the_overlap_case_warns_about_a_plugin_that_removes_its_successors_socket() {
    let output = assert_caught("removes-socket-by-path", &["warn overlap"]);

    let seen = case_observation(&output, "overlap");
    assert!(
        seen.contains("a.sock was removed when the old defective-plugin"),
        "{seen}"
    );
}

#[test]
fn the_overlap_case_warns_about_a_driver_with_a_socket_for_each_instance() {
    assert_caught_with_flags(
        "--only overlap",
        "socket-for-each-instance",
        &["warn overlap"],
    );
}

#[test]
fn a_failed_notification_fails_the_notify_case_for_newer_kubelets() {
    let output = assert_caught_with_flags("--only notify", "fails-notification", &["fail notify"]);
    assert_eq!(output.json()["cases"][0]["kubelets"], "from 1.36");
}

#[test]
fn the_kubelet_restart_case_warns_about_a_symlinked_socket() {
    let output = assert_caught_with_flags(
        "--only kubelet-restart",
        "symlink",
        &["warn kubelet-restart"],
    );
    assert!(case_observation(&output, "kubelet-restart").contains("is a symlink"));
}

#[test]
fn the_second_register_case_warns_about_a_plugin_that_does_not_retry_a_rejection() {
    assert_caught_with_flags(
        "--only second-register",
        "gives-up",
        &["warn second-register"],
    );
}

#[test]
fn a_driver_that_cannot_publish_fails_the_node_calls_case() {
    assert_caught_with_flags("--only node-calls", "cannot-publish", &["fail node-calls"]);
}

#[test]
fn a_missing_device_file_fails_the_allocate_case() {
    assert_caught_with_flags("--only allocate", "missing-device-file", &["fail allocate"]);
}

#[test]
fn the_preference_case_warns_about_a_preference_for_an_unknown_device() {
    assert_caught_with_flags("--only preference", "prefers-unknown", &["warn preference"]);
}

#[test]
fn a_claim_with_no_result_or_with_an_error_fails_the_claims_case() {
    assert_caught_with_flags("--only claims --claim shop/good:1", "dra", &[]);
    assert_caught_with_flags(
        "--only claims --claim shop/forgotten:1",
        "dra",
        &["fail claims"],
    );
    assert_caught_with_flags("--only claims --claim shop/bad:1", "dra", &["fail claims"]);
}

#[test]
fn an_interrupt_unprepares_the_claims_and_lists_those_that_may_still_be_prepared() {
    let root = Root::new();
    let plugin = example_path("defective-plugin");
    let args = format!("check --claim shop/gpu:1 -- {plugin} {{root}} hangs-in-prepare");
    let mut check = root.spawn(&args);
    eventually("the driver prepares", || root.path("preparing").exists());

    check.signal(Signal::INT);

    assert_eq!(check.wait(), Some(2));
    let log = check.log();
    assert!(log.contains("shop/gpu may still be prepared"), "{log}");
    assert!(log.contains("busy"), "{log}");
}

#[test]
fn the_claims_case_warns_about_a_driver_that_fails_a_whole_call_for_unknown_claims() {
    assert_caught_with_flags("--only claims", "fails-all-claims", &["warn claims"]);
}

#[test]
fn a_warning_in_the_claims_case_does_not_hide_an_unimplemented_unprepare() {
    let defect = "fails-all-claims-and-cannot-unprepare";
    assert_caught_with_flags("--only claims", defect, &["fail claims"]);
}

#[test]
fn a_csi_driver_is_checked_with_no_registrar() {
    let socket = "{root}/csi.sock";
    let command = [
        NODEPLUG,
        "--root-dir",
        "{root}",
        "mock",
        "csi",
        "--endpoint",
        socket,
    ];

    let output = check(
        &format!("-o json --strict --csi-endpoint {socket}"),
        &command,
    )
    .succeeds();

    assert_eq!(output.json()["name"], "csi.example.com");
    assert_eq!(case_observation(&output, "sigterm"), "exits");
}

#[test]
fn the_sigterm_case_warns_about_a_plugin_that_leaves_its_socket_behind() {
    assert_caught("leaves-socket", &["warn sigterm"]);
}

#[test]
fn an_early_exit_is_reported_with_the_last_output() {
    let output = check("-o table", &["sh", "-c", "echo no such flag >&2; exit 3"]).fails(1, "");
    assert!(output.stdout.contains("exit status: 3"), "{output:?}");
    assert!(output.stdout.contains("no such flag"), "{output:?}");
}

#[test]
fn a_command_that_cannot_start_exits_with_status_2() {
    check("-o table", &["/no/such/plugin"]).fails(2, "cannot start /no/such/plugin");
}

#[test]
fn a_root_in_which_another_plugin_serves_is_refused() {
    let root = Root::new();
    fs::create_dir(root.path("plugins_registry")).unwrap();
    let other = root.serve("other", Script::csi("other"));

    root.run("check -- true")
        .fails(1, "another plugin is serving");
    assert!(other.path().exists());
}

/// Starts a check of a plugin that starts a daemon and never registers. The file `pids` in the root
/// contains the PIDs of both processes.
fn start_endless_check(root: &Root) -> Process {
    let script = "setsid sleep 600 & echo $! $$ >{root}/new; mv {root}/new {root}/pids; \
                  exec sleep 600";
    let mut command = root.command("check --timeout 1m --");
    let check = Process::spawn(command.args(["sh", "-c", script]));
    eventually("the plugin has started", || root.path("pids").exists());
    check
}

#[test]
fn a_root_in_which_another_check_runs_is_refused() {
    let root = Root::new();
    let mut first = start_endless_check(&root);

    let second = root.run("check -- true");
    // Terminate before asserting. A failed assertion would kill the check, which would leave its
    // plugin running.
    first.terminate();
    second.fails(1, "another nodeplug owns");
}

#[test]
fn no_process_is_left_after_an_interrupt() {
    let root = Root::new();
    let mut check = start_endless_check(&root);

    check.signal(Signal::INT);
    assert_eq!(check.wait(), Some(2));

    let pids = fs::read_to_string(root.path("pids")).unwrap();
    for pid in pids.split_whitespace() {
        assert!(!Path::new("/proc").join(pid).exists(), "{pid} still runs");
    }
}
