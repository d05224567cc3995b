//! Connects to a socket by its path, even one that is too long for a socket's address.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::UnixStream;

/// The longest path, in bytes, that Linux takes as a socket's address.
pub const MAX_SOCKET_PATH: usize = 107;

/// Connects to the Unix socket at `path`, however long that is.
///
/// Dropping the future abandons the attempt.
///
/// # Errors
///
/// Gives the system's error, as when the file is missing or no process listens.
pub async fn connect(path: &Path) -> io::Result<UnixStream> {
    if is_too_long(path) {
        let alias = Alias::of(path)?;
        UnixStream::connect(alias.path()).await
    } else {
        UnixStream::connect(path).await
    }
}

/// Whether a process may be listening at `path`. This never blocks.
///
/// A socket that we may not open counts as live.
pub fn is_listening(path: &Path) -> bool {
    let result = if is_too_long(path) {
        let alias = Alias::of(path);
        alias.and_then(|alias| connect_and_close(&alias.path()))
    } else {
        connect_and_close(path)
    };

    match result {
        Ok(()) => true,
        // `WouldBlock` means that the listener's backlog is full.
        Err(error) => matches!(
            error.kind(),
            ErrorKind::WouldBlock | ErrorKind::PermissionDenied
        ),
    }
}

/// The standard library's `connect` would block for as long as the listener's backlog is full.
fn connect_and_close(path: &Path) -> io::Result<()> {
    let address = SocketAddrUnix::new(path)?;
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(socket, &address)?;
    Ok(())
}

/// Whether `path` needs an [`Alias`] to serve as a socket's address.
pub(super) fn is_too_long(path: &Path) -> bool {
    path.as_os_str().len() > MAX_SOCKET_PATH
}

/// A short path under `/proc` for a file or a directory, valid while this value lives.
pub(super) struct Alias(OwnedFd);

impl Alias {
    pub(super) fn of(path: &Path) -> io::Result<Self> {
        // A socket's file can be opened only with O_PATH.
        let descriptor = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self(descriptor))
    }

    pub(super) fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}
