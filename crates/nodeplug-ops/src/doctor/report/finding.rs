//! A finding: one problem that `doctor` reports.

use std::fmt::Display;

use nodeplug_util::secrets::redact_labelled;
use nodeplug_util::text::printable;
use serde::Serialize;

use super::{Fix, Stall};

/// Limits on the evidence of one finding, so that a plugin's log cannot flood the report.
const MAX_QUOTED_LINES: usize = 8;
const MAX_QUOTED_CHARS: usize = 1500;
const MAX_LOG_LINE_CHARS: usize = 400;

/// How serious a [`Finding`] is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// A plugin, or a pod that needs one, does not work.
    Error,
    /// The condition may be intentional, or may not cause harm yet.
    Warning,
}

/// One problem, and how to fix it.
#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    /// The stable name of this kind of finding, such as `stale-socket`.
    pub code: &'static str,
    /// How serious the finding is.
    pub severity: Severity,
    /// What the finding is about: a path, or the name of a plugin, a pod, a node or a setting.
    pub subject: String,
    /// A description of the problem. The wording is for people, and may change.
    pub message: String,
    /// How to fix the problem.
    #[serde(flatten)]
    pub fix: Fix,
    /// The stage in which a pod, a claim or a volume is stuck.
    #[serde(flatten)]
    pub stall: Option<Stall>,
    /// The log lines or event messages that show the problem. They come from other programs, so
    /// they are escaped and truncated.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub evidence: Vec<String>,
    /// The name of the affected driver or resource, if it is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plugin: Option<String>,
    /// In a report on several objects, those that have this problem, such as `pod shop/web`. The
    /// message describes the first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub affects: Vec<String>,
    /// In a cluster report, the nodes that share this cause. The message describes the first node.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
    /// In a cluster report, the code of another finding that explains this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<&'static str>,
    /// Whether this finding is part of a cluster report and concerns a single node. `subject` is
    /// then the node's name.
    #[serde(skip)]
    pub is_about_one_node: bool,
    /// Distinguishes different causes that share a code, when nodes are grouped by cause.
    #[serde(skip)]
    group_key: String,
}

/// The methods that rules use to build a finding. Each method escapes its input.
impl Finding {
    pub(crate) fn new(
        severity: Severity,
        code: &'static str,
        subject: impl Display,
        message: impl Display,
        fix: impl Into<Fix>,
    ) -> Self {
        Self {
            code,
            severity,
            subject: escape(subject),
            message: escape(message),
            fix: fix.into(),
            stall: None,
            evidence: Vec::new(),
            plugin: None,
            affects: Vec::new(),
            nodes: Vec::new(),
            cause: None,
            is_about_one_node: false,
            group_key: String::new(),
        }
    }

    pub(crate) fn error(
        code: &'static str,
        subject: impl Display,
        message: impl Display,
        fix: impl Into<Fix>,
    ) -> Self {
        Self::new(Severity::Error, code, subject, message, fix)
    }

    /// Creates a finding whose severity is [`Severity::Warning`].
    pub fn warning(
        code: &'static str,
        subject: impl Display,
        message: impl Display,
        fix: impl Into<Fix>,
    ) -> Self {
        Self::new(Severity::Warning, code, subject, message, fix)
    }

    pub(crate) fn with_command(mut self, command: String) -> Self {
        self.fix.set_command(command);
        self
    }

    /// Appends a clause that starts with "because" to the message.
    pub(crate) fn with_cause_text(mut self, cause: &str) -> Self {
        self.message += &escape(format!(", because {cause}"));
        self
    }

    pub(crate) fn with_stall(mut self, stall: Stall) -> Self {
        self.stall = Some(stall);
        self
    }

    pub(crate) fn with_severity(mut self, severity: Severity) -> Self {
        self.severity = severity;
        self
    }

    pub(crate) fn with_evidence(
        mut self,
        lines: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Self {
        for line in lines {
            self.add_evidence(line);
        }
        self
    }

    /// Adds lines of a log as evidence. They are cut shorter than an event is.
    pub(crate) fn with_log(self, lines: Vec<&str>) -> Self {
        self.with_evidence(
            lines
                .into_iter()
                .map(|line| truncate_middle(&redact_labelled(line), MAX_LOG_LINE_CHARS)),
        )
    }

    pub(super) fn add_evidence(&mut self, line: impl AsRef<str>) {
        let line = redact_labelled(line.as_ref().trim()).replace(['\t', '\n'], " ");
        let line = truncate_middle(&line, MAX_QUOTED_CHARS);
        // Escape each character alone, because `printable` would cut off the end of a long text.
        let line = String::from_iter(line.chars().map(|c| printable(c.encode_utf8(&mut [0; 4]))));
        // Escaping can make the line too long again.
        let line = truncate_middle(&line, MAX_QUOTED_CHARS);
        if !line.is_empty() && self.evidence.len() < MAX_QUOTED_LINES {
            self.evidence.push(line);
        }
    }

    pub(crate) fn with_group_key(mut self, variant: &str) -> Self {
        variant.clone_into(&mut self.group_key);
        self
    }

    /// Returns the code followed by the group key. It is equal for all nodes that have the same
    /// problem.
    pub(crate) fn full_group_key(&self) -> String {
        format!("{} {}", self.code, self.group_key)
    }

    pub(crate) fn add_affected(&mut self, objects: impl IntoIterator<Item = impl Display>) {
        self.affects.extend(objects.into_iter().map(escape));
    }

    pub(crate) fn with_nodes(mut self, nodes: impl IntoIterator<Item = impl Display>) -> Self {
        self.nodes = nodes.into_iter().map(escape).collect();
        self
    }

    /// Whether the severity is [`Severity::Error`].
    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }

    /// Whether this finding reports that a single node of a cluster is missing a driver.
    pub(crate) fn is_missing_driver(&self) -> bool {
        let codes = [
            "missing-from-csinode",
            "missing-unlike-peers",
            "migrated-without-driver",
        ];
        self.is_about_one_node && codes.contains(&self.code)
    }

    pub(crate) fn with_plugin(mut self, plugin: &str) -> Self {
        self.plugin = Some(escape(plugin));
        self
    }
}

/// Removes the middle of a long line. The end is kept, because an error chain ends with its cause.
fn truncate_middle(line: &str, max_chars: usize) -> String {
    let head_end = line.char_indices().nth(max_chars / 2);
    let tail_start = line.char_indices().nth_back(max_chars / 2 - 1);
    match (head_end, tail_start) {
        (Some((head_end, _)), Some((tail_start, _))) if head_end < tail_start => {
            format!("{}…{}", &line[..head_end], &line[tail_start..])
        }
        _ => line.to_owned(),
    }
}

pub(super) fn escape(text: impl Display) -> String {
    printable(&text.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finding() -> Finding {
        Finding::error("a", "b", "c", "Run:")
    }

    #[test]
    fn evidence_is_escaped_and_bounded() {
        let line = format!("\x1b[2J{}: the cause", "é".repeat(5000));
        let finding = finding().with_evidence(vec![line; 100]);

        assert_eq!(finding.evidence.len(), MAX_QUOTED_LINES);
        let quoted = &finding.evidence[0];
        assert!(quoted.starts_with(r"\u{1b}[2Jé"));
        assert!(quoted.ends_with("é: the cause"));
        assert_eq!(quoted.chars().count(), MAX_QUOTED_CHARS + 1);
    }
}
