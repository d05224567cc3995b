//! Puts a driver's file in place atomically. All of this blocks on the disk.
#![expect(
    clippy::disallowed_methods,
    reason = "the lint bans `Executable::install`"
)]

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nodeplug_wire::disk;

use super::error::Problem;
use super::runnable;

/// Writes `content` beside `path`, checks it, and renames it to `path`.
pub(super) fn install(path: &Path, content: impl Read) -> Result<(), Problem> {
    let dir = path.parent().unwrap_or(path);
    // Both the kubelet and our prober pass over a file whose name starts with a dot.
    let temporary = dir.join(format!(".{:08x}", fastrand::u32(..)));

    let result = install_through(dir, &temporary, path, content);
    if result.is_err() {
        // Either may fail: the file may not have been made, and a directory with a driver stays.
        let _ = fs::remove_file(&temporary);
        let _ = fs::remove_dir(dir);
    }
    result
}

fn install_through(
    dir: &Path,
    temporary: &Path,
    path: &Path,
    content: impl Read,
) -> Result<(), Problem> {
    disk::create_dir_all(dir).map_err(Problem::Install)?;
    write_executable(temporary, content).map_err(Problem::Install)?;
    runnable::check_format(temporary)?;
    fs::rename(temporary, path).map_err(Problem::Install)?;
    // A rename is on disk only once its directory is synced.
    let dir = File::open(dir).map_err(Problem::Install)?;
    dir.sync_all().map_err(Problem::Install)
}

fn write_executable(path: &Path, mut content: impl Read) -> io::Result<()> {
    // Under a wide umask, another user could open it for writing before its mode is set.
    let mut file = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)?;
    io::copy(&mut content, &mut file)?;
    file.set_permissions(Permissions::from_mode(0o755))?;
    file.sync_all()
}
