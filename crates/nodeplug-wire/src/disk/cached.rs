//! What can be learnt of a path from the kernel's cache, without asking any file system.
#![expect(
    clippy::disallowed_methods,
    reason = "these calls are answered from memory, but for `open_path`"
)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, Statx, StatxFlags};
use rustix::io::Errno;

use super::mounts::Mount;

/// How many symlinks to follow in one path, as with Linux.
const MAX_SYMLINKS: usize = 40;

/// What to do about a symlink at the end of a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Symlink {
    /// Open what it leads to.
    Follow,
    /// Open the symlink itself.
    Keep,
}

impl Symlink {
    /// `O_PATH` opens any type of file, a socket too, and does nothing to it.
    fn flags(self) -> OFlags {
        match self {
            Self::Follow => OFlags::PATH | OFlags::CLOEXEC,
            Self::Keep => OFlags::PATH | OFlags::CLOEXEC | OFlags::NOFOLLOW,
        }
    }
}

/// Opens a handle on a file, or finds it missing, if that can be done with no risk of blocking.
///
/// That takes Linux 5.12, a path that is in the cache, and a local file system. The path of a
/// socket that is bound is always in the cache. `metadata` and `connect` on the result do not
/// block either.
pub fn open_cached(path: &Path, symlink: Symlink) -> Option<io::Result<File>> {
    match open_from_cache(CWD, path, symlink) {
        Ok(file) if Mount::of(&file).is_some_and(Mount::is_local) => Some(Ok(file)),
        Err(error @ (Errno::NOENT | Errno::NOTDIR)) => Some(Err(error.into())),
        _ => None,
    }
}

/// What the kernel remembers of the file at `path`, on any file system, or that there is none.
pub fn stat_cached(path: &Path, symlink: Symlink) -> Option<io::Result<Statx>> {
    let file = match open_from_cache(CWD, path, symlink) {
        Ok(file) => file,
        Err(Errno::NOENT) => return Some(Err(Errno::NOENT.into())),
        Err(_) => return None,
    };
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let stat =
        rustix::fs::statx(file, "", flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME).ok()?;
    Some(Ok(stat))
}

/// Opens such a handle whatever it takes. This blocks on the disk.
///
/// # Errors
///
/// Gives the system's error.
pub fn open_path(path: &Path) -> io::Result<File> {
    Ok(rustix::fs::open(path, Symlink::Follow.flags(), Mode::empty())?.into())
}

/// A short path under `/proc` that leads to this very file, for as long as it is open.
pub fn alias(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn open_from_cache(dir: BorrowedFd<'_>, path: &Path, symlink: Symlink) -> Result<File, Errno> {
    let flags = symlink.flags();
    Ok(rustix::fs::openat2(dir, path, flags, Mode::empty(), ResolveFlags::CACHED)?.into())
}

/// What a call on some path may be held up by.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) enum Obstacle {
    /// The server of this mount, into which the path leads.
    Mount(Mount),
    /// Nothing that is known to be shared. This is the path with its cached symlinks resolved, so
    /// that a link which is replaced by a good file is not taken for the link that hung.
    Path(PathBuf),
    /// The file with this device and inode, whatever path leads to it.
    File((u32, u32), u64),
}

/// Follows a path one name at a time, as far as the cache goes.
pub(super) fn obstacle(path: &Path) -> Obstacle {
    let mut reached: Option<File> = None;
    let mut resolved = PathBuf::new();
    let mut remaining = path.to_owned();
    let mut symlinks = 0;

    while let Some(name) = remaining.iter().next().map(PathBuf::from) {
        let dir = reached.as_ref().map_or(CWD, File::as_fd);
        let Ok(file) = open_from_cache(dir, &name, Symlink::Keep) else {
            break;
        };
        let rest: PathBuf = remaining.iter().skip(1).collect();
        match local_symlink_target(&file) {
            Some(target) if symlinks < MAX_SYMLINKS => {
                symlinks += 1;
                remaining = target.join(rest);
            }
            _ => {
                resolved.push(name);
                reached = Some(file);
                remaining = rest;
            }
        }
    }

    match reached.as_ref().and_then(Mount::of) {
        Some(mount) if mount.has_server() => Obstacle::Mount(mount),
        _ => Obstacle::Path(resolved.join(remaining)),
    }
}

fn local_symlink_target(file: &File) -> Option<PathBuf> {
    if !Mount::of(file)?.is_local() {
        return None;
    }
    // This fails for any other type of file.
    let target = rustix::fs::readlinkat(file, "", Vec::new()).ok()?;
    Some(std::ffi::OsString::from_vec(target.into_bytes()).into())
}
