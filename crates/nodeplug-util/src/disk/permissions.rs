//! Checks whether other users can modify a file or a directory.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::{getegid, geteuid};

const STICKY: u32 = 0o1000;
const GROUP_WRITE: u32 = 0o020;
const OTHERS_WRITE: u32 = 0o002;
const OTHERS_SEARCH: u32 = 0o001;
const ROOT_ID: u32 = 0;

/// The error for a world-writable path.
#[derive(Debug, thiserror::Error)]
#[error(
    "every user can write to {path}; check that nobody has changed its content, and run: chmod o-w {quoted}",
    path = .0,
    quoted = crate::text::shell_quote(.0)
)]
pub struct WorldWritableError(String);

/// Checks that `path` is not world-writable, and cannot be replaced through a world-writable parent
/// directory. This does blocking I/O.
///
/// A world-writable parent with the sticky bit, such as `/tmp`, is accepted, since other users
/// cannot rename or remove our entries in it. The sticky bit is not enough for `path` itself,
/// because other users could still add entries to it. A missing or unreadable path is accepted
/// here, and fails later when it is used.
///
/// # Errors
///
/// Returns an error that names the world-writable path, which is `path` or one of its parents.
#[expect(
    clippy::disallowed_methods,
    reason = "`clippy.toml` bans this function too, so the lint checks its callers"
)]
pub fn check_not_world_writable(path: &Path) -> Result<(), WorldWritableError> {
    let path: PathBuf = std::path::absolute(path)
        .as_deref()
        .unwrap_or(path)
        .components()
        .collect();
    let read_mode = |path: &Path| path.metadata().ok().map(|file| file.mode());
    let world_writable_error = |path: &Path| WorldWritableError(path.display().to_string());
    if read_mode(&path).is_some_and(|mode| mode & OTHERS_WRITE != 0) {
        return Err(world_writable_error(&path));
    }

    // If the path contains a symlink, either the link or its target could be replaced. So check the
    // parents of both the original path and the resolved path.
    let resolved = path.ancestors().find_map(|ancestor| {
        let rest = path.strip_prefix(ancestor).ok()?;
        Some(ancestor.canonicalize().ok()?.join(rest))
    });
    for path in resolved.iter().chain([&path]) {
        let parents: Vec<_> = path.ancestors().skip(1).collect();
        for parent in parents.into_iter().rev() {
            match read_mode(parent) {
                // Other users cannot reach anything below this directory.
                Some(mode) if mode & OTHERS_SEARCH == 0 => break,
                Some(mode) if mode & (OTHERS_WRITE | STICKY) == OTHERS_WRITE => {
                    return Err(world_writable_error(parent));
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// Describes who can write to a file or a directory other than root and the current user, for
/// example "group 100". Returns `None` if nobody else can.
pub fn who_else_can_write(file: &Metadata) -> Option<String> {
    if file.mode() & OTHERS_WRITE != 0 {
        return Some("every user".into());
    }
    if ![ROOT_ID, geteuid().as_raw()].contains(&file.uid()) {
        return Some(format!("user {}", file.uid()));
    }
    // The current user's primary group is trusted, since many systems give each user a private
    // group and a umask that makes files group-writable.
    if file.mode() & GROUP_WRITE != 0 && ![ROOT_ID, getegid().as_raw()].contains(&file.gid()) {
        return Some(format!("group {}", file.gid()));
    }
    None
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::{PermissionsExt, symlink};

    use tempfile::TempDir;

    use super::*;

    /// Creates a temporary directory with this mode that contains a world-writable directory named
    /// `open`.
    fn dir_with_world_writable_child(mode: u32) -> TempDir {
        let dir = TempDir::new().unwrap();
        let open = dir.path().join("open");
        fs::create_dir(&open).unwrap();
        crate::disk::create_dir_all(&open.join("target")).unwrap();
        fs::set_permissions(open, Permissions::from_mode(0o777)).unwrap();
        fs::set_permissions(&dir, Permissions::from_mode(mode)).unwrap();
        dir
    }

    #[test]
    fn a_symlink_into_a_world_writable_directory_is_refused() {
        let dir = dir_with_world_writable_child(0o755);
        symlink("open/target", dir.path().join("link")).unwrap();

        let error = check_not_world_writable(&dir.path().join("link/missing")).unwrap_err();

        assert!(error.to_string().ends_with("/open"), "{error}");
    }

    #[test]
    fn the_command_in_the_error_quotes_its_path() {
        let error = WorldWritableError("/my root".into()).to_string();
        assert!(error.ends_with("chmod o-w '/my root'"), "{error}");
    }

    #[test]
    fn a_parent_that_other_users_cannot_reach_is_accepted() {
        let dir = dir_with_world_writable_child(0o700);
        check_not_world_writable(&dir.path().join("open/target")).unwrap();
    }
}
