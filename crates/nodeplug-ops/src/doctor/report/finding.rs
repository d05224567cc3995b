//! A finding: one problem that `doctor` reports.

use std::borrow::Cow;
use std::fmt::Display;

use nodeplug_util::text::printable;
use serde::Serialize;

/// Limits on the evidence of one finding, so that a plugin's log cannot flood the report.
const MAX_QUOTED_LINES: usize = 8;
const MAX_QUOTED_CHARS: usize = 400;

/// How serious a [`Finding`] is.
///
/// ```
/// use nodeplug_ops::doctor::{Finding, Severity};
///
/// fn should_alert(finding: &Finding) -> bool {
///     finding.severity() == Severity::Error
/// }
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Severity {
    /// A plugin, or a pod that needs one, does not work.
    Error,
    /// The condition may be intentional, or may not cause harm yet.
    Warning,
}

/// One problem, and how to fix it.
///
/// ```
/// use nodeplug_ops::doctor::Finding;
///
/// fn print(finding: &Finding) {
///     println!("{} at {}: {}", finding.code(), finding.subject(), finding.message());
///     println!("{}", finding.fix());
/// }
/// ```
#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    code: Cow<'static, str>,
    severity: Severity,
    subject: String,
    message: String,
    fix: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    command: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    evidence: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    plugin: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    nodes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<String>,
    /// Distinguishes different causes that share a code, when nodes are grouped by cause.
    #[serde(skip)]
    variant: String,
}

impl Finding {
    /// Returns the stable name of this kind of finding, such as `stale-socket`.
    pub fn code(&self) -> &str {
        &self.code
    }

    /// Returns how serious the finding is.
    pub fn severity(&self) -> Severity {
        self.severity
    }

    /// Returns what the finding is about: a path, or the name of a plugin, a node or a setting.
    pub fn subject(&self) -> &str {
        &self.subject
    }

    /// Returns a description of the problem. The wording is for people, and may change.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Returns how to fix the problem: the [advice](Self::advice), followed by the
    /// [command](Self::command).
    pub fn fix(&self) -> &str {
        &self.fix
    }

    /// Returns the fix without its command.
    pub fn advice(&self) -> &str {
        let command = self.command().unwrap_or_default();
        let advice = self.fix.strip_suffix(command).unwrap_or(&self.fix);
        advice.trim_end()
    }

    /// Returns a shell command that carries out the advice. Every name in it is quoted.
    pub fn command(&self) -> Option<&str> {
        self.command.as_deref()
    }

    /// Returns the log lines or event messages that show the problem. They come from other
    /// programs, so they are escaped and truncated.
    pub fn evidence(&self) -> &[String] {
        &self.evidence
    }

    /// Returns the name of the affected driver or resource, if it is known.
    pub fn plugin(&self) -> Option<&str> {
        self.plugin.as_deref()
    }

    /// In a cluster report, returns the nodes that share this cause. The message describes the
    /// first of them.
    pub fn nodes(&self) -> &[String] {
        &self.nodes
    }

    /// In a cluster report, returns the code of another finding that explains this one.
    pub fn cause(&self) -> Option<&str> {
        self.cause.as_deref()
    }
}

/// The methods that checks use to build a finding. Each method escapes its input.
impl Finding {
    pub(crate) fn new(
        severity: Severity,
        code: impl Into<Cow<'static, str>>,
        subject: impl Display,
        message: impl Display,
        advice: impl Display,
    ) -> Self {
        Self {
            code: code.into(),
            severity,
            subject: escaped(subject),
            message: escaped(message),
            fix: escaped(advice),
            command: None,
            evidence: Vec::new(),
            plugin: None,
            nodes: Vec::new(),
            cause: None,
            variant: String::new(),
        }
    }

    pub(crate) fn error(
        code: &'static str,
        subject: impl Display,
        message: impl Display,
        advice: impl Display,
    ) -> Self {
        Self::new(Severity::Error, code, subject, message, advice)
    }

    pub(crate) fn warning(
        code: &'static str,
        subject: impl Display,
        message: impl Display,
        advice: impl Display,
    ) -> Self {
        Self::new(Severity::Warning, code, subject, message, advice)
    }

