//! Directories that other users cannot write to, and how to tell one that they can.

use std::fs::{DirBuilder, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use rustix::process::{getegid, geteuid};

/// A umask can take more away, and none can add to it.
const DIRECTORY_MODE: u32 = 0o755;
const GROUP_WRITE: u32 = 0o020;
const OTHERS_WRITE: u32 = 0o002;
const ROOT: u32 = 0;

/// Makes a directory and those above it, for only this user to write to. This blocks on the disk.
///
/// # Errors
///
/// Gives the system's error.
#[expect(clippy::disallowed_methods, reason = "the lint bans this function too")]
pub fn create_dir_all(path: &Path) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(DIRECTORY_MODE)
        .create(path)
}

/// Names who can write to a file or a directory, beside root and ourselves.
pub fn who_else_can_write(file: &Metadata) -> Option<String> {
    if file.mode() & OTHERS_WRITE != 0 {
        return Some("every user".into());
    }
    if ![ROOT, geteuid().as_raw()].contains(&file.uid()) {
        return Some(format!("user {}", file.uid()));
    }
    // Many systems give each user a group of their own, and a umask that lets it write.
    if file.mode() & GROUP_WRITE != 0 && ![ROOT, getegid().as_raw()].contains(&file.gid()) {
        return Some(format!("group {}", file.gid()));
    }
    None
}
