//! The state of each plugin, for the embedding program to read.
//!
//! The host and a Flexvolume prober each have a [`Writer`]. Any number of readers can have a
//! [`Registry`]. The registry makes no decisions, and a writer never waits for a reader.
//!
//! | File                               | Contents                                          |
//! | ---------------------------------- | ------------------------------------------------- |
//! | `reader`, `writer`                 | the read side and the write side                  |
//! | `status`, `snapshot`, `statistics` | the values returned to a reader                   |
//! | `shared`                           | the lock and the channel between the two sides    |
//! | `table`                            | the plugins, and the active instance of each name |
//! | `first_scan`                       | whether the registry is synced                    |
//! | `log`                              | the log line for each change                      |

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
