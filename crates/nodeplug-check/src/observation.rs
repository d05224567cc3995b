//! The types used to define a case and to report its result.

use std::fmt::Display;

use super::report::Verdict;

/// A case's name, and the explanation of why it matters.
#[derive(Debug, Clone, Copy)]
pub(super) struct CaseDefinition {
    pub(super) name: &'static str,
    pub(super) why: &'static str,
}

/// The result of running a case.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Observation {
    pub(super) verdict: Verdict,
    /// A description of what the plugin did, for the report.
    pub(super) seen: String,
    /// The kubelet versions that the verdict applies to. `None` means all versions.
    pub(super) kubelet_versions: Option<&'static str>,
    pub(super) is_fatal: bool,
}

impl Observation {
    pub(super) fn new(verdict: Verdict, seen: impl Display) -> Self {
        Self {
            verdict,
            seen: seen.to_string(),
            kubelet_versions: None,
            is_fatal: false,
        }
    }

    pub(super) fn pass(seen: impl Display) -> Self {
        Self::new(Verdict::Pass, seen)
    }

    pub(super) fn warn(seen: impl Display) -> Self {
        Self::new(Verdict::Warn, seen)
    }

    pub(super) fn fail(seen: impl Display) -> Self {
        Self::new(Verdict::Fail, seen)
    }

    pub(super) fn skip(seen: impl Display) -> Self {
        Self::new(Verdict::Skip, seen)
    }

    /// If the verdict is a failure, marks it as fatal: no further case runs for the plugin.
    /// `--allow` does not apply to a fatal failure, because an untested plugin would then pass.
    pub(super) fn fatal_on_failure(mut self) -> Self {
        self.is_fatal = self.verdict == Verdict::Fail;
        self
    }

    /// Limits the verdict to the given kubelet versions.
    pub(super) fn with_kubelet_versions(mut self, versions: &'static str) -> Self {
        self.kubelet_versions = Some(versions);
        self
    }

    /// Returns the first observation that has the worst verdict.
    pub(super) fn worst(observations: impl IntoIterator<Item = Self>) -> Option<Self> {
        observations
            .into_iter()
            .min_by_key(|observation| match observation.verdict {
                Verdict::Fail => 0,
                Verdict::Warn => 1,
                Verdict::Skip => 2,
                Verdict::Pass => 3,
            })
    }
}
