//! The report of `doctor`. Finding codes and JSON keys may be added, but never removed.

mod chains;
mod entries;
mod finding;
mod fix;
mod link;
mod merge;
mod stall;

use std::cmp::Reverse;
use std::fmt::Display;
use std::path::Path;

use serde::Serialize;

use finding::escape;

pub use entries::{Healthy, Skipped, Unconfirmed};
pub use finding::{Finding, Severity};
pub use fix::Fix;
pub use link::{Link, LinkState};
pub use stall::Stall;
pub(crate) use stall::format_age;

/// The type that is reported for a plugin when only its pod is known.
pub(crate) const UNKNOWN_TYPE: &str = "unknown";

/// What an examination found, and what it could not check.
///
/// It serializes to the JSON of `nodeplug doctor`. Text that came from a plugin is escaped, so it
/// is safe to print.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Report {
    /// The kubelet's root directory, if facts were collected on a node.
    pub root: Option<String>,
    /// The path of `root` on the node, if the kubelet sees it under another path.
    #[serde(rename = "rootOnHost", skip_serializing_if = "Option::is_none")]
    pub root_on_host: Option<String>,
    /// Whether `root` belongs to `nodeplug run`, and not to a kubelet.
    #[serde(skip)]
    pub is_nodeplug_root: bool,
    /// The node's name, if a node was examined and its name is known.
    pub node: Option<String>,
    /// The pod as `namespace/name`, if a pod was examined.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    /// What was examined, if that was a namespace, a cluster, a claim, a volume or a workload.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub title: Option<String>,
    /// The number of nodes, if a cluster was examined.
    #[serde(rename = "nodes", skip_serializing_if = "Option::is_none")]
    pub node_count: Option<usize>,
    /// The dependencies of a pod or a node. Each dependency, such as a volume, has a chain of
    /// links, with one link for each step that was checked. The links of each chain are adjacent
    /// and in order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub chain: Vec<Link>,
    /// The plugins that work and that the kubelet has registered, sorted by type and name.
    pub healthy: Vec<Healthy>,
    /// The plugins that seem to work, but whose registration could not be confirmed.
    pub unconfirmed: Vec<Unconfirmed>,
    /// The problems. Errors come before warnings, and a problem that affects more objects comes
    /// first. Otherwise they are sorted by code and subject.
    pub findings: Vec<Finding>,
    /// The checks that could not be run.
    pub skipped: Vec<Skipped>,
    /// Whether some sockets were not examined, for lack of permission or time. In that case a
    /// report with no findings does not prove that the plugins are healthy.
    #[serde(rename = "missedSockets", skip_serializing_if = "std::ops::Not::not")]
    pub missed_sockets: bool,
    #[serde(skip)]
    has_skipped_required_check: bool,
    /// Whether a step is still within the time that it normally takes.
    #[serde(skip)]
    pub(super) has_step_in_progress: bool,
}

impl Report {
    /// Whether any finding is an [error](Severity::Error).
    pub fn has_errors(&self) -> bool {
        self.findings.iter().any(Finding::is_error)
    }

    /// Whether the diagnosis is incomplete: sockets were not examined, a required object could not
    /// be read, or a step that a pod or a node depends on is still in progress.
    pub fn is_inconclusive(&self) -> bool {
        self.missed_sockets || self.has_skipped_required_check || self.has_step_in_progress
    }
}

/// The methods that rules use to write a report. Each method escapes its input.
impl Report {
    pub(super) fn set_pod(&mut self, pod: &str) {
        self.pod = Some(escape(pod));
    }

    pub(super) fn set_title(&mut self, title: &str) {
        self.title = Some(escape(title));
    }

    pub(super) fn set_node(&mut self, name: &str) {
        self.node = Some(escape(name));
    }

    pub(super) fn set_root(&mut self, root: &Path, root_on_host: &Path) {
        self.root = Some(escape(root.display()));
        self.root_on_host = (root_on_host != root).then(|| escape(root_on_host.display()));
    }

    pub(super) fn add(&mut self, finding: Finding) {
        self.findings.push(finding);
    }

