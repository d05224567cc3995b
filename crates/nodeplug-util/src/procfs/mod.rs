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

/// Returns the kernel's ID for the current boot, or an empty string if it cannot be read.
#[expect(
    clippy::disallowed_methods,
    reason = "procfs is served from memory and cannot block"
)]
pub fn boot_id() -> String {
    let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    id.trim().to_owned()
}
