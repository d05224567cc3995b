//! File system calls that cannot stall the async runtime.
//!
//! Any system call on a path can block forever, for example on a FUSE or NFS mount whose server is
//! hung. Such a call cannot be cancelled, so it must run on a thread that can be abandoned. A lint
//! in `clippy.toml` bans file system calls except in code that runs through this module.
//!
//! | Situation | Function |
//! | --- | --- |
//! | A path that is in the kernel's dentry cache | [`open_cached`], which needs no thread |
//! | A short call on any path | [`run`], or [`metadata`] |
//! | A long job, if the caller runs at most one job at a time on each object | [`spawn`] |

mod cached;
mod create;
mod mount_kind;
pub mod mount_point;
mod mount_table;
mod permissions;
mod state_file;
mod swap;
mod threads;
mod walk;

use std::fs::{self, Metadata};
use std::io;
use std::path::Path;

use rustix::io::Errno;

pub use cached::{Symlink, open_cached, open_path, proc_fd_path, stat_cached};
pub use create::{create_dir_all, create_file};
pub use mount_kind::is_local_fs_type;
pub use mount_table::{Location, MountEntry, MountTable, is_in_mount_table, resolve_parents};
pub use permissions::{WorldWritableError, check_not_world_writable, who_else_can_write};
pub use state_file::{Revision, StateFile, WriteError, remove_stale_temporaries};
pub use threads::{is_hang, run, run_on_file, run_within, spawn, wall_clock_timeout};
pub use walk::{Gap, Walk, WalkEvent, proves_file_is_missing};

/// Returns whether a system call failed for a reason that can clear up by itself: a hung mount, or
/// a shortage of file descriptors or memory.
pub fn is_transient(error: &io::Error) -> bool {
    let is_shortage = matches!(
        Errno::from_io_error(error),
        Some(Errno::MFILE | Errno::NFILE | Errno::AGAIN | Errno::NOMEM)
    );
    is_shortage || is_hang(error)
}

/// Like [`fs::metadata`], but never blocks the runtime. Dropping the future has no effect.
///
/// # Errors
///
/// Returns the operating system's error, or a timeout error from [`run`].
#[expect(
    clippy::disallowed_methods,
    reason = "neither call can stall the runtime"
)]
pub async fn metadata(path: &Path) -> io::Result<Metadata> {
    if let Some(file) = open_cached(path, Symlink::Follow) {
        return file?.metadata();
    }
    let owned = path.to_owned();
    run(path, move || fs::metadata(owned)).await?
}
