//! CSI volumes that stay right through a crash: create, mount for an owner, unmount, remove.
//!
//! A [`Manager`] makes a driver's calls in their order. It attaches and stages a volume once,
//! publishes it for each owner, and undoes all that after the last. Before each call it writes its
//! intent down, so that it can finish after `kill -9` what it had begun.

// A request goes from the `manager`, which locks the volume, to `add`, `mounting`, `teardown` or
// `operations`. The guard in `locking` asks the `machine` for each step, and has `calls` make it or
// `records` save it. Unfinished work goes to `retries`, and `record_watch` notices when somebody
// else changes a record.
//
// A record is only a claim, so four modules ask the kernel: `reconcile` for mounts that a record
// lacks, `health` for the state of one mount, `monitor` for that of all, and `in_use` for other
// mounts of the same files.
mod add;
mod calls;
mod error;
mod health;
mod in_use;
mod layout;
mod locking;
mod machine;
mod manager;
mod monitor;
mod mount_search;
mod mounting;
mod operations;
mod parameters;
#[doc(hidden)]
pub mod places;
#[doc(hidden)]
pub mod pod;
mod reconcile;
mod record;
mod record_watch;
mod records;
mod request;
mod retries;
mod secrets_file;
mod shared;
mod status;
mod table;
mod teardown;

pub use error::{Error, ErrorKind};
pub use manager::Manager;
#[doc(hidden)]
pub use request::User;
pub use request::{Definition, MountRequest};
#[doc(hidden)]
pub use secrets_file::read as read_secrets_file;
pub use status::{MountStatus, State, Status};
