//! The server side of the transport: binds a socket atomically, and serves gRPC on it.

use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::future::pending;
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::Stream;
use http::{Request, Response};
use nodeplug_util::ACCEPT_RETRY_DELAY;
use tokio::net::{UnixListener, UnixSocket, UnixStream};
use tonic::body::Body;
use tower_service::Service;

use super::authority::AcceptedStream;
use super::drain::Drain;
use super::serve::{GrpcService, serve_connection};
use super::socket_file::SocketFile;
use super::socket_path::is_too_long_for_address;
use crate::ErrorKind;
use nodeplug_util::FileId;
use nodeplug_util::connection_limit_per_kind;
use nodeplug_util::disk;
use nodeplug_util::{Activity, Connections};

/// The listen backlog. When this many connections are waiting to be accepted, a client's `connect`
/// fails.
const BACKLOG: u32 = 1024;
/// Only the socket's owner, and root, may connect.
const SOCKET_MODE: u32 = 0o700;

/// A listening Unix socket that the kubelet and other Go clients can call.
///
/// Go clients send the socket's path as the `:authority` header, and an unmodified tonic server
/// resets such calls. This listener rewrites the header before the server reads it.
///
/// ```no_run
/// use nodeplug_wire::Listener;
/// use nodeplug_wire::proto::csi::identity_server::{Identity, IdentityServer};
///
/// # async fn example(driver: impl Identity) -> Result<(), nodeplug_wire::BindError> {
/// let listener = Listener::bind("/var/lib/kubelet/plugins/disk.example.com/csi.sock").await?;
/// listener.serve(IdentityServer::new(driver)).await;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Listener {
    socket: UnixListener,
    file: SocketFile,
}

