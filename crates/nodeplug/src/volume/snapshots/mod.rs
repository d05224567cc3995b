//! Crash-safe snapshots of volumes.
//!
//! A snapshot has a record, as a volume does, and the same rules apply. The record is on disk before
//! `CreateSnapshot` is sent, and the call is repeated under the same name until the driver returns a
//! ready snapshot or a final error. A snapshot whose handle is unknown is removed by repeating that
//! call first, since nothing else returns the handle.
//!
//! `api` has the manager's methods, and `requests` changes a record for each of them. `calls` makes
//! the call that a record is waiting for, and `background` repeats that until no work is left.

mod api;
mod background;
mod calls;
mod record;
mod requests;
mod status;
mod store;

pub use api::SnapshotRequest;
pub(super) use background::run;
pub use status::{SnapshotState, SnapshotStatus};
pub(super) use store::Snapshots;
