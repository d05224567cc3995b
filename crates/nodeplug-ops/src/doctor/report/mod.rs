//! The report of `doctor`. Finding codes and JSON keys may be added, but never removed.

mod entries;
mod finding;
mod from_node;
mod link;
mod remote;

use std::fmt::Display;
use std::path::Path;

use serde::Serialize;

pub use entries::{Healthy, Skipped, Unconfirmed};
use finding::escaped;
pub use finding::{Finding, Severity};
pub(crate) use from_node::NodeReport;
pub use link::{Link, LinkState};

/// The type that is reported for a plugin when only its pod is known.
pub(crate) const UNKNOWN_TYPE: &str = "unknown";

/// What an examination found, and what it could not check.
///
/// It serializes to the JSON of `nodeplug doctor`. Text that came from a plugin is escaped, so it
/// is safe to print.
///
/// ```
/// use nodeplug_ops::doctor::Report;
///
/// fn is_all_clear(report: &Report) -> bool {
///     report.findings().is_empty() && report.skipped().is_empty() && report.unconfirmed().is_empty()
/// }
/// ```
#[derive(Debug, Clone, Serialize)]
pub struct Report {
    root: Option<String>,
    #[serde(rename = "rootOnHost", skip_serializing_if = "Option::is_none")]
    root_on_host: Option<String>,
    node: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pod: Option<String>,
    #[serde(rename = "nodes", skip_serializing_if = "Option::is_none")]
    node_count: Option<usize>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    chain: Vec<Link>,
    healthy: Vec<Healthy>,
    unconfirmed: Vec<Unconfirmed>,
    findings: Vec<Finding>,
    skipped: Vec<Skipped>,
    #[serde(rename = "missedSockets", skip_serializing_if = "std::ops::Not::not")]
    missed_sockets: bool,
    #[serde(skip)]
    skipped_required: bool,
}

impl Report {
    /// Returns the kubelet's root directory, if a node was examined.
    pub fn root(&self) -> Option<&str> {
        self.root.as_deref()
    }

    /// Returns the node's name, if a node was examined and its name is known.
    pub fn node(&self) -> Option<&str> {
        self.node.as_deref()
    }

    /// Returns the pod as `namespace/name`, if a pod was examined.
    pub fn pod(&self) -> Option<&str> {
        self.pod.as_deref()
    }

    /// Returns the dependencies of a pod or a node that was examined through the API server. The
    /// links of each chain are adjacent and in order.
    pub fn chain(&self) -> &[Link] {
        &self.chain
    }

    /// Returns the number of nodes, if a cluster was examined.
    pub fn node_count(&self) -> Option<usize> {
        self.node_count
    }

    /// Returns the plugins that work and that the kubelet has registered, sorted by type and name.
    pub fn healthy(&self) -> &[Healthy] {
        &self.healthy
    }

    /// Returns the plugins that seem to work, but whose registration could not be confirmed.
    pub fn unconfirmed(&self) -> &[Unconfirmed] {
        &self.unconfirmed
    }

    /// Returns the problems that were found. Errors come before warnings, and each group is sorted
    /// by code and subject.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// Returns the checks that could not be run.
    pub fn skipped(&self) -> &[Skipped] {
        &self.skipped
    }

    /// Whether any finding is an [error](Severity::Error).
    pub fn has_errors(&self) -> bool {
        self.findings.iter().any(Finding::is_error)
    }

    /// Whether some sockets were not examined, for lack of permission or time. In that case a
    /// report with no findings does not prove that the plugins are healthy.
    pub(super) fn missed_sockets(&self) -> bool {
        self.missed_sockets
    }

    /// Whether the diagnosis is incomplete: sockets were not examined, a required object could not
    /// be read, or a step is still in progress.
    pub fn is_inconclusive(&self) -> bool {
        self.missed_sockets || self.skipped_required
    }
}

/// The methods that checks use to write a report.
impl Report {
    pub(super) fn empty() -> Self {
        Self {
            root: None,
            root_on_host: None,
            node: None,
            pod: None,
            node_count: None,
            chain: Vec::new(),
            healthy: Vec::new(),
            unconfirmed: Vec::new(),
            findings: Vec::new(),
            skipped: Vec::new(),
            missed_sockets: false,
            skipped_required: false,
        }
    }

    pub(super) fn of_node(root: &Path, root_on_host: &Path, name: Option<&str>) -> Self {
        Self {
            root: Some(escaped(root.display())),
            root_on_host: Some(escaped(root_on_host.display())).filter(|_| root_on_host != root),
            node: name.map(escaped),
            ..Self::empty()
        }
    }

