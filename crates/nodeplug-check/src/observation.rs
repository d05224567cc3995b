//! The types used to define a case and to report its result.

use std::fmt::Display;

use super::report::Verdict;

/// A case's name, and the explanation of why it matters.
#[derive(Debug, Clone, Copy)]
pub(super) struct Definition {
    pub(super) name: &'static str,
    pub(super) why: &'static str,
}

/// The result of running a case.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Observation {
    pub(super) verdict: Verdict,
    pub(super) seen: String,
    pub(super) kubelets: Option<&'static str>,
    pub(super) ends_check: bool,
}

impl Observation {
    pub(super) fn new(verdict: Verdict, seen: impl Display) -> Self {
        Self {
            verdict,
            seen: seen.to_string(),
            kubelets: None,
            ends_check: false,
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

    /// Marks a failure as one after which no other case runs. `--allow` does not apply to such a
    /// failure, because an untested plugin would then pass.
    pub(super) fn fatal_on_failure(mut self) -> Self {
        self.ends_check = self.verdict == Verdict::Fail;
        self
    }

    /// Limits the verdict to the given kubelet versions.
    pub(super) fn on_kubelets(mut self, versions: &'static str) -> Self {
        self.kubelets = Some(versions);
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
