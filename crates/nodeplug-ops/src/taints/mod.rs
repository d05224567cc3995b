//! Removes each node's startup taints once its drivers are registered.
//!
//! | Module | Job |
//! | --- | --- |
//! | `cached` | The few fields of each Node and CSINode that stay in memory |
//! | `rules` | Maps each taint to its requirements, and checks them |
//! | `removal` | Builds the patch and the Events for one node |
//! | `plan` | Decides which node to process next, without I/O or a clock |
//! | `task` | Feeds the plan from two watches, and sends its requests |
//!
//! The watch caches may be stale, so they only determine when to attempt a removal. Each attempt
//! reads the CSINode again, and its patch makes the API server test every assumption about the
//! Node.

mod cached;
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
