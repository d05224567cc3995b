//! Removes each node's startup taints once its drivers are registered. A startup taint keeps pods
//! off a new node until the node's CSI drivers or devices are ready.
//!
//! | Module | Job |
//! | --- | --- |
//! | `cached` | The few fields of each Node and CSINode that stay in memory |
//! | `rules` | Maps each taint to its requirements, and checks them |
//! | `removal` | Builds the patch and the Events for one node |
//! | `plan` | The state machine that decides which node to process next, without I/O or a clock |
//! | `task` | Feeds Node and CSINode events to the state machine, and sends the API requests |
//!
//! The watch caches may be stale, so they only determine when to attempt a removal. Each attempt
//! reads the CSINode again. Its JSON patch has a `test` operation for every assumption about the
//! Node, so the API server rejects the patch if one of them no longer holds.

mod cached;
mod plan;
mod removal;
mod rules;
mod status;
mod task;
#[cfg(test)]
mod tests;

pub use rules::{ParseRuleError, Rule};
pub use status::{Counts, Status};
pub use task::Untainter;
