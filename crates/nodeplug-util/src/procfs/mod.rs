//! Reads processes' files in `/proc`. Their mount tables are parsed by
//! [`MountTable`](crate::disk::MountTable).
//!
//! The `procfs` crate is not used, for three reasons. It rejects a whole mount table, command line
//! or socket list if one path in it is not UTF-8. It does not decode mount points that contain a
//! space, and cuts a socket's path at the first space. It also makes several system calls for each
//! file descriptor and namespace, where one `readlink` is enough.

mod listener;
mod process;
mod stat;

pub use listener::Listener;
pub use process::{Descriptors, Process};
pub use stat::Stat;
