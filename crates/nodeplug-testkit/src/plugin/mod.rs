//! A fake plugin that follows a script and records the calls that it receives.
//!
//! It does not use the SDK, so that it can break the protocol rules that the SDK enforces.

mod csi;
mod fake;
mod script;
mod services;
pub mod storage;

pub use fake::FakePlugin;
pub use script::Script;
