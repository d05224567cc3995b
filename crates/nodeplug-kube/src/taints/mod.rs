//! Lifts each node's start-up taints once its drivers are registered.
//!
//! This is for nodeplug's own crates, and is not a stable API.
//!
//! | Module | Job |
//! | --- | --- |
//! | `objects` | The few fields of a Node and of a CSINode that matter |
//! | `rules` | Which taint waits for what, and whether that is there |
//! | `removal` | The patch and the Events for one node |
//! | `plan` | Which node to try next. It has no I/O and no clock |
//! | `task` | Feeds the plan from two watches, and makes its requests |
//!
//! What the watches show may be old, so it decides only when to try. A try reads the CSINode
//! afresh, and its patch has the API server test all that was assumed of the Node.

mod listing;
mod objects;
mod plan;
mod removal;
mod rules;
mod status;
mod task;
#[cfg(test)]
mod tests;

pub use rules::{InvalidRule, Rule};
pub use status::{Counts, Status};
pub use task::Untainter;
