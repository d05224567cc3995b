//! Waits until `doctor`'s report has settled, and then checks a fresh report as an operator would
//! read it.

use std::process::Command;

use nodeplug_testkit::{lab, settles_within};
use serde_json::Value;

use super::doctor_command;
use crate::doctor::assert_code_is_documented;
use crate::fixture::CommandOutput;
use crate::pods::POD_DEADLINE;

const COLUMNS: usize = 80;

/// One report of `doctor`, as JSON and as text.
pub(super) struct Diagnosis {
    pub(super) report: Value,
    pub(super) text: String,
}

/// Waits until `code` is the only finding for a pod.
#[track_caller]
pub(super) fn wait_for_only_finding(pod: &str, code: &str) -> Diagnosis {
    wait_for_findings(&format!("--pod default/{pod}"), &[code])
}

/// Waits until `doctor` reports no findings and no unconfirmed plugins, and has skipped only what the
/// API server cannot show.
#[track_caller]
pub(super) fn wait_for_clean_report(flags: &str) -> Diagnosis {
    let diagnosis = wait_for_report(flags, |output| {
        let report = output.json();
        let is_empty = |list: &str| report[list].as_array().unwrap().is_empty();
        output.code == 0
            && is_empty("findings")
            && is_empty("unconfirmed")
            && skipped_checks(&report).is_empty()
    });
    let has_mounts = diagnosis.report["skipped"][0].is_object();
    diagnosis.assert_contains(if has_mounts {
        "no findings, but 1 check skipped"
    } else {
        "No problem found"
    })
}

/// Returns the subjects of the skipped checks, except the one that needs access to the node.
pub(super) fn skipped_checks(report: &Value) -> Vec<&str> {
    let skipped = report["skipped"].as_array().unwrap().iter();
    let subjects = skipped.map(|check| check["subject"].as_str().unwrap());
    subjects
        .filter(|subject| *subject != "the mounts of running pods")
        .collect()
}

/// Waits until the findings have exactly the `expected` codes, which must be sorted.
#[track_caller]
pub(super) fn wait_for_findings(flags: &str, expected: &[&str]) -> Diagnosis {
    wait_for_report(flags, |output| finding_codes(&output.json()) == expected)
}

/// Returns the codes of a report's findings, sorted.
pub(super) fn finding_codes(report: &Value) -> Vec<&str> {
    let findings = report["findings"].as_array().unwrap().iter();
    let mut codes = Vec::from_iter(findings.map(|finding| finding["code"].as_str().unwrap()));
    codes.sort_unstable();
    codes
}

/// Waits until the cluster has converged on the expected report. Then runs `doctor` again, and
/// asserts that the report is still the expected one in both formats.
#[track_caller]
fn wait_for_report(flags: &str, is_expected: impl Fn(&CommandOutput) -> bool) -> Diagnosis {
    let as_json = || CommandOutput::run(doctor_command(flags).args(["-o", "json"]));
    let has_settled = settles_within(POD_DEADLINE, || is_expected(&as_json()));

    let saved = lab::file_path("facts.json");
    let output = CommandOutput::run(doctor_command(flags).args(["-o", "json", "--save", &saved]));
    let text = CommandOutput::run(&mut doctor_command(flags)).stdout;
    // The harness shows the report if this test fails, here or later.
    eprintln!("{text}");
    assert!(
        has_settled,
        "doctor {flags} did not settle on the expected report"
    );
    assert!(
        is_expected(&output),
        "the report has changed: {}",
        output.stdout
    );

    let report = output.json();
    assert_saved_facts_give_same_findings(&saved, &report);
    for finding in report["findings"].as_array().unwrap() {
        let code = finding["code"].as_str().unwrap();
        assert_code_is_documented(code);
        // The text omits a finding that is only a consequence of another.
        assert!(
            finding["cause"].is_string() || text.contains(code),
            "the text lacks {code}"
        );
    }
    for line in text.lines() {
        assert!(line.chars().count() <= COLUMNS, "too long: {line}");
        assert!(!line.contains(char::is_control), "not escaped: {line:?}");
    }
    Diagnosis { report, text }
}

#[track_caller]
fn assert_saved_facts_give_same_findings(file: &str, report: &Value) {
    let findings = |report: &Value| {
        let findings = report["findings"].as_array().unwrap().iter();
        Vec::from_iter(findings.map(|it| {
            ["code", "subject", "message", "evidence", "affects"].map(|key| it[key].clone())
        }))
    };
    let mut command = doctor_command("-o json --from");
    let from_file = CommandOutput::run(command.arg(file).env("KUBECONFIG", "/dev/null")).json();
    assert_eq!(findings(&from_file), findings(report));
}

impl Diagnosis {
    /// Asserts that the text contains `expected`, ignoring line wrapping.
    #[track_caller]
    pub(super) fn assert_contains(self, expected: &str) -> Self {
        let on_one_line = Vec::from_iter(self.text.split_whitespace()).join(" ");
        assert!(on_one_line.contains(expected), "wanted {expected:?}");
        self
    }

    /// Runs the first finding's command in a shell, exactly as it is wrapped on the screen.
    #[track_caller]
    pub(super) fn run_suggested_command(&self) {
        let command = self.report["findings"][0]["command"].as_str().unwrap();
        let start = Vec::from_iter(command.split(' ').take(2)).join(" ");
        let lines = self
            .text
            .lines()
            .skip_while(|line| !line.trim_start().starts_with(&start))
            .take_while(|line| !line.is_empty());

        let script = Vec::from_iter(lines).join("\n");
        assert_ne!(script, "", "{command} is not on the screen");
        CommandOutput::run(Command::new("bash").args(["-o", "pipefail", "-c", &script])).succeeds();
    }
}
