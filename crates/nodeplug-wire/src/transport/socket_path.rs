//! Connects to a Unix socket by path. The path may be on a hung mount, or too long for a socket
//! address.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream as StdStream;
use std::path::Path;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::UnixStream;

use nodeplug_util::FileId;
use nodeplug_util::disk::{self, Symlink};

/// The maximum length in bytes of a path in a Unix socket address on Linux.
pub const MAX_SOCKET_PATH: usize = 107;

/// Connects to the Unix socket at `path`, which may be longer than [`MAX_SOCKET_PATH`].
///
/// Dropping the future cancels the attempt.
///
/// # Errors
///
/// Returns the operating system's error, for example if the file is missing or no process is
/// listening. Returns a [timeout error](disk::is_hang) if the file system is hung.
pub async fn connect(path: &Path) -> io::Result<UnixStream> {
    let (stream, _) = connect_and_identify(path).await?;
    Ok(stream)
}

/// Like [`connect`], but also returns the ID of the socket file.
pub(super) async fn connect_and_identify(path: &Path) -> io::Result<(UnixStream, FileId)> {
    let (stream, id) = match disk::open_cached(path, Symlink::Follow) {
        Some(file) => {
            let file = file?;
            (
                connect_nonblocking(&disk::proc_fd_path(&file))?,
                read_file_id(&file)?,
            )
        }
        None => {
            let owned = path.to_owned();
            disk::run(path, move || connect_blocking(&owned)).await??
        }
    };
    Ok((UnixStream::from_std(stream)?, id))
}

/// Returns whether a process may be listening at `path`. This does blocking file I/O, but never
/// waits for the listening process.
///
/// Returns `true` for a socket that this process has no permission to open.
pub fn is_listening(path: &Path) -> bool {
    match connect_blocking(path) {
        Ok(_) => true,
        // `WouldBlock` means that the listener's backlog is full.
        Err(error) => matches!(
            error.kind(),
            ErrorKind::WouldBlock | ErrorKind::PermissionDenied
        ),
    }
}

#[expect(
    clippy::disallowed_methods,
    reason = "the callers are allowed to block"
)]
fn connect_blocking(path: &Path) -> io::Result<(StdStream, FileId)> {
    // Open the file before connecting. If the socket is replaced between the two steps, the
    // returned ID is the old file's, so the caller later detects the replacement.
    let file = disk::open_path(path)?;
    // Connect through `/proc/self/fd` only if the path is too long, because a container may not
    // have `/proc`.
    let stream = if is_too_long_for_address(path) {
        connect_nonblocking(&disk::proc_fd_path(&file))?
    } else {
        connect_nonblocking(path)?
    };
    Ok((stream, read_file_id(&file)?))
}

#[expect(
    clippy::disallowed_methods,
    reason = "the file is cached, or the caller is allowed to block"
)]
fn read_file_id(file: &File) -> io::Result<FileId> {
    Ok(FileId::from_metadata(&file.metadata()?))
}

/// Connects without blocking. The standard library's `connect` blocks for as long as the listener's
/// backlog is full.
fn connect_nonblocking(address: &Path) -> io::Result<StdStream> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(&socket, &SocketAddrUnix::new(address)?)?;
    Ok(socket.into())
}

/// Returns whether `path` is too long for a socket address, and so needs a short
/// [alias](disk::proc_fd_path) under `/proc/self/fd`.
pub(super) fn is_too_long_for_address(path: &Path) -> bool {
    path.as_os_str().len() > MAX_SOCKET_PATH
}
