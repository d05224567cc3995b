//! Selects which cases run, and which verdicts fail the check.

use std::collections::BTreeSet;

use super::observation::CaseDefinition;
use super::report::Verdict;
use crate::error::FailedStep;

#[derive(Debug, Clone, Default)]
pub(super) struct Selection {
    /// The cases to run. An empty set selects every case.
    pub(super) only: BTreeSet<String>,
    /// The cases passed to `--allow`. They still run, but do not fail the check.
    pub(super) allowed: BTreeSet<String>,
    pub(super) is_strict: bool,
}

impl Selection {
    /// Rejects unknown case names, so that a typo cannot make a CI check pass without testing
    /// anything.
    pub(super) fn validate_names(&self, cases: &[CaseDefinition]) -> Result<(), FailedStep> {
        let known: Vec<_> = cases.iter().map(|case| case.name).collect();
        let mut given = self.only.iter().chain(&self.allowed);
        match given.find(|name| !known.contains(&name.as_str())) {
            Some(name) => Err(FailedStep::UnknownCase {
                name: name.clone(),
                known: known.join(", "),
            }),
            None => Ok(()),
        }
    }

    pub(super) fn includes(&self, case: CaseDefinition) -> bool {
        self.only.is_empty() || self.only.contains(case.name)
    }

    /// Returns whether a verdict fails the check, without taking `allowed` into account.
    pub(super) fn fails_check(&self, case: CaseDefinition, verdict: Verdict) -> bool {
        match verdict {
            Verdict::Pass => false,
            Verdict::Fail => true,
            Verdict::Warn => self.is_strict,
            Verdict::Skip => self.is_strict || self.only.contains(case.name),
        }
    }
}