    pub(super) fn of_cluster(node_count: usize) -> Self {
        Self {
            node_count: Some(node_count),
            ..Self::empty()
        }
    }

    pub(super) fn add(&mut self, finding: Finding) {
        self.findings.push(finding);
    }

    pub(super) fn error(
        &mut self,
        code: &'static str,
        subject: impl Display,
        message: impl Display,
        fix: impl Display,
    ) {
        self.add(Finding::error(code, subject, message, fix));
    }

    pub(super) fn warning(
        &mut self,
        code: &'static str,
        subject: impl Display,
        message: impl Display,
        fix: impl Display,
    ) {
        self.add(Finding::warning(code, subject, message, fix));
    }

    pub(super) fn skip(&mut self, subject: impl Display, reason: impl Display) {
        self.skipped.push(Skipped {
            subject: escaped(subject),
            reason: escaped(reason),
        });
    }

    /// Records that sockets were skipped, so the node may have plugins that the report does not
    /// list.
    pub(super) fn miss_sockets(&mut self, subject: impl Display, reason: impl Display) {
        self.skip(subject, reason);
        self.missed_sockets = true;
    }

    pub(super) fn add_healthy(&mut self, plugin_type: &str, name: &str, path: impl Display) {
        self.healthy.push(Healthy::new(plugin_type, name, path));
    }

    pub(super) fn add_unconfirmed(
        &mut self,
        plugin_type: &str,
        name: &str,
        path: impl Display,
        reason: impl Display,
    ) {
        self.unconfirmed.push(Unconfirmed {
            plugin: Healthy::new(plugin_type, name, path),
            reason: escaped(reason),
        });
    }

    /// Attributes every finding so far to this plugin.
    pub(super) fn attribute_to(&mut self, plugin: &str) {
        for finding in std::mem::take(&mut self.findings) {
            self.add(finding.with_plugin(plugin));
        }
    }

    /// Whether the report has an error about this plugin.
    pub(super) fn has_error_for(&self, plugin: &str) -> bool {
        let mut findings = self.findings.iter();
        findings.any(|finding| finding.is_error() && finding.plugin() == Some(plugin))
    }

    /// Whether nothing has been found or skipped.
    pub(super) fn is_clean(&self) -> bool {
        self.findings.is_empty() && self.skipped.is_empty()
    }

    /// Merges a report that was written by a separately run check.
    pub(super) fn merge(&mut self, other: Self) {
        self.chain.extend(other.chain);
        self.healthy.extend(other.healthy);
        self.unconfirmed.extend(other.unconfirmed);
        self.findings.extend(other.findings);
        self.skipped.extend(other.skipped);
        self.missed_sockets |= other.missed_sockets;
        self.skipped_required |= other.skipped_required;
    }

    pub(super) fn sort(&mut self) {
        self.findings.sort_by_cached_key(|finding| {
            let code = finding.code().to_owned();
            (!finding.is_error(), code, finding.subject().to_owned())
        });
        self.healthy
            .sort_by_cached_key(|plugin| (plugin.plugin_type.clone(), plugin.name.clone()));
        self.unconfirmed.sort_by_cached_key(|plugin| {
            (plugin.plugin_type().to_owned(), plugin.name().to_owned())
        });
    }

    /// Returns each finding as `code subject`.
    #[cfg(test)]
    pub(super) fn summary(&self) -> Vec<String> {
        self.findings
            .iter()
            .map(|finding| format!("{} {}", finding.code(), finding.subject()))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn findings_are_sorted_by_severity_then_code_then_subject() {
        let mut report = Report::empty();
        report.warning("a", "1", "", "");
        report.error("c", "1", "", "");
        report.error("b", "2", "", "");
        report.error("b", "1", "", "");
        report.sort();
        assert_eq!(report.summary(), ["b 1", "b 2", "c 1", "a 1"]);
    }

    #[test]
    fn a_plugins_text_is_escaped() {
        let mut report = Report::empty();
        report.error("a", "\x1b[2J", "two\nlines", "");
        assert_eq!(report.findings()[0].subject(), r"\u{1b}[2J");
        assert_eq!(report.findings()[0].message(), r"two\nlines");
    }

    #[test]
    fn missed_sockets_survive_a_merge() {
        let mut part = Report::empty();
        part.miss_sockets("a.sock", "forbidden");

        let mut whole = Report::empty();
        whole.merge(part);
        whole.merge(Report::empty());
        assert!(whole.missed_sockets());
    }
}
