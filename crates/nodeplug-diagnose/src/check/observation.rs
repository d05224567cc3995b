//! What a case is written with.

use std::fmt::Display;

use super::report::Verdict;

/// The part of a case that is known before it runs.
#[derive(Debug, Clone, Copy)]
pub(super) struct Definition {
    pub(super) name: &'static str,
    pub(super) why: &'static str,
}

/// The part of a case that comes from running it.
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

    /// Says that no other case runs if this is a failure. To allow that would pass an untested plugin.
    pub(super) fn needed_by_the_rest(mut self) -> Self {
        self.ends_check = self.verdict == Verdict::Fail;
        self
    }

    /// Says that it holds only for some kubelets.
    pub(super) fn on_kubelets(mut self, versions: &'static str) -> Self {
        self.kubelets = Some(versions);
        self
    }

    /// The first of those with the worst verdict.
    pub(super) fn worst(observations: impl IntoIterator<Item = Self>) -> Option<Self> {
        observations
            .into_iter()
            .min_by_key(|one| match one.verdict {
                Verdict::Fail => 0,
                Verdict::Warn => 1,
                Verdict::Skip => 2,
                Verdict::Pass => 3,
            })
    }
}
