//! Puts one file in the place of another, without losing a change that somebody makes meanwhile.
#![expect(
    clippy::disallowed_methods,
    reason = "its callers run on a thread for the disk"
)]

use std::path::Path;
use std::{fs, io};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use super::state_file::{Revision, WriteError};
use crate::FileId;

/// Moves `new` to `path`, if `path` still holds the `expected` revision. The old file is then at
/// `new`, unless the file system cannot exchange files. This blocks on the disk.
///
/// A plain rename would destroy a backup that was restored just after the caller's last check. So
/// this exchanges the two files, checks the one that came out, and puts it back if it has changed.
///
/// # Errors
///
/// [`WriteError::Changed`] means that both files are where they were.
pub(super) fn swap_in(new: &Path, path: &Path, expected: Revision) -> Result<(), WriteError> {
    let rename = |flags| renameat_with(CWD, new, CWD, path, flags);
    let flags = match expected {
        Revision::Missing => RenameFlags::NOREPLACE,
        Revision::Present { .. } => RenameFlags::EXCHANGE,
    };
    match rename(flags) {
        Ok(()) => {}
        Err(Errno::NOENT) => return Err(WriteError::Changed),
        // A dangling symlink counts as a missing file, and is replaced.
        Err(Errno::EXIST) if path.exists() => return Err(WriteError::Changed),
        // NFS and some FUSE file systems support neither flag.
        Err(Errno::EXIST | Errno::INVAL | Errno::NOSYS) => return Ok(fs::rename(new, path)?),
        Err(error) => return Err(io::Error::from(error).into()),
    }

    if let Err(error) = check_displaced(new, expected) {
        rename(RenameFlags::EXCHANGE).map_err(io::Error::from)?;
        return Err(error);
    }
    Ok(())
}

/// Checks that the file which an exchange has moved to `path` is the `expected` one.
fn check_displaced(path: &Path, expected: Revision) -> Result<(), WriteError> {
    // The exchange itself changes the ctime, so that is not compared.
    if let Revision::Present {
        file,
        size,
        modified,
        ..
    } = expected
        && let Ok(old) = fs::metadata(path)
    {
        // A plain rename would not replace a directory either.
        if old.is_dir() {
            return Err(io::Error::from(Errno::ISDIR).into());
        }
        if (FileId::of(&old), old.len(), old.modified().ok()) != (file, size, modified) {
            return Err(WriteError::Changed);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::StateFile;

    #[test]
    fn a_backup_that_is_restored_after_the_last_check_is_kept() {
        for existed in [false, true] {
            let dir = tempfile::tempdir().unwrap();
            let (path, new) = (dir.path().join("state"), dir.path().join("new"));
            if existed {
                fs::write(&path, "old").unwrap();
            }
            fs::write(&new, "new").unwrap();
            let expected = StateFile::new(path.clone()).revision().unwrap();
            fs::write(&path, "backup").unwrap();

            let result = swap_in(&new, &path, expected);

            assert!(matches!(result, Err(WriteError::Changed)), "{result:?}");
            assert_eq!(fs::read(&path).unwrap(), b"backup");
        }
    }
}
