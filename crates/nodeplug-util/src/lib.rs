//! Internal building blocks that the nodeplug crates share: file system calls that cannot stall the
//! runtime, the record store, the retry supervisor, back-off, token buckets and text escaping.
//!
//! Do not depend on this crate directly. Its API can change in any release.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

pub mod backoff;
pub mod clock;
mod connections;
mod descriptors;
mod directory_events;
pub mod disk;
mod file_id;
pub mod inotify;
mod keyed_lock;
mod lock;
pub mod procfs;
#[cfg(feature = "program")]
mod program;
#[cfg(feature = "records")]
pub mod records;
pub mod retry;
pub mod secrets;
#[cfg(feature = "spelling")]
pub mod spelling;
mod task;
pub mod text;
pub mod token_bucket;

pub use connections::{ACCEPT_RETRY_DELAY, Activity, Connections};
pub use descriptors::{connection_limit_per_kind, descriptor_limit};
pub use directory_events::{DirectoryChanges, DirectoryEvents};
pub use file_id::FileId;
pub use keyed_lock::KeyedLock;
pub use lock::lock;
#[cfg(feature = "program")]
pub use program::{http_probe, log_queue, signals};
pub use task::{Interrupted, run_to_completion};
