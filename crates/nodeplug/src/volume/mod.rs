//! Crash-safe management of CSI volumes: create, mount for an owner, unmount and remove.
//!
//! A [`Manager`] calls a driver in the order that CSI requires. It attaches and stages a volume
//! once, publishes it for each owner, and undoes these steps after the last owner has unmounted. An
//! *owner* is the name under which a caller holds a mount. The manager records its intent on disk
//! before each call, so it can finish an operation even after `kill -9`.
//!
//! If somebody else creates and attaches the volume, use [`Manager::mount_on_node`].

// `manager` locks the volume and passes the request to `add`, `mounting`, `teardown` or
// `operations`. The state machine in `machine` decides each step, and `effects` performs it through
// `calls` (a CSI call), `record_store` (a save) or `health` (a check). `retries` finishes
// interrupted work, and `record_watch` detects external changes to the records.
//
// A record can be out of date, so five modules check with the kernel: `reconcile` finds mounts that
// are missing from a record, `health` checks one mount, `monitor` checks all mounts periodically,
// `in_use` finds other mounts of the same files before an unmount, and `leftover_mounts` finds them
// before a deletion.
mod add;
mod calls;
mod description;
mod effects;
mod error;
mod fs_ops;
mod health;
mod identity;
mod in_use;
mod layout;
mod leftover_mounts;
mod locking;
mod machine;
mod manager;
mod monitor;
mod mount_search;
mod mounting;
mod node_expansion;
mod node_request;
mod operations;
mod options;
mod ownership;
mod parameters;
mod reconcile;
mod record;
mod record_store;
mod record_watch;
mod request;
mod retries;
mod reuse;
mod secrets;
mod secrets_file;
mod shared;
mod snapshots;
mod status;
mod table;
mod teardown;
mod template;

pub use description::Description;
pub use error::{Error, ErrorKind};
pub use health::is_mount_alive;
pub use manager::Manager;
pub use node_expansion::NodeExpansion;
pub use node_request::{NodeMount, NodeMountRequest};
pub use options::{DataSource, ReclaimPolicy};
pub use parameters::names_data_after_claim;
pub use request::{Definition, MountRequest, Removal, RemoveRequest, User};
pub use secrets::{SecretRef, SecretStore, SecretUse};
pub use secrets_file::{parse as parse_secrets, read as read_secrets_file};
pub use snapshots::{SnapshotRequest, SnapshotState, SnapshotStatus};
pub use status::{MountStatus, State, Status};
