//! Follows the dependencies of a pod or a node, link by link, up to the first broken link.
//!
//! Each function of a chain evaluates a [`NodeContext`], checks some links, and adds those that are
//! OK to the [`Chain`]. At a link that is broken or unknown, the function returns a [`Stop`], so
//! that `?` ends the chain.
//!
//! ```text
//! pod ─┬─ readiness, taints
//!      ├─ volume ─ claim ─ csidriver ─ csi ─ PLUGIN ─ csinode ─ attachment ─ mount
//!      ├─ device ─ PLUGIN ─ allocatable
//!      └─ dra ─ PLUGIN
//!
//! PLUGIN = placement ─ driver_pod ─ directories ─ endpoint ─ registration
//! ```
//!
//! `node` runs the same checks for every plugin that a node has or should have.

use std::fmt::Display;

use crate::doctor::facts::{Read, ReadFailure};
use crate::doctor::report::{Finding, LinkState, Report};

/// The links of one dependency, such as one volume.
pub(crate) struct Chain<'r> {
    pub(crate) report: &'r mut Report,
    of: String,
}

/// The reason why a chain ended early.
pub(crate) enum Stop {
    Broken {
        link: &'static str,
        finding: Box<Finding>,
    },
    /// The state of a link could not be determined. This is already recorded in the report.
    Unknown,
}

pub(crate) type Outcome<T = ()> = Result<T, Stop>;

pub(crate) fn broken<T>(link: &'static str, finding: Finding) -> Outcome<T> {
    let finding = Box::new(finding);
    Err(Stop::Broken { link, finding })
}

/// Ends the chain at `link` if its rule has produced a finding.
pub(crate) fn broken_if(link: &'static str, finding: Option<Finding>) -> Outcome {
    finding.map_or(Ok(()), |finding| broken(link, finding))
}

/// Runs `links` as the chain of the dependency `of`. Returns whether a link was broken.
pub(crate) fn follow(
    report: &mut Report,
    of: impl Display,
    links: impl FnOnce(&mut Chain<'_>) -> Outcome,
) -> bool {
    let of = of.to_string();
    let mut chain = Chain { report, of };
    let Err(Stop::Broken { link, finding }) = links(&mut chain) else {
        return false;
    };
    chain.add(link, LinkState::Broken, finding.code);
    chain.report.add_once(*finding);
    true
}

impl Chain<'_> {
    pub(crate) fn add(&mut self, link: &str, state: LinkState, text: impl Display) {
        self.report.add_link(&self.of, link, state, text);
    }

    pub(crate) fn ok(&mut self, link: &str, text: impl Display) {
        self.add(link, LinkState::Ok, text);
    }

    /// Ends the chain at a link whose outcome is not known yet, and marks the report as
    /// inconclusive.
    pub(crate) fn inconclusive<T>(&mut self, link: &str, text: impl Display) -> Outcome<T> {
        self.add(link, LinkState::Unknown, &text);
        self.report.skip_required(&self.of, text);
        Err(Stop::Unknown)
    }

    /// Returns a fact that is required to check `link`. If the fact could not be read, ends the
    /// chain as inconclusive.
    pub(crate) fn require<'a, T>(&mut self, link: &str, read: &'a Read<T>) -> Outcome<&'a T> {
        read.as_ref().map_err(|ReadFailure { what, reason }| {
            self.add(link, LinkState::Unknown, format!("cannot read {what}"));
            self.report.skip_required(what, reason);
            Stop::Unknown
        })
    }

    /// Returns a fact that only adds evidence. If the fact could not be read, records it as skipped
    /// and returns `None`.
    pub(crate) fn optional<'a, T>(&mut self, read: &'a Read<T>) -> Option<&'a T> {
        if let Err(ReadFailure { what, reason }) = read {
            self.report.skip_once(what, reason);
        }
        read.as_ref().ok()
    }
}

/// Formats a number of seconds as a rounded age, much as kubectl does.
pub(crate) fn age(seconds: i64) -> String {
    match seconds.max(0) {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h", seconds / 3600),
    }
}
