//! Plays the kubelet against one plugin. A case fails only for what breaks against a real kubelet in ordinary
//! operation, and warns for the rest.

mod cases;
mod inspect;
mod kubelet;
mod process;

use std::time::Duration;

use cases::{recovery, registration};
use kubelet::Stage;
use nodeplug_wire::text::printable;
pub use process::instance::end_strays;
use serde::Serialize;

pub struct Root {
    pub dir: std::path::PathBuf,
    pub device_plugins: std::path::PathBuf,
}

impl Root {
    fn registry(&self) -> std::path::PathBuf {
        self.dir.join("plugins_registry")
    }

    fn plugins(&self) -> std::path::PathBuf {
        self.dir.join("plugins")
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Pass,
    Warn,
    Fail,
}

#[derive(Debug, Serialize)]
pub struct Case {
    pub name: &'static str,
    pub result: Outcome,
    pub seen: String,
    pub why: &'static str,
}

/// Keys may be added, never removed.
#[derive(Debug, Default, Serialize)]
pub struct Report {
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub name: Option<String>,
    pub cases: Vec<Case>,
    /// The plugin's last lines, if it exited or never registered.
    pub output: Vec<String>,
}

/// What a case saw, and what that is worth.
type Verdict = (Outcome, String);

/// A pass for `Ok`, and `severity` for `Err`.
fn judge(severity: Outcome, result: Result<impl Into<String>, impl ToString>) -> Verdict {
    result.map_or_else(
        |seen| (severity, seen.to_string()),
        |seen| (Outcome::Pass, seen.into()),
    )
}

impl Report {
    /// Returns whether later cases can go on.
    fn record(&mut self, name: &'static str, why: &'static str, (result, seen): Verdict) -> bool {
        self.cases.push(Case {
            name,
            result,
            seen: printable(&seen),
            why,
        });
        result != Outcome::Fail
    }
}

pub async fn run(root: &Root, command: Vec<String>, patience: Duration) -> anyhow::Result<Report> {
    let mut stage = Stage::set(root, command, patience.min(Duration::from_secs(3600)))?;
    let mut report = Report::default();
    // A plugin that the kubelet would not take has nothing to recover to.
    if let Some(contact) = registration::run(&mut stage, &mut report).await? {
        recovery::run(&mut stage, contact, &mut report).await?;
    }
    report.output = stage.last_words;
    Ok(report)
}
