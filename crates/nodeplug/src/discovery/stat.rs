//! One look at a path. A symlink or a mount point may lead into a file system that hangs.

use std::fs::{self, File, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use nodeplug_wire::disk::{self, Symlink};

/// What is at a path.
#[derive(Debug)]
pub(super) struct Look {
    pub(super) is_symlink: bool,
    /// The file itself, or the one that the symlink leads to.
    pub(super) target: io::Result<Metadata>,
    /// A handle on that file, if one could be had.
    pub(super) handle: Option<File>,
}

impl Look {
    /// Looks at once, or gives `None` if that might block.
    #[expect(clippy::disallowed_methods, reason = "the file is cached")]
    pub(super) fn cached(path: &Path) -> Option<Self> {
        let mut opened = disk::open_cached(path, Symlink::Keep)?;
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

    /// Looks on another thread, under a deadline.
    pub(super) async fn on_disk(path: &Path) -> Self {
        let owned = path.to_owned();
        match disk::run(path, || Self::blocking(owned)).await {
            Ok(look) => look,
            Err(error) => Self {
                is_symlink: false,
                target: Err(error),
                handle: None,
            },
        }
    }

    #[expect(
        clippy::disallowed_methods,
        reason = "it runs on a thread for the disk"
    )]
    fn blocking(path: PathBuf) -> Self {
        Self {
            is_symlink: path.is_symlink(),
            target: fs::metadata(&path),
            handle: disk::open_path(&path).ok(),
        }
    }
}
