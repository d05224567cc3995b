//! The identity of a file, which is independent of its path.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

/// The identity of a file, which distinguishes it from a later file at the same path. A rename or a
/// `chmod` does not change the ID.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileId {
    device: u64,
    inode: u64,
    /// The creation time. It is needed because a new file often reuses the inode number of a file
    /// that was just removed.
    created: Option<SystemTime>,
}

impl FileId {
    /// Returns the ID of the file that `metadata` describes.
    pub fn from_metadata(metadata: &Metadata) -> Self {
        // Not every file system records a creation time. The mtime is a valid fallback, since the
        // ID mainly identifies sockets, and traffic does not change a socket's mtime.
        let created = metadata.created().or_else(|_| metadata.modified());
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            created: created.ok(),
        }
    }

    /// Returns the ID of the file at `path`, following symlinks. This does blocking I/O.
    ///
    /// # Errors
    ///
    /// Returns an error if the file does not exist, or if its directory is not searchable.
    #[expect(
        clippy::disallowed_methods,
        reason = "`clippy.toml` bans this function too, so the lint checks its callers"
    )]
    pub fn at(path: &Path) -> io::Result<Self> {
        Ok(Self::from_metadata(&fs::metadata(path)?))
    }
}
