//! Tests of `nodeplug doctor`. Each test sets up a problem, and expects a finding with the right
//! code.

mod cluster;
mod hung_mounts;
mod inotify;
mod kubelet;
mod mounted_node;
mod nodeplug_host;

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use nodeplug_testkit::isolation::repository_root;

use crate::fixture::{CommandOutput, NODEPLUG};

/// Runs `doctor -o json`. No root directory is set unless `flags` sets one.
fn doctor(flags: &str) -> CommandOutput {
    CommandOutput::run(
        Command::new(NODEPLUG)
            .args(["doctor", "-o", "json"])
            .args(flags.split_whitespace())
            .env_remove("NODEPLUG_ROOT_DIR"),
    )
}

/// Asserts that `doctor` reported exactly the `expected` findings. Each is written as
/// `severity code subject`, where a path is shortened to its last component. Each finding must also
/// have a fix, and a heading in `docs/findings.md`.
#[track_caller]
fn assert_findings(output: &CommandOutput, expected: &[&str]) {
    let mut found = BTreeSet::new();
    for finding in output.json()["findings"].as_array().unwrap() {
        let text = |key: &str| finding[key].as_str().unwrap();
        let code = text("code");
        assert_code_is_documented(code);
        assert_ne!(text("fix"), "", "{code} has no fix");

        let subject = text("subject").rsplit('/').next().unwrap();
        found.insert(format!("{} {code} {subject}", text("severity")));
    }

    let expected = expected.iter().map(|line| line.to_string()).collect();
    assert_eq!(found, expected, "{output:?}");
}

pub(crate) fn assert_code_is_documented(code: &str) {
    let manual = fs::read_to_string(repository_root().join("docs/findings.md")).unwrap();
    let heading = format!("### {code}\n");
    assert!(manual.contains(&heading), "{code} is not in the manual");
}

/// Returns the names of the healthy plugins.
fn healthy_plugins(output: &CommandOutput) -> Vec<String> {
    plugin_names(output, "healthy")
}

/// Returns the names of the plugins that respond, but have no evidence of being registered.
fn unconfirmed_plugins(output: &CommandOutput) -> Vec<String> {
    plugin_names(output, "unconfirmed")
}

fn plugin_names(output: &CommandOutput, list: &str) -> Vec<String> {
    let report = output.json();
    let plugins = report[list].as_array().unwrap();
    plugins
        .iter()
        .map(|plugin| plugin["name"].as_str().unwrap().to_owned())
        .collect()
}
