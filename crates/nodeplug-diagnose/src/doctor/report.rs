//! What `doctor` has found. Codes and JSON keys may be added, but never removed.

use std::fmt::Display;

use nodeplug_wire::text::printable;
use serde::Serialize;

/// What an examination found, and what it could not look at.
///
/// It serializes to the JSON of `nodeplug doctor`. Text that came from a plugin is escaped, so it
/// is safe to print.
///
/// ```
/// use nodeplug_diagnose::doctor::Report;
///
/// fn is_all_clear(report: &Report) -> bool {
///     report.findings().is_empty() && report.skipped().is_empty()
/// }
/// ```
#[derive(Debug, Clone, Default, Serialize)]
pub struct Report {
    root: Option<String>,
    node: Option<String>,
    #[serde(rename = "nodes", skip_serializing_if = "Option::is_none")]
    node_count: Option<usize>,
    healthy: Vec<Healthy>,
    findings: Vec<Finding>,
    skipped: Vec<Skipped>,
    #[serde(skip)]
    missed_sockets: bool,
}

impl Report {
    /// The kubelet's root, if a node was examined.
    pub fn root(&self) -> Option<&str> {
        self.root.as_deref()
    }

    /// The node's name, if a node was examined and its name is known.
    pub fn node(&self) -> Option<&str> {
        self.node.as_deref()
    }

    /// The number of nodes, if a cluster was examined.
    pub fn node_count(&self) -> Option<usize> {
        self.node_count
    }

    /// The plugins in which nothing was found wrong, by type and name.
    pub fn healthy(&self) -> &[Healthy] {
        &self.healthy
    }

    /// What is wrong: errors first, and then by code and subject.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// What could not be looked at.
    pub fn skipped(&self) -> &[Skipped] {
        &self.skipped
    }

    /// Whether any finding is an [error](Severity::Error).
    pub fn has_errors(&self) -> bool {
        self.findings
            .iter()
            .any(|finding| finding.severity == Severity::Error)
    }

    /// Whether sockets went unexamined, for lack of permission or of time. A report with no
    /// findings then does not show that the plugins are well.
    pub fn missed_sockets(&self) -> bool {
        self.missed_sockets
    }
}

/// The methods with which checks write a report.
impl Report {
    pub(super) fn of_node(root: impl Display, name: Option<String>) -> Self {
        Self {
            root: Some(root.to_string()),
            node: name,
            ..Self::default()
        }
    }

    pub(super) fn of_cluster(node_count: usize) -> Self {
        Self {
            node_count: Some(node_count),
            ..Self::default()
        }
    }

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
            subject: escaped(subject),
            message: escaped(message),
            fix: escaped(fix),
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
            subject: escaped(subject),
            reason: escaped(reason),
        });
    }

    /// Skips sockets behind which there may be plugins that the report does not know of.
    pub(super) fn miss_sockets(&mut self, subject: impl Display, reason: impl Display) {
        self.skip(subject, reason);
        self.missed_sockets = true;
    }

    pub(super) fn add_healthy(&mut self, plugin_type: &str, name: &str, path: impl Display) {
        self.healthy.push(Healthy {
            plugin_type: escaped(plugin_type),
            name: escaped(name),
            path: escaped(path),
        });
    }

    /// Whether nothing has been found or skipped.
    pub(super) fn is_clean(&self) -> bool {
        self.findings.is_empty() && self.skipped.is_empty()
    }

    /// Takes in what a check that ran on its own has written.
    pub(super) fn merge(&mut self, other: Self) {
        self.healthy.extend(other.healthy);
        self.findings.extend(other.findings);
        self.skipped.extend(other.skipped);
        self.missed_sockets |= other.missed_sockets;
    }

    pub(super) fn sort(&mut self) {
        self.findings.sort_by_cached_key(|finding| {
            (finding.severity, finding.code, finding.subject.clone())
        });
        self.healthy
            .sort_by_cached_key(|plugin| (plugin.plugin_type.clone(), plugin.name.clone()));
    }

    /// Each finding as `code subject`.
    #[cfg(test)]
    pub(super) fn summary(&self) -> Vec<String> {
        self.findings
            .iter()
            .map(|finding| format!("{} {}", finding.code, finding.subject))
            .collect()
    }
}

