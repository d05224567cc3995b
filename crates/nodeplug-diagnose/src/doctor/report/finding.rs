//! One thing that is wrong.

use serde::Serialize;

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
    pub(super) code: &'static str,
    pub(super) severity: Severity,
    pub(super) subject: String,
    pub(super) message: String,
    pub(super) fix: String,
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
