//! Installs a driver's executable atomically. These functions do blocking I/O.
#![expect(
    clippy::disallowed_methods,
    reason = "only `Executable::install` calls these functions, and the lint already bans it"
)]

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nodeplug_util::disk;

use super::error::Problem;
use super::runnable;

/// Writes `content` to a temporary file next to `path`, validates it, and renames it to `path`.
pub(super) fn install(path: &Path, content: impl Read) -> Result<(), Problem> {
    let dir = path.parent().unwrap_or(path);
    // Both the kubelet and our prober ignore files whose names start with a dot.
    let temporary = dir.join(format!(".{:08x}", fastrand::u32(..)));

    let result = write_and_rename(dir, &temporary, path, content);
    if result.is_err() {
        // Both removals may fail: the file may not have been created, and the directory may contain
        // an installed driver.
        let _ = fs::remove_file(&temporary);
        let _ = fs::remove_dir(dir);
    }
    result
}

fn write_and_rename(
    dir: &Path,
    temporary: &Path,
    path: &Path,
    content: impl Read,
) -> Result<(), Problem> {
    disk::create_dir_all(dir).map_err(Problem::Install)?;
    write_executable(temporary, content).map_err(Problem::Install)?;
    runnable::check_format(temporary)?;
    fs::rename(temporary, path).map_err(Problem::Install)?;
    // A rename is durable only once its directory has been synced.
    let dir = File::open(dir).map_err(Problem::Install)?;
    dir.sync_all().map_err(Problem::Install)
}

fn write_executable(path: &Path, mut content: impl Read) -> io::Result<()> {
    // Create the file as private. With a permissive umask, another user could otherwise open it for
    // writing before its mode is set.
    let mut file = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)?;
    io::copy(&mut content, &mut file)?;
    file.set_permissions(Permissions::from_mode(0o755))?;
    file.sync_all()
}
