//! Creates files and directories that other users cannot write to, regardless of the umask.
#![expect(
    clippy::disallowed_methods,
    reason = "`clippy.toml` bans these functions too, so the lint checks their callers"
)]

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

/// A umask can remove permissions from these modes, but cannot add any.
const DIRECTORY_MODE: u32 = 0o755;
const FILE_MODE: u32 = 0o644;

/// Creates a directory and its missing parents, writable only by the current user. This does
/// blocking I/O.
///
/// # Errors
///
/// Returns the operating system's error.
pub fn create_dir_all(path: &Path) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(DIRECTORY_MODE)
        .create(path)
}

/// Like [`File::create`], but a new file is writable only by the current user. This does blocking
/// I/O.
///
/// # Errors
///
/// Returns the operating system's error.
pub fn create_file(path: &Path) -> io::Result<File> {
    File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(FILE_MODE)
        .open(path)
}