impl Listener {
    /// Listens at `path` with mode 0700. If the future is dropped, a stale socket may be left at
    /// `path`.
    ///
    /// The socket is created under a temporary name that starts with a dot, and is renamed to
    /// `path` once it is listening. A client therefore never finds a socket at `path` that is not
    /// listening yet. An existing socket at `path` is replaced, but any other type of file is not.
    ///
    /// Dropping the listener does not remove the socket file. Use [`Listener::file`] to remove it.
    ///
    /// # Errors
    ///
    /// Returns an error if the directory is missing, not writable or on a hung mount, or if `path`
    /// exists and is not a socket.
    #[expect(
        clippy::disallowed_methods,
        reason = "the call runs on a blocking thread"
    )]
    pub async fn bind(path: impl AsRef<Path>) -> Result<Self, BindError> {
        let path = path.as_ref();
        let owned = path.to_owned();
        let result = disk::run(path, || Self::bind_blocking(owned)).await;
        result.map_err(|source| BindError::new(path, source))?
    }

    /// Like [`bind`](Self::bind), for code that is not async. This does blocking I/O, and must be
    /// called in the context of a Tokio runtime.
    ///
    /// # Errors
    ///
    /// Returns the same errors as [`bind`](Self::bind), but blocks for as long as a mount is hung.
    pub fn bind_blocking(path: impl AsRef<Path>) -> Result<Self, BindError> {
        let path = path.as_ref();
        bind_atomically(path).map_err(|source| BindError::new(path, source))
    }

    /// Takes over a socket that is already listening, such as one that systemd has passed. Dropping
    /// the future closes the socket.
    ///
    /// # Errors
    ///
    /// Returns an error if the socket has no path, or if its file is missing.
    pub async fn from_std(socket: std::os::unix::net::UnixListener) -> io::Result<Self> {
        let address = socket.local_addr()?;
        let path = address
            .as_pathname()
            .ok_or_else(|| io::Error::other("the socket has no path"))?;
        let file = SocketFile::at(path).await?;
        socket.set_nonblocking(true)?;
        let socket = UnixListener::from_std(socket)?;
        Ok(Self { socket, file })
    }

    /// Returns a handle to the socket file, which can be used to watch it or to remove it.
    pub fn file(&self) -> SocketFile {
        self.file.clone()
    }

    /// Accepts a connection without rewriting its headers. This is for protocols other than gRPC.
    ///
    /// This method is cancel safe: dropping the future does not lose a connection.
    pub async fn accept_raw(&self) -> UnixStream {
        loop {
            match self.socket.accept().await {
                Ok((stream, _)) => return stream,
                // On a listening socket, every `accept` error is transient.
                Err(_) => tokio::time::sleep(ACCEPT_RETRY_DELAY).await,
            }
        }
    }

    /// Returns the stream of incoming connections. Use this to run a tonic server with custom
    /// settings or layers.
    ///
    /// The stream never ends, and never yields an error.
    ///
    /// ```no_run
    /// use nodeplug_wire::Listener;
    /// use nodeplug_wire::proto::csi::identity_server::{Identity, IdentityServer};
    /// use nodeplug_wire::tonic::transport::Server;
    ///
    /// # async fn example(driver: impl Identity) -> Result<(), Box<dyn std::error::Error>> {
    /// let listener = Listener::bind("/var/lib/kubelet/plugins/disk.example.com/csi.sock").await?;
    /// Server::builder()
    ///     .concurrency_limit_per_connection(8)
    ///     .serve_with_incoming(IdentityServer::new(driver), listener.incoming())
    ///     .await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn incoming(self) -> impl Stream<Item = io::Result<AcceptedStream>> + Send + 'static {
        futures_util::stream::unfold(self, async |listener| {
            let connection = AcceptedStream::new(listener.accept_raw().await);
            Some((Ok(connection), listener))
        })
    }

    /// Serves a tonic service, or several services combined as `Routes`. Dropping the future closes
    /// every connection.
    pub async fn serve<S>(self, service: S) -> Infallible
    where
        S: Service<Request<Body>, Response = Response<Body>, Error = Infallible>
            + Clone
            + Send
            + 'static,
        S::Future: Send,
    {
        // The future owns the connections, so dropping it closes them without a graceful shutdown.
        Drain::with_deadline(Duration::ZERO)
            .serve(self, service)
            .await
    }

    /// Like [`serve`](Self::serve), but evicts idle connections so that they cannot exhaust the
    /// process's file descriptors. Use this only for a service that has no streaming calls, and
    /// whose clients open a new connection for each call.
    pub async fn serve_with_eviction(self, service: impl GrpcService) -> Infallible {
        let mut connections = Connections::new(connection_limit_per_kind());
        loop {
            let stream = self.accept_raw().await;
            let activity = Activity::default();
            let connection = serve_connection(stream, service.clone(), activity.clone(), pending());
            connections.add(activity, connection).await;
        }
    }
}

#[expect(
    clippy::disallowed_methods,
    reason = "this runs only inside `Listener::bind_blocking`, which is allowed to block"
)]
fn bind_atomically(path: &Path) -> io::Result<Listener> {
    if let Ok(existing) = fs::symlink_metadata(path)
        && !existing.file_type().is_socket()
    {
        let reason = if existing.is_dir() {
            "it is a directory, not a socket; specify a socket path inside it"
        } else {
            "the file exists and is not a socket; move it away"
        };
        return Err(io::Error::new(io::ErrorKind::AlreadyExists, reason));
    }

    let dir = match path.parent() {
        Some(dir) if !dir.as_os_str().is_empty() => dir,
        _ => Path::new("."),
    };
    // Hosts ignore files whose names start with a dot, so no host discovers the socket under its
    // temporary name.
    let temporary_name = format!(".{:08x}", fastrand::u32(..));
    let temporary = dir.join(&temporary_name);

    let socket = UnixSocket::new_stream()?;
    if is_too_long_for_address(&temporary) {
        let dir = disk::open_path(dir)?;
        socket.bind(disk::proc_fd_path(&dir).join(&temporary_name))?;
    } else {
        socket.bind(&temporary)?;
    }

    let result = listen_and_rename(socket, &temporary, path);
    if result.is_err() {
        // Ignore a failure to clean up, and report the original error.
        let _ = fs::remove_file(&temporary);
    }
    result
}

