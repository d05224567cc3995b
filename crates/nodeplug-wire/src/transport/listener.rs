//! The server's side: binding a socket atomically, and serving gRPC on it.

use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::future::pending;
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::Stream;
use http::{Request, Response};
use tokio::net::{UnixListener, UnixSocket, UnixStream};
use tonic::body::Body;
use tower_service::Service;

use super::authority::Accepted;
use super::connections::{Activity, Connections};
use super::drain::Drain;
use super::serve::{GrpcService, serve_connection};
use super::socket_file::{FileId, SocketFile};
use super::socket_path::is_too_long;
use crate::descriptors::connection_share;
use crate::disk;

/// How long to wait after a failed `accept`, whose usual cause is a lack of descriptors.
pub(crate) const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// How many connections may wait to be accepted. Beyond that, a client's `connect` fails.
const BACKLOG: u32 = 1024;
/// Only the socket's owner, and root, may connect.
const SOCKET_MODE: u32 = 0o700;

/// A listening Unix socket that the kubelet and other Go clients can call.
///
/// They send the socket's path as `:authority`, for which a stock tonic server resets the call.
///
/// ```no_run
/// use nodeplug_wire::Listener;
/// use nodeplug_wire::proto::csi::identity_server::{Identity, IdentityServer};
///
/// # async fn example(driver: impl Identity) -> Result<(), nodeplug_wire::BindError> {
/// let listener = Listener::bind("/var/lib/kubelet/plugins/disk.example.com/csi.sock")?;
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
    /// Listens at `path` with mode 0700, inside a Tokio runtime. This blocks on the disk.
    ///
    /// The socket is made under a dot name and renamed into place, so the path never holds a socket
    /// that does not listen yet. It replaces another socket, but no other type of file. Dropping
    /// the listener leaves the file: see [`Listener::file`].
    ///
    /// # Errors
    ///
    /// Fails if the directory is missing or cannot be written to. If a file that is not a socket is
    /// at `path`, the [reason](BindError::io_error) is [`io::ErrorKind::AlreadyExists`].
    pub fn bind(path: impl AsRef<Path>) -> Result<Self, BindError> {
        let path = path.as_ref();
        bind_atomically(path).map_err(|source| BindError {
            path: path.to_owned(),
            source,
        })
    }

    /// [`bind`](Self::bind) on another thread, so that a directory that hangs is an error.
    ///
    /// If the future is dropped, a dead socket may be left at `path`.
    #[doc(hidden)]
    #[expect(
        clippy::disallowed_methods,
        reason = "it runs on a thread for the disk"
    )]
    pub async fn bind_async(path: &Path) -> Result<Self, BindError> {
        let owned = path.to_owned();
        match disk::run(path, || Self::bind(owned)).await {
            Ok(result) => result,
            Err(source) => Err(BindError {
                path: path.to_owned(),
                source,
            }),
        }
    }

    /// The socket's file, with which to remove it later.
    pub fn file(&self) -> SocketFile {
        self.file.clone()
    }

    /// Accepts a connection as it is, for protocols other than gRPC.
    ///
    /// Dropping the future loses no connection.
    #[doc(hidden)]
    pub async fn accept_raw(&self) -> UnixStream {
        loop {
            match self.socket.accept().await {
                Ok((stream, _)) => return stream,
                // No error of `accept` is permanent on a socket that listens.
                Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
            }
        }
    }

    /// The connections, for a tonic server with settings or layers of its own.
    ///
    /// The stream never ends, and gives no error.
    ///
    /// ```no_run
    /// use nodeplug_wire::Listener;
    /// use nodeplug_wire::proto::csi::identity_server::{Identity, IdentityServer};
    /// use nodeplug_wire::tonic::transport::Server;
    ///
    /// # async fn example(driver: impl Identity) -> Result<(), Box<dyn std::error::Error>> {
    /// let listener = Listener::bind("/var/lib/kubelet/plugins/disk.example.com/csi.sock")?;
    /// Server::builder()
    ///     .concurrency_limit_per_connection(8)
    ///     .serve_with_incoming(IdentityServer::new(driver), listener.incoming())
    ///     .await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn incoming(self) -> impl Stream<Item = io::Result<Accepted>> + Send + 'static {
        futures_util::stream::unfold(self, async |listener| {
            let connection = Accepted::new(listener.accept_raw().await);
            Some((Ok(connection), listener))
        })
    }

    /// Serves a tonic service, or several as `Routes`. Dropping the future closes every connection.
    pub async fn serve<S>(self, service: S) -> Infallible
    where
        S: Service<Request<Body>, Response = Response<Body>, Error = Infallible>
            + Clone
            + Send
            + 'static,
        S::Future: Send,
    {
        // The future owns the connections, so they are dropped with it and none is drained.
        Drain::within(Duration::ZERO).serve(self, service).await
    }

    /// Like [`serve`](Self::serve), for a service that has no streams and whose clients connect for
    /// each call. Idle connections cannot use up the process's descriptors.
    #[doc(hidden)]
    pub async fn serve_bounded(self, service: impl GrpcService) -> Infallible {
        let mut connections = Connections::new(connection_share());
        loop {
            let stream = self.accept_raw().await;
            let activity = Activity::default();
            let connection = serve_connection(stream, service.clone(), activity.clone(), pending());
            connections.add(activity, connection).await;
        }
    }
}

