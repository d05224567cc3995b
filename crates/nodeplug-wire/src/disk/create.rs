//! Creates files and directories that other users cannot write to, whatever the umask.
#![expect(
    clippy::disallowed_methods,
    reason = "the lint bans these functions too"
)]

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

/// A umask can take more away from these modes, and none can add to them.
const DIRECTORY_MODE: u32 = 0o755;
const FILE_MODE: u32 = 0o644;

/// Makes a directory and those above it, for only this user to write to. This blocks on the disk.
///
/// # Errors
///
/// Gives the system's error.
pub fn create_dir_all(path: &Path) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(DIRECTORY_MODE)
        .create(path)
}

/// Like [`File::create`], but only this user can write to a new file. This blocks on the disk.
///
/// # Errors
///
/// Returns the system's error.
pub fn create_file(path: &Path) -> io::Result<File> {
    File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(FILE_MODE)
        .open(path)
}
