//! Replaces a file atomically, without losing a concurrent change by another process.
#![expect(
    clippy::disallowed_methods,
    reason = "the callers run on a blocking thread"
)]

use std::path::Path;
use std::{fs, io};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use super::state_file::{Revision, WriteError};
use crate::FileId;

/// Moves `new` to `path` if `path` is still at the `expected` revision. Afterwards the old file is
/// at `new`, unless the file system does not support `RENAME_EXCHANGE`. This does blocking I/O.
///
/// A plain rename would overwrite a backup that was restored just after the caller's last check.
/// This function instead exchanges the two files and checks the old one. If the old file has
/// changed, it exchanges them back.
///
/// # Errors
///
/// Returns [`WriteError::Changed`] if `path` is at another revision. Both files are then at their
/// original paths.
pub(super) fn swap_in(new: &Path, path: &Path, expected: Revision) -> Result<(), WriteError> {
    let rename = |flags| renameat_with(CWD, new, CWD, path, flags);
    let flags = match expected {
        Revision::Missing => RenameFlags::NOREPLACE,
        Revision::Present { .. } => RenameFlags::EXCHANGE,
    };
    match rename(flags) {
        Ok(()) => {}
        Err(Errno::NOENT) => return Err(WriteError::Changed),
        // `NOREPLACE` also fails with `EEXIST` for a dangling symlink, but `exists` is then false.
        // Such a symlink counts as a missing file, and the next arm replaces it.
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

/// Checks that the old file, which the exchange has moved to `path`, is at the `expected` revision.
fn check_displaced(path: &Path, expected: Revision) -> Result<(), WriteError> {
    // The exchange itself changes the ctime, so that is not compared.
    if let Revision::Present {
        file,
        size,
        mtime: modified,
        ..
    } = expected
        && let Ok(old) = fs::metadata(path)
    {
        // An exchange succeeds even if the old file is a directory. Return the error that a plain
        // rename would return.
        if old.is_dir() {
            return Err(io::Error::from(Errno::ISDIR).into());
        }
        if (FileId::from_metadata(&old), old.len(), old.modified().ok()) != (file, size, modified) {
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
