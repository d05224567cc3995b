//! Tests of `check` as a CI gate: case selection, exit status, JUnit output, and use from `cargo
//! test`.

use std::fs;
use std::process::Command;

use nodeplug_check::{Check, Verdict};
use nodeplug_testkit::Process;

use super::{case_observation, cases_not_passed, check, example_path};
use crate::fixture::{CommandOutput, Root};

/// Checks a plugin that gets a warning from the `sigterm` case.
fn check_plugin_with_warning(flags: &str) -> CommandOutput {
    check(
        flags,
        &[&example_path("defective-plugin"), "{root}", "leaves-socket"],
    )
}

#[test]
fn only_the_selected_case_is_shown_and_its_warning_fails_a_strict_check() {
    let output = check_plugin_with_warning("-o json --only sigterm").succeeds();
    assert_eq!(output.json()["cases"].as_array().unwrap().len(), 1);

    check_plugin_with_warning("--only sigterm --strict").fails(1, "");
}

#[test]
fn an_allowed_case_keeps_its_verdict_but_does_not_fail_the_check() {
    let output =
        check_plugin_with_warning("-o json --only sigterm --strict --allow sigterm").succeeds();

    assert_eq!(cases_not_passed(&output), ["warn sigterm"]);
    assert_eq!(output.json()["cases"][0]["allowed"], true);
}

#[test]
fn an_unknown_case_name_exits_with_status_2() {
    check_plugin_with_warning("--allow sigtrem").fails(2, "unknown case \"sigtrem\"");
}

#[test]
fn a_selected_case_that_cannot_run_fails_the_check() {
    let output = check_plugin_with_warning("-o json --only volume-data").fails(1, "");
    assert!(case_observation(&output, "volume-data").contains("--volumes"));
}

#[test]
fn a_failed_handshake_is_shown_even_if_its_case_was_not_selected() {
    let command = [&example_path("defective-plugin"), "{root}", "invalid-name"];
    let output = check("-o json --only sigterm", &command).fails(1, "");
    assert_eq!(cases_not_passed(&output), ["fail name", "skip sigterm"]);
}

#[test]
fn a_failed_handshake_cannot_be_allowed() {
    let command = [&example_path("defective-plugin"), "{root}", "invalid-name"];
    check("--allow name", &command).fails(1, "");
}

#[test]
fn junit_failures_are_the_cases_that_fail_the_check() {
    let root = Root::new();
    let file = root.path("report.xml");
    let junit_counts = |flags: &str| {
        check_plugin_with_warning(&format!("{flags} --junit {}", file.display()));
        let report =
            quick_junit::Report::deserialize_from_str(&fs::read_to_string(&file).unwrap()).unwrap();
        assert_eq!(report.test_suites[0].name.as_str(), "a");
        (report.tests, report.failures)
    };

    assert_eq!(junit_counts("--only name,sigterm"), (2, 0));
    assert_eq!(junit_counts("--only name,sigterm --strict"), (2, 1));
}

#[test]
fn run_in_test_kills_the_plugin_daemon_and_no_other_child() {
    let mut bystander = Process::spawn(Command::new("sleep").arg("600"));
    let root = Root::new();
    let pid_file = root.path("pid");
    let script = format!(
        "setsid sleep 600 & echo $! >{}; exec {} {{root}} leaves-socket",
        pid_file.display(),
        example_path("defective-plugin")
    );

    let check = Check::in_temporary_root(["sh", "-c", &script]).only("sigterm");
    let report = check.strict(true).run_in_test().unwrap();

    assert_eq!(report.cases()[0].verdict(), Verdict::Warn);
    assert!(!report.is_success());
    assert!(
        report
            .to_string()
            .contains("sigterm for a: the plugin leaves its socket"),
        "{report}"
    );
    assert!(bystander.is_running());
    // A process that has exited has an empty command line, even before it is reaped.
    let daemon_pid = fs::read_to_string(pid_file).unwrap();
    let command_line = fs::read(format!("/proc/{}/cmdline", daemon_pid.trim())).unwrap_or_default();
    assert_eq!(command_line, b"");
}

#[test]
fn a_closed_stdout_changes_neither_the_exit_status_nor_the_junit_report() {
    let root = Root::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = root.command("check --only sigterm --strict --junit");
    command.arg(root.path("check.xml")).stdout(writer);
    command.args([
        "--",
        &example_path("defective-plugin"),
        "{root}",
        "leaves-socket",
    ]);

    assert_eq!(command.status().unwrap().code(), Some(1));

    let report = fs::read_to_string(root.path("check.xml")).unwrap();
    assert!(report.contains("<failure"), "{report}");
}