#[expect(clippy::disallowed_methods, reason = "the lint bans `Listener::bind`")]
fn bind_atomically(path: &Path) -> io::Result<Listener> {
    if let Ok(existing) = fs::symlink_metadata(path)
        && !existing.file_type().is_socket()
    {
        let reason = if existing.is_dir() {
            "it is a directory, and not a socket; name a socket inside it"
        } else {
            "a file that is not a socket is there; move it away"
        };
        return Err(io::Error::new(io::ErrorKind::AlreadyExists, reason));
    }

    let dir = match path.parent() {
        Some(dir) if !dir.as_os_str().is_empty() => dir,
        _ => Path::new("."),
    };
    // Hosts ignore a name that starts with a dot.
    let temporary_name = format!(".{:08x}", fastrand::u32(..));
    let temporary = dir.join(&temporary_name);

    let socket = UnixSocket::new_stream()?;
    if is_too_long(&temporary) {
        let dir = disk::open_path(dir)?;
        socket.bind(disk::alias(&dir).join(&temporary_name))?;
    } else {
        socket.bind(&temporary)?;
    }

    let result = listen_and_rename(socket, &temporary, path);
    if result.is_err() {
        // The first error is the one to report.
        let _ = fs::remove_file(&temporary);
    }
    result
}

#[expect(clippy::disallowed_methods, reason = "the lint bans `Listener::bind`")]
fn listen_and_rename(socket: UnixSocket, temporary: &Path, path: &Path) -> io::Result<Listener> {
    // The mode comes before `listen`, so that nobody connects under the umask's wider one.
    fs::set_permissions(temporary, Permissions::from_mode(SOCKET_MODE))?;
    let socket = socket.listen(BACKLOG)?;

    // Once the file is at `path`, another process may replace it before we have identified it.
    let id = FileId::at(temporary)?;
    fs::rename(temporary, path)?;

    Ok(Listener {
        socket,
        file: SocketFile::new(path.to_owned(), id),
    })
}

/// A socket could not be bound. The message names the path, and `source()` gives the reason.
///
/// ```no_run
/// use std::io::ErrorKind;
///
/// use nodeplug_wire::Listener;
///
/// if let Err(error) = Listener::bind("/registration/disk.example.com-reg.sock")
///     && error.io_error().kind() == ErrorKind::NotFound
/// {
///     eprintln!("{error}: is the directory mounted?");
/// }
/// ```
#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {}", path.display())]
pub struct BindError {
    path: PathBuf,
    source: io::Error,
}

impl BindError {
    /// The system's reason.
    pub fn io_error(&self) -> &io::Error {
        &self.source
    }
}

#[cfg(test)]
mod tests {
    use super::super::socket_path::connect;
    use super::*;

    #[tokio::test]
    async fn only_the_owner_may_connect() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.sock");

        let _listener = Listener::bind(&path).unwrap();

        let mode = fs::metadata(&path).unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o700);
    }

    #[tokio::test]
    async fn a_path_too_long_for_an_address_is_bound_like_any_other() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("d".repeat(150));
        fs::create_dir(&dir).unwrap();
        let path = dir.join("s".repeat(150));

        let _listener = Listener::bind(&path).unwrap();

        let mode = fs::metadata(&path).unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o700);
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
        connect(&path).await.unwrap();
    }

    #[tokio::test]
    async fn a_replacement_is_removed_only_by_its_own_listener() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.sock");
        let old = Listener::bind(&path).unwrap();
        let new = Listener::bind(&path).unwrap();

        old.file().remove().unwrap();
        assert!(new.file().is_in_place());

        new.file().remove().unwrap();
        assert!(!path.exists());
    }

    #[tokio::test]
    async fn a_regular_file_is_not_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.sock");
        fs::write(&path, "data").unwrap();

        let error = Listener::bind(&path).unwrap_err();

        assert!(error.io_error().to_string().contains("not a socket"));
        assert_eq!(fs::read(&path).unwrap(), b"data");
    }
}
