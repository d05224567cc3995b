//! A temporary directory in which a driver may mount volumes.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::TempDir;

/// A temporary root directory. Dropping it removes the directory, unless something is still mounted
/// in it, because a recursive removal would then delete the volume's data.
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
        // The random name has no characters that mountinfo escapes, so a substring search finds
        // every mount under this directory.
        let name = self
            .path()
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        let may_have_mounts = match fs::read("/proc/self/mountinfo") {
            Ok(table) => String::from_utf8_lossy(&table).contains(&*name),
            Err(_) => true,
        };
        self.0.disable_cleanup(may_have_mounts);
    }
}
