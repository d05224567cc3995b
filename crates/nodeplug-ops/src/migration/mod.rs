//! Analyzes a [`Survey`](crate::survey::Survey) for `nodeplug migration status`. This does no I/O.
//!
//! A [`Report`] says which pods are at risk now, and an [`Upgrade`] says what a later release would
//! break. Both are the command's JSON output, so keys may be added but never removed.

mod report;
mod upgrade;

pub use report::{NodesByState, PluginReport, RemovedPluginReport, Report, Risk, UndrainedVolume};
pub use upgrade::{Breakage, Upgrade};
