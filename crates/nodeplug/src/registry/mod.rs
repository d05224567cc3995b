//! What is known about each plugin, for the program around the host to read.
//!
//! The host and a Flexvolume prober each have a [`Writer`]. Any number of readers have a
//! [`Registry`]. The registry decides nothing, and never makes a writer wait for a reader.
//!
//! | File                               | Holds                                              |
//! | ---------------------------------- | -------------------------------------------------- |
//! | `reader`, `writer`                 | the two sides                                      |
//! | `status`, `snapshot`, `statistics` | the values that a reader gets                      |
//! | `shared`                           | the lock and the channel between the two sides     |
//! | `table`                            | the plugins, and which one holds each name         |
//! | `first_scan`                       | whether all that was there at the start was tried  |
//! | `log`                              | the log line for each change                       |

mod first_scan;
mod log;
mod reader;
mod shared;
mod snapshot;
mod statistics;
mod status;
mod table;
#[cfg(test)]
mod tests;
mod writer;

pub use reader::{Registry, Subscription};
pub use snapshot::{Change, Snapshot};
pub use statistics::Statistics;
pub use status::PluginStatus;
pub(crate) use writer::Writer;