#[expect(
    clippy::disallowed_methods,
    reason = "this runs only inside `Listener::bind_blocking`, which is allowed to block"
)]
fn listen_and_rename(socket: UnixSocket, temporary: &Path, path: &Path) -> io::Result<Listener> {
    // Set the mode before `listen`, so that no client can connect while the socket has the more
    // permissive mode from the umask.
    fs::set_permissions(temporary, Permissions::from_mode(SOCKET_MODE))?;
    let socket = socket.listen(BACKLOG)?;

    // Get the file's ID before the rename. Once the file is at `path`, another process could
    // replace it.
    let id = FileId::at(temporary)?;
    fs::rename(temporary, path)?;

    Ok(Listener {
        socket,
        file: SocketFile::new(path.to_owned(), id),
    })
}

/// The error for a socket that could not be bound. The message names the path, and `source()`
/// returns the cause.
///
/// ```no_run
/// use nodeplug_wire::{ErrorKind, Listener};
///
/// # async fn example() {
/// if let Err(error) = Listener::bind("/registration/disk.example.com-reg.sock").await
///     && error.kind() == ErrorKind::Disk
/// {
///     eprintln!("{error}: is the directory mounted?");
/// }
/// # }
/// ```
#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {}", path.display())]
pub struct BindError {
    path: PathBuf,
    source: io::Error,
}

impl BindError {
    fn new(path: &Path, source: io::Error) -> Self {
        Self {
            path: path.to_owned(),
            source,
        }
    }

    /// Returns [`Conflict`](ErrorKind::Conflict) if a file that is not a socket is at the path,
    /// [`Local`](ErrorKind::Local) if this process is out of file descriptors or memory, and
    /// otherwise [`Disk`](ErrorKind::Disk).
    pub fn kind(&self) -> ErrorKind {
        match self.source.kind() {
            io::ErrorKind::AlreadyExists => ErrorKind::Conflict,
            _ if self.should_retry() && !disk::is_hang(&self.source) => ErrorKind::Local,
            _ => ErrorKind::Disk,
        }
    }

    /// Returns whether binding may succeed later without anyone fixing the cause.
    pub fn should_retry(&self) -> bool {
        disk::is_transient(&self.source)
    }
}

#[cfg(test)]
mod tests {
    use super::super::socket_path::connect;
    use super::*;

    #[test]
    fn a_shortage_of_descriptors_is_a_local_failure() {
        let error = BindError::new(Path::new("/a.sock"), rustix::io::Errno::MFILE.into());

        assert_eq!(error.kind(), ErrorKind::Local);
    }

    #[tokio::test]
    async fn only_the_owner_may_connect() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.sock");

        let _listener = Listener::bind(&path).await.unwrap();

        let mode = fs::metadata(&path).unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o700);
    }

    #[tokio::test]
    async fn a_path_longer_than_a_socket_address_can_be_bound() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("d".repeat(150));
        fs::create_dir(&dir).unwrap();
        let path = dir.join("s".repeat(150));

        let _listener = Listener::bind(&path).await.unwrap();

        let mode = fs::metadata(&path).unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o700);
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
        connect(&path).await.unwrap();
    }

    #[tokio::test]
    async fn an_old_listener_does_not_remove_the_socket_that_replaced_it() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.sock");
        let old = Listener::bind(&path).await.unwrap();
        let new = Listener::bind(&path).await.unwrap();

        old.file().remove().await.unwrap();
        assert!(!new.file().is_displaced().await);

        new.file().remove().await.unwrap();
        assert!(!path.exists());
    }

    #[tokio::test]
    async fn a_regular_file_is_not_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.sock");
        fs::write(&path, "data").unwrap();

        let error = Listener::bind(&path).await.unwrap_err();

        assert_eq!(error.kind(), ErrorKind::Conflict);
        assert!(error.source.to_string().contains("not a socket"));
        assert_eq!(fs::read(&path).unwrap(), b"data");
    }
}