    pub(crate) fn with_command(mut self, command: String) -> Self {
        // Escaping or truncating a command would change its meaning, so such a command is omitted.
        if printable(&command) == command {
            self.fix = format!("{} {command}", self.advice());
            self.command = Some(command);
        }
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

    pub(super) fn add_evidence(&mut self, line: impl AsRef<str>) {
        let line = line.as_ref().trim().replace('\t', " ");
        let line = printable(&shortened(&line, MAX_QUOTED_CHARS));
        // Escaping can make the line too long again.
        let line = shortened(&line, MAX_QUOTED_CHARS);
        if !line.is_empty() && self.evidence.len() < MAX_QUOTED_LINES {
            self.evidence.push(line);
        }
    }

    pub(crate) fn variant(mut self, variant: &str) -> Self {
        variant.clone_into(&mut self.variant);
        self
    }

    /// Returns a key that is equal for all nodes that have the same problem.
    pub(crate) fn kind(&self) -> String {
        format!("{} {}", self.code, self.variant)
    }

    pub(crate) fn on_nodes(mut self, nodes: impl IntoIterator<Item = impl Display>) -> Self {
        self.nodes = nodes.into_iter().map(escaped).collect();
        self
    }

    pub(crate) fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }

    pub(crate) fn set_severity(&mut self, severity: Severity) {
        self.severity = severity;
    }

    pub(super) fn set_cause(&mut self, code: &str) {
        self.cause = Some(code.to_owned());
    }

    /// Whether this finding reports that a single node of a cluster is missing a driver.
    pub(crate) fn is_missing_driver(&self) -> bool {
        let codes = [
            "missing-from-csinode",
            "missing-unlike-peers",
            "migrated-without-driver",
        ];
        self.nodes.is_empty() && codes.contains(&self.code())
    }

    /// Adds `flags` to each call of `kubectl` or `nodeplug doctor` in the finding's command.
    pub(super) fn add_kubectl_flags(&mut self, flags: &str) {
        let Some(command) = self.command() else {
            return;
        };
        let steps = command.split(" | ").map(|step| {
            let program = ["kubectl", "nodeplug doctor"]
                .into_iter()
                .find(|program| step.starts_with(program));
            match program {
                Some(program) => format!("{program}{flags}{}", &step[program.len()..]),
                None => step.to_owned(),
            }
        });
        let command = Vec::from_iter(steps).join(" | ");
        *self = self.clone().with_command(command);
    }

    pub(crate) fn with_plugin(mut self, plugin: &str) -> Self {
        self.plugin = Some(escaped(plugin));
        self
    }
}

/// Removes the middle of a long line. The end is kept, because an error chain ends with its cause.
fn shortened(line: &str, max_chars: usize) -> String {
    let head_end = line.char_indices().nth(max_chars / 2);
    let tail_start = line.char_indices().nth_back(max_chars / 2 - 1);
    match (head_end, tail_start) {
        (Some((head_end, _)), Some((tail_start, _))) if head_end < tail_start => {
            format!("{}…{}", &line[..head_end], &line[tail_start..])
        }
        _ => line.to_owned(),
    }
}

pub(super) fn escaped(text: impl Display) -> String {
    printable(&text.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finding() -> Finding {
        Finding::error("a", "b", "c", "Run:")
    }

    #[test]
    fn the_fix_is_the_advice_and_then_the_command() {
        let finding = finding().with_command("rm a".into());
        assert_eq!(finding.fix(), "Run: rm a");
        assert_eq!(finding.advice(), "Run:");
    }

    #[test]
    fn an_unprintable_command_is_omitted() {
        assert_eq!(finding().with_command("rm 'a\nb'".into()).command(), None);
    }

    #[test]
    fn flags_are_added_to_every_kubectl_in_a_pipeline() {
        let mut finding = finding().with_command("kubectl get a | sed b | kubectl replace".into());
        finding.add_kubectl_flags(" --context c");
        assert_eq!(
            finding.fix(),
            "Run: kubectl --context c get a | sed b | kubectl --context c replace"
        );
    }

    #[test]
    fn evidence_is_escaped_and_bounded() {
        let line = format!("\x1b[2J{}: the cause", "é".repeat(5000));
        let finding = finding().with_evidence(vec![line; 100]);

        assert_eq!(finding.evidence().len(), MAX_QUOTED_LINES);
        let quoted = &finding.evidence()[0];
        assert!(quoted.starts_with(r"\u{1b}[2Jé"));
        assert!(quoted.ends_with("é: the cause"));
        assert_eq!(quoted.chars().count(), MAX_QUOTED_CHARS + 1);
    }
}
