//! Finds the sockets, or files, below a set of directories. It knows nothing about plugins.
//!
//! An inotify event can be late or lost, so discovery treats it only as a hint to check the disk.
//! An event about a file triggers a `stat` of that file. Any other event, including a queue
//! overflow, triggers a full scan, whose result is compared with the known files.
//!
//! | File               | Contents                                                         |
//! | ------------------ | ---------------------------------------------------------------- |
//! | `config`, `report` | the input and the output of [`watch`]                            |
//! | `watcher`          | the main loop, which decides when to scan                        |
//! | `watches`          | the inotify instance, and the interpretation of its events       |
//! | `listing`          | the bounded directory walk of a scan, and its warnings           |
//! | `inventory`        | the known files, and the detection of changes to them            |
//! | `stat`             | one `stat` of a path, from the cache or on a disk thread         |
//! | `pending_stats`    | the `stat` calls that are running on disk threads                |
//! | `pins`             | open handles that keep a socket's inode number from being reused |
//! | `roots`            | re-creation of a watched directory after it was removed          |

mod config;
mod inventory;
mod listing;
mod pending_stats;
mod pins;
mod report;
mod roots;
mod stat;
mod watcher;
mod watches;

pub(crate) use config::{Config, WantedKind};
pub(crate) use report::{Change, FileStamp, Report, Scan};
pub(crate) use watcher::watch;