fn escaped(text: impl Display) -> String {
    printable(&text.to_string())
}

/// How much a [`Finding`] matters.
///
/// ```
/// use nodeplug_diagnose::doctor::{Finding, Severity};
///
/// fn should_alert(finding: &Finding) -> bool {
///     finding.severity() == Severity::Error
/// }
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Severity {
    /// A plugin, or a pod that needs one, does not work.
    Error,
    /// It may be intended, or do no harm yet.
    Warning,
}

/// One thing that is wrong, and what to do about it.
///
/// ```
/// use nodeplug_diagnose::doctor::Finding;
///
/// fn print(finding: &Finding) {
///     println!("{} at {}: {}", finding.code(), finding.subject(), finding.message());
///     println!("{}", finding.fix());
/// }
/// ```
#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    code: &'static str,
    severity: Severity,
    subject: String,
    message: String,
    fix: String,
}

impl Finding {
    /// The stable name of this kind of finding, such as `stale-socket`.
    pub fn code(&self) -> &str {
        self.code
    }

    /// How much it matters.
    pub fn severity(&self) -> Severity {
        self.severity
    }

    /// What it is about: a path, or the name of a plugin, a node or a setting.
    pub fn subject(&self) -> &str {
        &self.subject
    }

    /// What was seen. The wording is for people, and may change.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// What to do about it.
    pub fn fix(&self) -> &str {
        &self.fix
    }
}

/// Something that could not be looked at.
///
/// ```
/// use nodeplug_diagnose::doctor::Skipped;
///
/// fn print(skipped: &Skipped) {
///     println!("skipped {}: {}", skipped.subject(), skipped.reason());
/// }
/// ```
#[derive(Debug, Clone, Serialize)]
pub struct Skipped {
    subject: String,
    reason: String,
}

impl Skipped {
    /// What was not looked at: a path, or words such as "the cluster".
    pub fn subject(&self) -> &str {
        &self.subject
    }

    /// What was in the way.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

/// A plugin that has passed every check that was run on it.
///
/// ```
/// use nodeplug_diagnose::doctor::Healthy;
///
/// fn is_our_driver(plugin: &Healthy) -> bool {
///     plugin.plugin_type() == "CSIPlugin" && plugin.name() == "disk.example.com"
/// }
/// ```
#[derive(Debug, Clone, Serialize)]
pub struct Healthy {
    #[serde(rename = "type")]
    plugin_type: String,
    name: String,
    path: String,
}

impl Healthy {
    /// Its type, such as `CSIPlugin`.
    pub fn plugin_type(&self) -> &str {
        &self.plugin_type
    }

    /// Its name. A device plugin that registers through `kubelet.sock` has its socket's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its socket, or a Flexvolume driver's directory, as the node sees it.
    pub fn path(&self) -> &str {
        &self.path
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn findings_are_sorted_by_severity_then_code_then_subject() {
        let mut report = Report::default();
        report.warning("a", "1", "", "");
        report.error("c", "1", "", "");
        report.error("b", "2", "", "");
        report.error("b", "1", "", "");
        report.sort();
        assert_eq!(report.summary(), ["b 1", "b 2", "c 1", "a 1"]);
    }

    #[test]
    fn a_plugins_text_is_escaped() {
        let mut report = Report::default();
        report.error("a", "\x1b[2J", "two\nlines", "");
        assert_eq!(report.findings()[0].subject(), r"\u{1b}[2J");
        assert_eq!(report.findings()[0].message(), r"two\nlines");
    }

    #[test]
    fn missed_sockets_survive_a_merge() {
        let mut part = Report::default();
        part.miss_sockets("a.sock", "forbidden");

        let mut whole = Report::default();
        whole.merge(part);
        whole.merge(Report::default());
        assert!(whole.missed_sockets());
    }
}
