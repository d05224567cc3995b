//! What `doctor` prints. Codes and keys may be added, never removed.

use std::collections::HashSet;
use std::fmt::Display;

use nodeplug_wire::text::printable;
use serde::Serialize;

use super::checks::registration::Plugin;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub code: &'static str,
    pub severity: Severity,
    pub subject: String,
    pub message: String,
    pub fix: String,
}

#[derive(Debug, Serialize)]
pub struct Skipped {
    pub subject: String,
    pub reason: String,
}

#[derive(Debug, Serialize)]
pub struct Healthy {
    #[serde(rename = "type")]
    pub kind: String,
    pub name: String,
    pub path: String,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub root: Option<String>,
    pub node: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<usize>,
    pub healthy: Vec<Healthy>,
    pub findings: Vec<Finding>,
    pub skipped: Vec<Skipped>,
    /// A socket in the registry was closed to us.
    #[serde(skip)]
    pub locked_out: bool,
}

fn safe(text: impl Display) -> String {
    printable(&text.to_string())
}

impl Report {
    pub(super) fn add(
        &mut self,
        severity: Severity,
        code: &'static str,
        subject: impl Display,
        message: impl Display,
        fix: impl Display,
    ) {
        self.findings.push(Finding {
            code,
            severity,
            subject: safe(subject),
            message: safe(message),
            fix: safe(fix),
        });
    }

    pub(super) fn error(
        &mut self,
        code: &'static str,
        subject: impl Display,
        message: impl Display,
        fix: impl Display,
    ) {
        self.add(Severity::Error, code, subject, message, fix);
    }

    pub(super) fn warning(
        &mut self,
        code: &'static str,
        subject: impl Display,
        message: impl Display,
        fix: impl Display,
    ) {
        self.add(Severity::Warning, code, subject, message, fix);
    }

    pub(super) fn skip(&mut self, subject: impl Display, reason: impl Display) {
        self.skipped.push(Skipped {
            subject: safe(subject),
            reason: safe(reason),
        });
    }

    pub(super) fn healthy(&mut self, kind: &str, name: &str, path: impl Display) {
        self.healthy.push(Healthy {
            kind: safe(kind),
            name: safe(name),
            path: safe(path),
        });
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.healthy.extend(other.healthy);
        self.findings.extend(other.findings);
        self.skipped.extend(other.skipped);
        self.locked_out |= other.locked_out;
    }

    /// Those that are sound, and that no later finding is about.
    pub(super) fn list_healthy(&mut self, plugins: &[Plugin]) {
        let faulted: HashSet<_> = self
            .findings
            .iter()
            .map(|finding| finding.subject.clone())
            .collect();
        for plugin in plugins
            .iter()
            .filter(|plugin| plugin.is_sound && !faulted.contains(&plugin.info.name))
        {
            self.healthy(
                &plugin.info.r#type,
                &plugin.info.name,
                plugin.socket.display(),
            );
        }
    }

    pub(super) fn sorted(mut self) -> Self {
        self.findings.sort_by(|a, b| {
            (a.severity, a.code, &a.subject).cmp(&(b.severity, b.code, &b.subject))
        });
        self.healthy
            .sort_by(|a, b| (&a.kind, &a.name).cmp(&(&b.kind, &b.name)));
        self
    }

    pub fn exit_status(&self) -> u8 {
        match self
            .findings
            .iter()
            .any(|finding| finding.severity == Severity::Error)
        {
            true => 1,
            false if self.locked_out => 2,
            false => 0,
        }
    }
}
