//! Stats one path without blocking the runtime. A symlink or a mount point may lead into a file
//! system that hangs.

use std::fs::{self, File, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use nodeplug_util::disk::{self, Symlink};

/// The result of a `stat` on a path.
#[derive(Debug)]
pub(super) struct PathStat {
    pub(super) is_symlink: bool,
    /// The metadata of the file, or of the target if the path is a symlink.
    pub(super) target: io::Result<Metadata>,
    /// An open handle to the file that `target` describes, if it could be opened. It is used to pin
    /// a socket (see the `pins` module).
    pub(super) handle: Option<File>,
}

impl PathStat {
    /// Stats the path from the kernel's cache. Returns `None` if the `stat` might block.
    #[expect(clippy::disallowed_methods, reason = "the file is cached")]
    pub(super) fn from_cache(path: &Path) -> Option<Self> {
        let mut opened = disk::open_cached(path, Symlink::NoFollow)?;
        let mut is_symlink = false;
        if let Ok(entry) = &opened
            && entry.metadata().is_ok_and(|entry| entry.is_symlink())
        {
            is_symlink = true;
            opened = disk::open_cached(path, Symlink::Follow)?;
        }

        Some(match opened {
            Ok(file) => Self {
                is_symlink,
                target: file.metadata(),
                handle: Some(file),
            },
            Err(error) => Self {
                is_symlink,
                target: Err(error),
                handle: None,
            },
        })
    }

    /// Stats the path on a disk thread, with a deadline.
    pub(super) async fn from_disk(path: &Path) -> Self {
        let owned_path = path.to_owned();
        match disk::run(path, || Self::from_disk_blocking(owned_path)).await {
            Ok(stat) => stat,
            Err(error) => Self {
                is_symlink: false,
                target: Err(error),
                handle: None,
            },
        }
    }

    #[expect(clippy::disallowed_methods, reason = "it runs on a disk thread")]
    fn from_disk_blocking(path: PathBuf) -> Self {
        Self {
            is_symlink: path.is_symlink(),
            target: fs::metadata(&path),
            handle: disk::open_path(&path).ok(),
        }
    }
}
