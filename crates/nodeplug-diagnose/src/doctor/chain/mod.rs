//! Follows what a pod or a node depends on, link by link, as far as the first that is broken.
//!
//! These are the checks from afar. They judge a [`Scene`](super::facts::remote::Scene), and do no
//! I/O. Each function checks some links, writes those that are sound into the [`Chain`], and ends
//! with a [`Stop`] at one that is not, so that `?` goes no further.
//!
//! ```text
//! pod ─┬─ readiness, taints
//!      ├─ volume ─ claim ─ csidriver ─ csi ─┐             ┌─ paths ─ registration ─ attachment ─ mount
//!      ├─ device ───────────────────────────┼─ placement ─ driver_pod
//!      └─ dra ──────────────────────────────┘
//! ```
//!
//! `node` asks the same of every plugin that a node has or should have.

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

use super::facts::reader::{Read, Unread};
use super::report::{Finding, LinkState, Report};

/// The links of one dependency, such as one volume.
struct Chain<'r> {
    report: &'r mut Report,
    of: String,
}

/// Why a chain is not followed to its end.
enum Stop {
    Broken {
        link: &'static str,
        finding: Box<Finding>,
    },
    /// A link cannot be judged, and the report says so.
    Unknown,
}

type Outcome<T = ()> = Result<T, Stop>;

fn broken<T>(link: &'static str, finding: Finding) -> Outcome<T> {
    let finding = Box::new(finding);
    Err(Stop::Broken { link, finding })
}

/// Follows the chain of the dependency `of`. Tells whether a link was broken.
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

    fn sound(&mut self, link: &str, text: impl Display) {
        self.add(link, LinkState::Sound, text);
    }

    /// Ends the chain at a link that may yet turn out either way.
    fn open<T>(&mut self, link: &str, text: impl Display) -> Outcome<T> {
        self.add(link, LinkState::Unknown, &text);
        self.report.leave_open(&self.of, text);
        Err(Stop::Unknown)
    }

    /// Gives what a link cannot be judged without.
    fn need<'a, T>(&mut self, link: &str, read: &'a Read<T>) -> Outcome<&'a T> {
        read.as_ref().map_err(|Unread { what, reason }| {
            self.add(link, LinkState::Unknown, format!("cannot read {what}"));
            self.report.leave_open(what, reason);
            Stop::Unknown
        })
    }

    /// Gives what adds to the evidence, if it could be read.
    fn want<'a, T>(&mut self, read: &'a Read<T>) -> Option<&'a T> {
        if let Err(Unread { what, reason }) = read {
            self.report.skip_once(what, reason);
        }
        read.as_ref().ok()
    }
}

/// A span of seconds, as kubectl prints an age.
fn age(seconds: i64) -> String {
    match seconds.max(0) {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h", seconds / 3600),
    }
}
