//! Runs `doctor` repeatedly until it prints the expected report, and checks the report as an
//! operator would read it.

use std::process::Command;

use serde_json::Value;

use super::doctor;
use crate::doctor::assert_in_manual;
use crate::fixture::Ran;
use crate::pods::wait_until;

const COLUMNS: usize = 80;

/// One report of `doctor`, as JSON and as text.
pub(super) struct Diagnosis {
    pub(super) report: Value,
    pub(super) text: String,
}

/// Waits until `code` is the only finding for a pod.
#[track_caller]
pub(super) fn cause_of(pod: &str, code: &str) -> Diagnosis {
    findings(&format!("--pod default/{pod}"), &[code])
}

/// Waits until `doctor` reports no findings, no skipped checks and no unconfirmed plugins.
#[track_caller]
pub(super) fn all_clear(flags: &str) -> Diagnosis {
    let diagnosis = wait_for(flags, |ran| {
        let report = ran.json();
        let is_empty = |list: &str| report[list].as_array().unwrap().is_empty();
        ran.code == 0 && ["findings", "skipped", "unconfirmed"].map(is_empty) == [true; 3]
    });
    diagnosis.says("No problem found")
}

/// Waits until the findings have exactly the `expected` codes, which must be sorted.
#[track_caller]
pub(super) fn findings(flags: &str, expected: &[&str]) -> Diagnosis {
    wait_for(flags, |ran| codes(&ran.json()) == expected)
}

/// Returns the codes of a report's findings, sorted.
pub(super) fn codes(report: &Value) -> Vec<&str> {
    let findings = report["findings"].as_array().unwrap().iter();
    let mut codes = Vec::from_iter(findings.map(|finding| finding["code"].as_str().unwrap()));
    codes.sort_unstable();
    codes
}

#[track_caller]
fn wait_for(flags: &str, is_expected: impl Fn(&Ran) -> bool) -> Diagnosis {
    let mut last_text = String::new();
    let mut report = Value::Null;
    wait_until(
        &format!("doctor {flags} prints the expected report"),
        || {
            let ran = Ran::of(doctor(flags).args(["-o", "json"]));
            report = ran.json();
            let text = Ran::of(&mut doctor(flags)).stdout;
            // The cluster may have changed between the two runs.
            let mut findings = report["findings"].as_array().unwrap().iter();
            let is_steady = findings.all(|finding| {
                finding["cause"].is_string() || text.contains(finding["code"].as_str().unwrap())
            });

            // The harness shows these if the test fails.
            if without_numbers(&text) != without_numbers(&last_text) {
                eprintln!("{text}");
            }
            last_text = text;
            is_expected(&ran) && is_steady
        },
    );

    codes(&report).into_iter().for_each(assert_in_manual);
    for line in last_text.lines() {
        assert!(line.chars().count() <= COLUMNS, "too long: {line}");
        assert!(!line.contains(char::is_control), "not escaped: {line:?}");
    }
    Diagnosis {
        report,
        text: last_text,
    }
}

fn without_numbers(text: &str) -> String {
    text.replace(|c: char| c.is_ascii_digit(), "")
}

impl Diagnosis {
    /// Asserts that the text contains `words`, ignoring line wrapping.
    #[track_caller]
    pub(super) fn says(self, words: &str) -> Self {
        let on_one_line = Vec::from_iter(self.text.split_whitespace()).join(" ");
        assert!(on_one_line.contains(words), "wanted {words:?}");
        self
    }

    /// Runs the first finding's command in a shell, exactly as it is wrapped on the screen.
    #[track_caller]
    pub(super) fn paste(&self) {
        let command = self.report["findings"][0]["command"].as_str().unwrap();
        let start = Vec::from_iter(command.split(' ').take(2)).join(" ");
        let lines = self
            .text
            .lines()
            .skip_while(|line| !line.trim_start().starts_with(&start))
            .take_while(|line| !line.is_empty());

        let script = Vec::from_iter(lines).join("\n");
        assert_ne!(script, "", "{command} is not on the screen");
        Ran::of(Command::new("bash").args(["-o", "pipefail", "-c", &script])).ok();
    }
}
