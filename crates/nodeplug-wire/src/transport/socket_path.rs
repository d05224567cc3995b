//! Connects to a socket by its path, even one that hangs or is too long for a socket's address.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream as StdStream;
use std::path::Path;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::UnixStream;

use super::socket_file::FileId;
use crate::disk::{self, Symlink};

/// The longest path, in bytes, that Linux takes as a socket's address.
pub const MAX_SOCKET_PATH: usize = 107;

/// Connects to the Unix socket at `path`, however long that is.
///
/// Dropping the future abandons the attempt.
///
/// # Errors
///
/// Gives the system's error, as when the file is missing or no process listens, or that of a
/// [path that hangs](disk::is_hang).
pub async fn connect(path: &Path) -> io::Result<UnixStream> {
    let (stream, _) = connect_and_identify(path).await?;
    Ok(stream)
}

/// Like [`connect`], and also tells which file it was.
pub(super) async fn connect_and_identify(path: &Path) -> io::Result<(UnixStream, FileId)> {
    let (stream, id) = match disk::open_cached(path, Symlink::Follow) {
        Some(file) => {
            let file = file?;
            (connect_at(&disk::alias(&file))?, identify(&file)?)
        }
        None => {
            let owned = path.to_owned();
            disk::run(path, move || connect_blocking(&owned)).await??
        }
    };
    Ok((UnixStream::from_std(stream)?, id))
}

/// Whether a process may be listening at `path`. This blocks on the disk, and never on that process.
///
/// A socket that we may not open counts as live.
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

#[expect(clippy::disallowed_methods, reason = "its callers may block")]
fn connect_blocking(path: &Path) -> io::Result<(StdStream, FileId)> {
    // The file comes first: if it is replaced before we connect, that is seen as a replacement.
    let file = disk::open_path(path)?;
    // An alias needs `/proc`, which a container may lack.
    let stream = if is_too_long(path) {
        connect_at(&disk::alias(&file))?
    } else {
        connect_at(path)?
    };
    Ok((stream, identify(&file)?))
}

#[expect(
    clippy::disallowed_methods,
    reason = "the file is cached, or its caller may block"
)]
fn identify(file: &File) -> io::Result<FileId> {
    Ok(FileId::of(&file.metadata()?))
}

/// The standard library's `connect` would block for as long as the listener's backlog is full.
fn connect_at(address: &Path) -> io::Result<StdStream> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(&socket, &SocketAddrUnix::new(address)?)?;
    Ok(socket.into())
}

/// Whether `path` needs an [alias](disk::alias) to serve as a socket's address.
pub(super) fn is_too_long(path: &Path) -> bool {
    path.as_os_str().len() > MAX_SOCKET_PATH
}
