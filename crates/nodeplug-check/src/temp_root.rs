//! A temporary directory in which a driver may mount volumes.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nodeplug_util::disk::{MountEntry, MountTable};
use tempfile::TempDir;

/// A temporary root directory, which is removed on drop. It is kept if something is still mounted
/// in it, because a recursive removal would delete the mounted volume's data.
#[derive(Debug)]
pub(crate) struct TempRoot(TempDir);

impl TempRoot {
    pub(crate) fn new() -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder
            .prefix("check")
            .permissions(Permissions::from_mode(0o755));
        Ok(Self(builder.tempdir()?))
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for TempRoot {
    fn drop(&mut self) {
        // Search the mount table for the directory's random name and not for its full path. The
        // path may lead through a symlink, and the table lists resolved paths. Also look in each
        // mount's `root` field, which contains the name if something in this directory is
        // bind-mounted elsewhere.
        let name = self.path().file_name().unwrap_or_default();
        let uses_directory = |mount: &MountEntry| {
            mount
                .point
                .iter()
                .chain(&mount.root)
                .any(|part| part == name)
        };
        let may_have_mounts = match MountTable::read_own() {
            Ok(table) => table.entries().iter().any(uses_directory),
            Err(_) => true,
        };
        self.0.disable_cleanup(may_have_mounts);
    }
}
