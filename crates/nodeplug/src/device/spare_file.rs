//! Disk space that is set aside, so that devices can be released on a full file system.
//!
//! The spare file is at least as large as the allocation file. When there is no room for a new
//! file, the new content overwrites the spare, and the two files exchange their names. That is
//! atomic and allocates no block. Nor does it free one, which the program that has filled the disk
//! would take at once. The old allocation file is the spare for the next release.
#![expect(
    clippy::disallowed_methods,
    reason = "the ledger runs on a thread for the disk"
)]

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nodeplug_wire::disk;
use rustix::fs::{FallocateFlags, OFlags, fallocate};
use rustix::io::Errno;

use crate::runtime::{Revision, WriteError};

/// The spare grows in steps, so that most allocations do not have to touch it.
const MIN_SIZE: u64 = 4096;

#[derive(Debug)]
pub(super) struct SpareFile {
    path: PathBuf,
}

impl SpareFile {
    pub(super) fn beside(file: &Path) -> Self {
        let path = file.with_added_extension("spare");
        Self { path }
    }

    /// Makes sure that content of `size` bytes fits.
    pub(super) fn reserve(&self, size: u64) -> io::Result<()> {
        let found = self.path.symlink_metadata();
        if found.is_ok_and(|found| may_overwrite(&found) && found.len() >= size) {
            return Ok(());
        }
        let mut file = self.open()?;
        let size = size.max(MIN_SIZE).next_power_of_two();
        match fallocate(&file, FallocateFlags::empty(), 0, size) {
            Err(Errno::OPNOTSUPP) => {
                let missing = size.saturating_sub(file.seek(SeekFrom::End(0))?);
                io::copy(&mut io::repeat(0).take(missing), &mut file).map(drop)
            }
            result => Ok(result?),
        }
    }

    /// Replaces `target` with `content`, if `target` is still the `expected` revision. Returns the
    /// new revision. The caller syncs the directory.
    pub(super) fn replace(
        &self,
        target: &Path,
        expected: Revision,
        content: &[u8],
    ) -> Result<Revision, WriteError> {
        let mut file = self.open()?;
        file.write_all(content)?;
        file.set_len(content.len() as u64)?;
        file.sync_all()?;
        disk::swap_in(&self.path, target, expected)?;
        Ok(Revision::of(&file.metadata()?))
    }

    fn open(&self) -> io::Result<File> {
        if let Ok(found) = self.path.symlink_metadata()
            && !may_overwrite(&found)
        {
            fs::remove_file(&self.path)?;
        }
        File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .custom_flags(OFlags::NOFOLLOW.bits().cast_signed())
            .open(&self.path)
    }
}

/// An exchange may have made a spare of a link to somebody's backup, or of a file that they have
/// restored with a wide mode.
fn may_overwrite(spare: &Metadata) -> bool {
    spare.is_file() && spare.nlink() == 1 && spare.mode() & 0o077 == 0
}
