//! Copies a directory tree, for the mock's snapshots and clones.
//!
//! A container may be writing to the source, and could replace a file with a symlink to a file on
//! the node. So each file is opened relative to its directory, without following symlinks.
#![expect(
    clippy::disallowed_methods,
    reason = "the callers run on a blocking thread"
)]

use std::fs::{self, File, FileTimes};
use std::io;
use std::os::unix::fs::{MetadataExt, fchown, lchown, symlink};
use std::path::Path;

use nodeplug_util::disk;
use rustix::fs::{Mode, OFlags};

/// Copies `source` to the new path `copy`, with its owners, modes and modification times. Sockets,
/// pipes and devices are left out, and each hard link becomes a file of its own.
pub(super) fn copy_tree(source: &Path, copy: &Path) -> io::Result<()> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let pinned = File::from(rustix::fs::open(source, flags, Mode::empty())?);
    let (metadata, pinned_path) = (pinned.metadata()?, disk::proc_fd_path(&pinned));
    let (uid, gid) = (Some(metadata.uid()), Some(metadata.gid()));

    if metadata.is_symlink() {
        symlink(fs::read_link(source)?, copy)?;
        return lchown(copy, uid, gid);
    } else if metadata.is_dir() {
        disk::create_dir_all(copy)?;
        for entry in fs::read_dir(&pinned_path)? {
            let entry = entry?;
            match copy_tree(&entry.path(), &copy.join(entry.file_name())) {
                // The file has been deleted since the directory was listed.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                result => result?,
            }
        }
    } else if metadata.is_file() {
        io::copy(
            &mut File::open(&pinned_path)?,
            &mut disk::create_file(copy)?,
        )?;
    } else {
        return Ok(());
    }

    let copy = File::open(copy)?;
    fchown(&copy, uid, gid)?;
    copy.set_permissions(metadata.permissions())?;
    copy.set_times(FileTimes::new().set_modified(metadata.modified()?))
}
