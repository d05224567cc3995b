//! Follows the dependencies of a pod or a node, link by link, up to the first broken link.
//!
//! These are the remote checks. They evaluate a [`NodeContext`](super::facts::remote::NodeContext),
//! and do no I/O. Each function checks some links and adds those that are OK to the [`Chain`]. At a
//! link that is broken or unknown it returns a [`Stop`], so that `?` ends the chain.
//!
//! ```text
//! pod ─┬─ readiness, taints
//!      ├─ volume ─ claim ─ csidriver ─ csi ─┐             ┌─ paths ─ registration ─ attachment ─ mount
//!      ├─ device ───────────────────────────┼─ placement ─ driver_pod
//!      └─ dra ──────────────────────────────┘
//! ```
//!
//! `node` runs the same checks for every plugin that a node has or should have.

mod attachment;
pub(super) mod candidate;
mod claim;
mod csi;
mod csidriver;
mod device;
mod dra;
mod driver_pod;
mod kubectl;
mod mount;
pub(super) mod node;
mod paths;
mod placement;
pub(super) mod pod;
mod readiness;
mod registration;
mod spelling;
mod taints;
#[cfg(test)]
mod tests;
mod volume;

use std::fmt::Display;

use super::facts::reader::{Read, ReadFailure};
use super::report::{Finding, LinkState, Report};

/// The links of one dependency, such as one volume.
struct Chain<'r> {
    report: &'r mut Report,
    of: String,
}

/// The reason why a chain ended early.
enum Stop {
    Broken {
        link: &'static str,
        finding: Box<Finding>,
    },
    /// The state of a link could not be determined. This is already recorded in the report.
    Unknown,
}

type Outcome<T = ()> = Result<T, Stop>;

fn broken<T>(link: &'static str, finding: Finding) -> Outcome<T> {
    let finding = Box::new(finding);
    Err(Stop::Broken { link, finding })
}

/// Runs `links` as the chain of the dependency `of`. Returns whether a link was broken.
fn follow(
    report: &mut Report,
    of: impl Display,
    links: impl FnOnce(&mut Chain<'_>) -> Outcome,
) -> bool {
    let of = of.to_string();
    let mut chain = Chain { report, of };
    let Err(Stop::Broken { link, finding }) = links(&mut chain) else {
        return false;
    };
    chain.add(link, LinkState::Broken, finding.code());
    chain.report.add_once(*finding);
    true
}

impl Chain<'_> {
    fn add(&mut self, link: &str, state: LinkState, text: impl Display) {
        self.report.add_link(&self.of, link, state, text);
    }

    fn ok(&mut self, link: &str, text: impl Display) {
        self.add(link, LinkState::Sound, text);
    }

    /// Ends the chain at a link whose outcome is not known yet, and marks the report as
    /// inconclusive.
    fn inconclusive<T>(&mut self, link: &str, text: impl Display) -> Outcome<T> {
        self.add(link, LinkState::Unknown, &text);
        self.report.skip_required(&self.of, text);
        Err(Stop::Unknown)
    }

    /// Returns a fact that is required to check `link`. If the fact could not be read, ends the
    /// chain as inconclusive.
    fn require<'a, T>(&mut self, link: &str, read: &'a Read<T>) -> Outcome<&'a T> {
        read.as_ref().map_err(|ReadFailure { what, reason }| {
            self.add(link, LinkState::Unknown, format!("cannot read {what}"));
            self.report.skip_required(what, reason);
            Stop::Unknown
        })
    }

    /// Returns a fact that only adds evidence. If the fact could not be read, records it as skipped
    /// and returns `None`.
    fn optional<'a, T>(&mut self, read: &'a Read<T>) -> Option<&'a T> {
        if let Err(ReadFailure { what, reason }) = read {
            self.report.skip_once(what, reason);
        }
        read.as_ref().ok()
    }
}

/// Formats a number of seconds as a rounded age, much as kubectl does.
fn age(seconds: i64) -> String {
    match seconds.max(0) {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h", seconds / 3600),
    }
}