    pub(super) fn add_error(
        &mut self,
        code: &'static str,
        subject: impl Display,
        message: impl Display,
        fix: impl Into<Fix>,
    ) {
        self.add(Finding::error(code, subject, message, fix));
    }

    pub(super) fn add_warning(
        &mut self,
        code: &'static str,
        subject: impl Display,
        message: impl Display,
        fix: impl Into<Fix>,
    ) {
        self.add(Finding::warning(code, subject, message, fix));
    }

    pub(super) fn skip(&mut self, subject: impl Display, reason: impl Display) {
        self.skipped.push(Skipped {
            subject: escape(subject),
            reason: escape(reason),
            plugin: None,
        });
    }

    /// Records a skipped check that concerns only this plugin.
    pub(super) fn skip_for_plugin(&mut self, plugin: &str, subject: impl Display, reason: &str) {
        self.skipped.push(Skipped {
            subject: escape(subject),
            reason: escape(reason),
            plugin: Some(escape(plugin)),
        });
    }

    /// Records that sockets were skipped, so the node may have plugins that the report does not
    /// list.
    pub(super) fn record_missed_sockets(&mut self, subject: impl Display, reason: impl Display) {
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
            reason: escape(reason),
        });
    }

    /// Attributes every finding so far to this plugin.
    pub(super) fn attribute_findings_to(&mut self, plugin: &str) {
        for finding in std::mem::take(&mut self.findings) {
            self.add(finding.with_plugin(plugin));
        }
    }

    /// Whether the report has an error about this plugin.
    pub(super) fn has_error_for(&self, plugin: &str) -> bool {
        let mut findings = self.findings.iter();
        findings.any(|finding| finding.is_error() && finding.plugin.as_deref() == Some(plugin))
    }

    /// Whether nothing has been found or skipped.
    pub(super) fn is_clean(&self) -> bool {
        self.findings.is_empty() && self.skipped.is_empty()
    }

    /// Merges a report that was written by a separately run rule.
    pub(super) fn merge(&mut self, other: Self) {
        self.chain.extend(other.chain);
        self.healthy.extend(other.healthy);
        self.unconfirmed.extend(other.unconfirmed);
        self.findings.extend(other.findings);
        self.skipped.extend(other.skipped);
        self.missed_sockets |= other.missed_sockets;
        self.has_skipped_required_check |= other.has_skipped_required_check;
        self.has_step_in_progress |= other.has_step_in_progress;
    }

    pub(super) fn sort(&mut self) {
        self.findings.sort_by_cached_key(|finding| {
            (
                !finding.is_error(),
                Reverse(finding.affects.len()),
                finding.code,
                finding.subject.clone(),
            )
        });
        let key = |plugin: &Healthy| (plugin.plugin_type.clone(), plugin.name.clone());
        self.healthy.sort_by_cached_key(key);
        self.unconfirmed
            .sort_by_cached_key(|entry| key(&entry.plugin));
    }

    /// Returns each finding as `code subject`.
    #[cfg(test)]
    pub(super) fn finding_summaries(&self) -> Vec<String> {
        self.findings
            .iter()
            .map(|finding| format!("{} {}", finding.code, finding.subject))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn findings_are_sorted_by_severity_then_code_then_subject() {
        let mut report = Report::default();
        report.add_warning("a", "1", "", "");
        report.add_error("c", "1", "", "");
        report.add_error("b", "2", "", "");
        report.add_error("b", "1", "", "");
        report.sort();
        assert_eq!(report.finding_summaries(), ["b 1", "b 2", "c 1", "a 1"]);
    }

    #[test]
    fn a_plugins_text_is_escaped() {
        let mut report = Report::default();
        report.add_error("a", "\x1b[2J", "two\nlines", "");
        assert_eq!(report.findings[0].subject, r"\u{1b}[2J");
        assert_eq!(report.findings[0].message, r"two\nlines");
    }

    #[test]
    fn missed_sockets_survive_a_merge() {
        let mut part = Report::default();
        part.record_missed_sockets("a.sock", "forbidden");

        let mut whole = Report::default();
        whole.merge(part);
        whole.merge(Report::default());
        assert!(whole.missed_sockets);
    }
}
