//! Finds out whether other users can change a file or a directory.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::{getegid, geteuid};

const STICKY: u32 = 0o1000;
const GROUP_WRITE: u32 = 0o020;
const OTHERS_WRITE: u32 = 0o002;
const OTHERS_SEARCH: u32 = 0o001;
const ROOT: u32 = 0;

/// Every user can write to this path.
#[derive(Debug, thiserror::Error)]
#[error(
    "every user can write to {path}; check that nobody has changed its content, and run: chmod o-w {quoted}",
    path = .0,
    quoted = crate::text::shell_quote(.0)
)]
pub struct WorldWritable(String);

/// Checks that not every user can change or replace `path`. This blocks on the disk.
///
/// A parent directory with the sticky bit, such as `/tmp`, is accepted, since other users cannot
/// rename or remove our entries in it. The bit does not excuse `path` itself, to which they could
/// still add entries. A path that is missing or unreadable is accepted, and its use will fail.
///
/// # Errors
///
/// Names `path`, or the parent directory, that every user can write to.
#[expect(clippy::disallowed_methods, reason = "the lint bans this function too")]
pub fn check_not_world_writable(path: &Path) -> Result<(), WorldWritable> {
    let path: PathBuf = std::path::absolute(path)
        .as_deref()
        .unwrap_or(path)
        .components()
        .collect();
    let mode_of = |path: &Path| path.metadata().ok().map(|file| file.mode());
    let refusal = |path: &Path| WorldWritable(path.display().to_string());
    if mode_of(&path).is_some_and(|mode| mode & OTHERS_WRITE != 0) {
        return Err(refusal(&path));
    }

    // With a symlink on the way, both the link and its target could be replaced.
    let resolved = path.ancestors().find_map(|ancestor| {
        let rest = path.strip_prefix(ancestor).ok()?;
        Some(ancestor.canonicalize().ok()?.join(rest))
    });
    for path in resolved.iter().chain([&path]) {
        let parents: Vec<_> = path.ancestors().skip(1).collect();
        for parent in parents.into_iter().rev() {
            match mode_of(parent) {
                // Other users cannot reach anything below this directory.
                Some(mode) if mode & OTHERS_SEARCH == 0 => break,
                Some(mode) if mode & (OTHERS_WRITE | STICKY) == OTHERS_WRITE => {
                    return Err(refusal(parent));
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// Names who can write to a file or a directory, beside root and ourselves.
pub fn who_else_can_write(file: &Metadata) -> Option<String> {
    if file.mode() & OTHERS_WRITE != 0 {
        return Some("every user".into());
    }
    if ![ROOT, geteuid().as_raw()].contains(&file.uid()) {
        return Some(format!("user {}", file.uid()));
    }
    // Many systems give each user a group of their own, and a umask that lets it write.
    if file.mode() & GROUP_WRITE != 0 && ![ROOT, getegid().as_raw()].contains(&file.gid()) {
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

    /// A temporary directory of this mode, with a world-writable directory `open` in it.
    fn dir_with_open_child(mode: u32) -> TempDir {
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
        let dir = dir_with_open_child(0o755);
        symlink("open/target", dir.path().join("link")).unwrap();

        let error = check_not_world_writable(&dir.path().join("link/missing")).unwrap_err();

        assert!(error.to_string().ends_with("/open"), "{error}");
    }

    #[test]
    fn the_command_in_the_error_quotes_its_path() {
        let error = WorldWritable("/my root".into()).to_string();
        assert!(error.ends_with("chmod o-w '/my root'"), "{error}");
    }

    #[test]
    fn a_parent_that_other_users_cannot_reach_is_accepted() {
        let dir = dir_with_open_child(0o700);
        check_not_world_writable(&dir.path().join("open/target")).unwrap();
    }
}
