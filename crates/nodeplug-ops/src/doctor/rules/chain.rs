//! Checks the dependencies of a pod or a node.
//!
//! A *chain* is the sequence of conditions that one dependency, such as a volume, has to meet. Each
//! condition is a *link*, and checking stops at the first broken link.
//!
//! Each check function evaluates a `NodeContext`, and adds the links that are OK to the
//! [`Chain`]. At a link that is broken or unknown, the function returns a [`ChainError`], so that
//! `?` ends the chain.
//!
//! ```text
//! pod ─┬─ readiness, taints
//!      ├─ volume ─ claim ─ csidriver ─ csi ─ PLUGIN ─ csinode ─ attachment ─ mount ─ usage ─ resize
//!      ├─ device ─ PLUGIN ─ allocatable
//!      ├─ dra ─ PLUGIN
//!      └─ termination, or container, or stuck
//!
//! PLUGIN = placement ─ driver_pod ─ directories ─ endpoint ─ registration
//! ```
//!
//! The `node` module runs the same checks for every plugin that a node has or should have.

use std::fmt::Display;

use crate::doctor::facts::objects::Event;
use crate::doctor::facts::{ReadFailure, ReadResult};
pub(crate) use crate::doctor::report::format_age;
use crate::doctor::report::{Finding, LinkState, Report, Severity};

/// The links of one dependency, such as one volume.
pub(crate) struct Chain<'r> {
    pub(crate) report: &'r mut Report,
    dependency: String,
}

/// The reason why a chain ended early.
pub(crate) enum ChainError {
    Broken {
        link: &'static str,
        finding: Box<Finding>,
    },
    /// The state of a link could not be determined. This is already recorded in the report.
    Unknown,
}

pub(crate) type ChainResult<T = ()> = Result<T, ChainError>;

/// Returns the error that ends the chain at the broken `link`.
pub(crate) fn fail_link<T>(link: &'static str, finding: Finding) -> ChainResult<T> {
    let finding = Box::new(finding);
    Err(ChainError::Broken { link, finding })
}

/// Ends the chain at `link` if its rule has produced a finding.
pub(crate) fn fail_link_if_some(link: &'static str, finding: Option<Finding>) -> ChainResult {
    finding.map_or(Ok(()), |finding| fail_link(link, finding))
}

/// Runs `check_links`, and records the links in `report` as the chain of `dependency`. Returns
/// whether a link was broken.
pub(crate) fn run_chain(
    report: &mut Report,
    dependency: impl Display,
    check_links: impl FnOnce(&mut Chain<'_>) -> ChainResult,
) -> bool {
    let of = dependency.to_string();
    let mut chain = Chain {
        report,
        dependency: of,
    };
    let Err(ChainError::Broken { link, finding }) = check_links(&mut chain) else {
        return false;
    };
    chain.add_link(link, LinkState::Broken, finding.code);
    chain.report.add_once(*finding);
    true
}

impl Chain<'_> {
    pub(crate) fn add_link(&mut self, link: &str, state: LinkState, text: impl Display) {
        self.report.add_link(&self.dependency, link, state, text);
    }

    pub(crate) fn pass_link(&mut self, link: &str, text: impl Display) {
        self.add_link(link, LinkState::Ok, text);
    }

    /// Ends the chain at a link whose outcome is not known yet, and marks the report as
    /// inconclusive.
    pub(crate) fn stop_as_inconclusive<T>(
        &mut self,
        link: &str,
        text: impl Display,
    ) -> ChainResult<T> {
        self.add_link(link, LinkState::Unknown, &text);
        self.report.skip_once(&self.dependency, text);
        self.report.has_step_in_progress = true;
        Err(ChainError::Unknown)
    }

    /// Returns a fact that is required to check `link`. If the fact could not be read, ends the
    /// chain as inconclusive.
    pub(crate) fn require<'a, T>(
        &mut self,
        link: &str,
        read: &'a ReadResult<T>,
    ) -> ChainResult<&'a T> {
        read.as_ref().map_err(|ReadFailure { what, reason }| {
            self.add_link(link, LinkState::Unknown, format!("cannot read {what}"));
            self.report.skip_required(what, reason);
            ChainError::Unknown
        })
    }

    /// Returns an object's events. If they could not be read, records that and returns none.
    pub(crate) fn events<'a>(&mut self, read: &'a ReadResult<Vec<Event>>) -> &'a [Event] {
        self.ok_or_record_skipped(read).map_or(&[], Vec::as_slice)
    }

    /// Adds a warning that does not end the chain.
    pub(crate) fn warn(&mut self, link: &str, finding: Finding) {
        self.add_link(link, LinkState::Broken, finding.code);
        self.report
            .add_once(finding.with_severity(Severity::Warning));
    }

    /// Returns a fact that only adds evidence. If the fact could not be read, records it as skipped
    /// and returns `None`.
    pub(crate) fn ok_or_record_skipped<'a, T>(&mut self, read: &'a ReadResult<T>) -> Option<&'a T> {
        if let Err(ReadFailure { what, reason }) = read {
            self.report.skip_once(what, reason);
        }
        read.as_ref().ok()
    }
}
