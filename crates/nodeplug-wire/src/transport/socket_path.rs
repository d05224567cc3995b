//! Sockets as files: telling one from its replacement, and reaching one whose path is too long.

use std::fs::{self, Metadata};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::UnixStream;

/// The longest path, in bytes, that Linux takes as a socket's address.
pub const MAX_SOCKET_PATH: usize = 107;

/// Tells a file from another that takes its path. A rename or a `chmod` does not change it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileId {
    device: u64,
    inode: u64,
    /// Inode numbers get reused.
    born: Option<SystemTime>,
}

impl FileId {
    /// Identifies the file that `metadata` describes.
    pub fn of(metadata: &Metadata) -> Self {
        let born = metadata.created().or_else(|_| metadata.modified()).ok();
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            born,
        }
    }

    /// Identifies the file at `path`, following symlinks.
    pub fn at(path: &Path) -> io::Result<Self> {
        fs::metadata(path).map(|metadata| Self::of(&metadata))
    }
}

/// A short name for a path, valid while this value lives.
pub(crate) struct Alias(OwnedFd);

impl Alias {
    pub(crate) fn of(path: &Path) -> io::Result<Self> {
        Ok(Self(rustix::fs::open(
            path,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
        )?))
    }

    pub(crate) fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

/// Whether a process may be listening at `path`. This never blocks. A socket that we may not open counts as live.
pub fn is_listening(path: &Path) -> bool {
    let connect = || {
        let alias = (path.as_os_str().len() > MAX_SOCKET_PATH)
            .then(|| Alias::of(path))
            .transpose()?;
        let address =
            SocketAddrUnix::new(alias.as_ref().map_or_else(|| path.to_owned(), Alias::path))?;
        let socket = net::socket_with(
            AddressFamily::UNIX,
            SocketType::STREAM,
            SocketFlags::NONBLOCK | SocketFlags::CLOEXEC,
            None,
        )?;
        io::Result::Ok(net::connect(socket, &address)?)
    };
    matches!(
        connect().map_err(|error| error.kind()),
        Ok(()) | Err(io::ErrorKind::WouldBlock | io::ErrorKind::PermissionDenied)
    )
}

/// Connects to the Unix socket at `path`, however long that is. Dropping the future abandons the attempt.
pub async fn connect(path: &Path) -> io::Result<UnixStream> {
    if path.as_os_str().len() <= MAX_SOCKET_PATH {
        return UnixStream::connect(path).await;
    }
    let alias = Alias::of(path)?;
    UnixStream::connect(alias.path()).await
}
