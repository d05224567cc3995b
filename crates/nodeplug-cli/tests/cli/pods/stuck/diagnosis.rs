//! Waits until `doctor`'s report has settled, and then checks a fresh report as an operator would
//! read it.

use std::process::Command;

use nodeplug_testkit::settles_within;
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

/// Waits until `doctor` reports no findings, no skipped checks and no unconfirmed plugins.
#[track_caller]
pub(super) fn wait_for_clean_report(flags: &str) -> Diagnosis {
    let diagnosis = wait_for_report(flags, |output| {
        let report = output.json();
        let is_empty = |list: &str| report[list].as_array().unwrap().is_empty();
        output.code == 0 && ["findings", "skipped", "unconfirmed"].map(is_empty) == [true; 3]
    });
    diagnosis.assert_contains("No problem found")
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

    let output = as_json();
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
