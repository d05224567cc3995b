//! Finds which sockets, or files, exist below some directories. It knows nothing of plugins.
//!
//! An inotify event can be late or lost, so it is only ever a reason to look at the disk. An event
//! about a file leads to a look at that file. Any other event, an overflow included, leads to a
//! scan, whose result is compared with what was known.
//!
//! | File               | Holds                                                     |
//! | ------------------ | --------------------------------------------------------- |
//! | `config`, `report` | what goes into [`watch`], and what comes out              |
//! | `watcher`          | the loop, which decides when to scan                      |
//! | `watches`          | the inotify instance, and what its events call for        |
//! | `walk`, `listing`  | the bounded walk, and the use that a scan makes of it     |
//! | `inventory`        | what was last seen, and how a fresh look differs from it  |
//! | `look`             | one look at a path, at once or on another thread          |
//! | `slow_looks`       | those on another thread, while they are under way         |
//! | `pins`             | what keeps a new socket from being taken for the last one |
//! | `roots`            | making a watched directory again after it was removed     |

mod config;
mod inventory;
mod listing;
mod stat;
mod pins;
mod report;
mod roots;
mod pending_stats;
mod walk;
mod watcher;
mod watches;

pub(crate) use config::{Config, Target};
pub(crate) use report::{Change, Report, Scan, Stamp};
pub use walk::{Gap, Walk, WalkEvent};
pub(crate) use watcher::watch;
