//! The server's side: binding a socket atomically, and serving gRPC on it.

use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use futures_util::Stream;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tokio::net::{UnixListener, UnixSocket, UnixStream};
use tokio::task::JoinSet;
use tonic::body::Body;
use tower_service::Service;

use super::socket_path::Alias;
use crate::{Accepted, FileId, MAX_SOCKET_PATH, SocketFile};

const BACKLOG: u32 = 1024;

/// A listening Unix socket that the kubelet and other Go clients can call.
///
/// They send the socket's path as `:authority`, for which a stock tonic server resets the call.
#[derive(Debug)]
pub struct Listener {
    socket: UnixListener,
    file: SocketFile,
}

impl Listener {
    /// Listens at `path` with mode 0700, inside a Tokio runtime.
    ///
    /// The socket is made under a dot name and renamed into place, so the path never holds a socket that does not
    /// listen yet. It replaces another socket, but no other type of file. Dropping the listener leaves the file:
    /// see [`Listener::file`].
    pub fn bind(path: impl AsRef<Path>) -> Result<Self, BindError> {
        let path = path.as_ref();
        bind_atomically(path).map_err(|source| BindError {
            path: path.to_owned(),
            source,
        })
    }

    /// The socket's file, with which to remove it later.
    pub fn file(&self) -> SocketFile {
        self.file.clone()
    }

    /// Accepts a connection as it is, for protocols other than gRPC. Dropping the future loses no connection.
    #[doc(hidden)]
    pub async fn accept_raw(&self) -> UnixStream {
        loop {
            match self.socket.accept().await {
                Ok((stream, _)) => return stream,
                // Every error of accept passes; the usual one is a lack of descriptors.
                Err(_) => tokio::time::sleep(super::ACCEPT_RETRY).await,
            }
        }
    }

    /// The connections, for tonic's `Server::serve_with_incoming`.
    pub fn incoming(self) -> impl Stream<Item = io::Result<Accepted>> + Send + 'static {
        futures_util::stream::unfold(self, async |listener| {
            Some((Ok(Accepted::new(listener.accept_raw().await)), listener))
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
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                stream = self.accept_raw() => {
                    let stream = TokioIo::new(Accepted::new(stream));
                    let service = TowerToHyperService::new(service.clone());
                    let service = service_fn(move |request: Request<Incoming>| hyper::service::Service::call(&service, request.map(Body::new)));
                    connections.spawn(http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service));
                }
                Some(_) = connections.join_next() => {}
            }
        }
    }
}

fn bind_atomically(path: &Path) -> io::Result<Listener> {
    if fs::symlink_metadata(path).is_ok_and(|existing| !existing.file_type().is_socket()) {
        return Err(io::Error::new(
            io::ErrorKind::AlreadyExists,
            "a file that is not a socket is there; move it away",
        ));
    }
    let dir = path
        .parent()
        .filter(|dir| !dir.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    let name = format!(".{:08x}", fastrand::u32(..));
    let staged = dir.join(&name);
    let socket = UnixSocket::new_stream()?;
    if staged.as_os_str().len() <= MAX_SOCKET_PATH {
        socket.bind(&staged)?;
    } else {
        let alias = Alias::of(dir)?;
        socket.bind(alias.path().join(&name))?;
    }
    let publish = || {
        fs::set_permissions(&staged, Permissions::from_mode(0o700))?;
        let socket = socket.listen(BACKLOG)?;
        let id = FileId::at(&staged)?;
        fs::rename(&staged, path)?;
        Ok(Listener {
            socket,
            file: SocketFile::new(path.to_owned(), id),
        })
    };
    publish().inspect_err(|_| drop(fs::remove_file(&staged)))
}

/// A socket could not be bound.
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
    use super::*;

    #[tokio::test]
    async fn a_long_path_is_bound_privately_and_reached() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("d".repeat(150));
        fs::create_dir(&dir).unwrap();
        let path = dir.join("s".repeat(150));
        let _listener = Listener::bind(&path).unwrap();
        assert_eq!(
            fs::metadata(&path).unwrap().permissions().mode() & 0o777,
            0o700
        );
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
        crate::connect(&path).await.unwrap();
    }

    #[tokio::test]
    async fn a_replacement_is_not_removed() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.sock");
        let (old, new) = (
            Listener::bind(&path).unwrap(),
            Listener::bind(&path).unwrap(),
        );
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
        assert!(
            Listener::bind(&path)
                .unwrap_err()
                .io_error()
                .to_string()
                .contains("not a socket")
        );
        assert_eq!(fs::read(&path).unwrap(), b"data");
    }
}
