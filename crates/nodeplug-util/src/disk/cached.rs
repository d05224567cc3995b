//! Looks up paths in the kernel's dentry cache only, so that a hung file system cannot block the
//! caller.
#![expect(
    clippy::disallowed_methods,
    reason = "except in `open_path`, these calls use only the kernel's caches"
)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, Statx, StatxFlags};
use rustix::io::Errno;

use super::mount_kind::Mount;

/// The maximum number of symlinks to follow in one path. Linux has the same limit.
const MAX_SYMLINKS: usize = 40;

/// Whether to follow a symlink in the last component of a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Symlink {
    /// Open the symlink's target.
    Follow,
    /// Open the symlink itself.
    NoFollow,
}

impl Symlink {
    /// `O_PATH` can open any type of file, including a socket, and has no side effects on the file.
    fn flags(self) -> OFlags {
        match self {
            Self::Follow => OFlags::PATH | OFlags::CLOEXEC,
            Self::NoFollow => OFlags::PATH | OFlags::CLOEXEC | OFlags::NOFOLLOW,
        }
    }
}

/// Opens an `O_PATH` handle to a file without blocking. Returns `Some(Err(_))` if the file is known
/// to be missing, and `None` if the lookup could block.
///
/// A lookup without blocking requires Linux 5.12, a path that is in the dentry cache, and a local
/// file system. The path of a bound socket is always in the cache. Calling `metadata` or `connect`
/// on the handle does not block either.
pub fn open_cached(path: &Path, symlink: Symlink) -> Option<io::Result<File>> {
    match open_from_cache(CWD, path, symlink) {
        Ok(file) if Mount::containing(&file).is_some_and(Mount::is_local) => Some(Ok(file)),
        Err(error @ (Errno::NOENT | Errno::NOTDIR)) => Some(Err(error.into())),
        _ => None,
    }
}

/// Returns the kernel's cached attributes of the file at `path`, on any type of file system.
/// Returns `Some(Err(_))` if the file is known to be missing, and `None` if the cache cannot
/// answer.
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

/// Opens an `O_PATH` handle to a file, whether or not its path is cached. This does blocking I/O.
///
/// # Errors
///
/// Returns the operating system's error.
pub fn open_path(path: &Path) -> io::Result<File> {
    Ok(rustix::fs::open(path, Symlink::Follow.flags(), Mode::empty())?.into())
}

/// Returns a short path under `/proc/self/fd` that refers to `file` for as long as it is open.
pub fn proc_fd_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn open_from_cache(dir: BorrowedFd<'_>, path: &Path, symlink: Symlink) -> Result<File, Errno> {
    let flags = symlink.flags();
    Ok(rustix::fs::openat2(dir, path, flags, Mode::empty(), ResolveFlags::CACHED)?.into())
}

/// The resource on which a file system call may block. Calls with the same key are serialized, so
/// that a hung resource blocks only one thread.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) enum BlockingKey {
    /// The path is on this remote mount, whose server may hang.
    Mount(Mount),
    /// The path is not known to be on a remote mount. The key is the path with its cached symlinks
    /// resolved. If a symlink into a hung mount is replaced by a healthy file, the key therefore
    /// changes, and new calls do not wait behind the hung one.
    Path(PathBuf),
    /// The file with this device and inode number, regardless of the path used to reach it.
    File((u32, u32), u64),
}

/// Returns the key for calls on `path`. This resolves the path one component at a time, for as long
/// as the components are in the dentry cache.
pub(super) fn blocking_key(path: &Path) -> BlockingKey {
    let mut last_opened: Option<File> = None;
    let mut resolved = PathBuf::new();
    let mut remaining = path.to_owned();
    let mut symlinks_followed = 0;

    while let Some(name) = remaining.iter().next().map(PathBuf::from) {
        let dir = last_opened.as_ref().map_or(CWD, File::as_fd);
        let Ok(file) = open_from_cache(dir, &name, Symlink::NoFollow) else {
            break;
        };
        let rest: PathBuf = remaining.iter().skip(1).collect();
        match local_symlink_target(&file) {
            Some(target) if symlinks_followed < MAX_SYMLINKS => {
                symlinks_followed += 1;
                remaining = target.join(rest);
            }
            _ => {
                resolved.push(name);
                last_opened = Some(file);
                remaining = rest;
            }
        }
    }

    match last_opened.as_ref().and_then(Mount::containing) {
        Some(mount) if mount.is_remote() => BlockingKey::Mount(mount),
        _ => BlockingKey::Path(resolved.join(remaining)),
    }
}

fn local_symlink_target(file: &File) -> Option<PathBuf> {
    if !Mount::containing(file)?.is_local() {
        return None;
    }
    // `readlinkat` fails if the file is not a symlink.
    let target = rustix::fs::readlinkat(file, "", Vec::new()).ok()?;
    Some(std::ffi::OsString::from_vec(target.into_bytes()).into())
}
