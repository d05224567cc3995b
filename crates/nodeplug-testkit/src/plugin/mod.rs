//! A plugin that does as its script says, and records what it is told.
//!
//! It does not use the SDK, so that it can break the rules which the SDK keeps.

mod csi;
mod fake;
mod script;
mod services;
pub mod storage;

pub use fake::Fake;
pub use script::Script;
