//! Versioned JSON records that survive a crash, and that survive changes by other programs.
//!
//! | Item | Job |
//! | --- | --- |
//! | [`from_json`], [`to_json`] | Checks a record's version, and parses or formats the record |
//! | [`RecordFile`] | Reads and writes one file, and explains why a file is unusable |
//! | [`RecordStore`] | A directory with one file, `NAME.json`, for each record |
//! | [`DirectoryWatcher`] | Reports that another program may have changed a file |
//!
//! The store does not keep the records in memory. Its callers do, because each caller indexes and
//! locks its records differently.

mod file;
mod json;
mod store;
#[cfg(test)]
mod tests;
mod watcher;

pub use file::{FileKind, RecordFile, UnusableError};
pub use json::{InvalidRecordError, from_json, parse_version, to_json};
pub use store::{Format, RecordStore, SaveError};
pub use watcher::DirectoryWatcher;
