//! The client's side: one HTTP/2 connection that never redials, so that its end can be seen.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::uri::{Authority, Scheme};
use http::{Request, Response, Uri};
use hyper::body::Incoming;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::InspectReader;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::body::Body;

const SETTINGS: u8 = 4;
const MAX_HEADER_BYTES: u32 = 64 << 10;

/// A gRPC connection to a Unix socket, for any client in [`proto`](crate::proto).
///
/// Clones share the connection, which closes with the last of them. It sends no pings, and it closes itself when
/// the server says GOAWAY: a Go server's graceful stop waits for that.
#[derive(Debug, Clone)]
pub struct Connection {
    sender: http2::SendRequest<Body>,
    greeted: CancellationToken,
    closed: CancellationToken,
    _task: Arc<AbortOnDropHandle<()>>,
}

impl Connection {
    /// Connects to `path`. Dropping the future abandons the attempt.
    pub async fn dial(path: &Path) -> Result<Self, DialError> {
        let connected = async { Self::over(crate::connect(path).await?).await };
        connected.await.map_err(|source| DialError {
            path: path.to_owned(),
            source,
        })
    }

    /// Connects with any `:authority`, even a path, as Go clients do. This is for testing a server. Dropping the future
    /// abandons the attempt.
    pub async fn dial_as(path: &Path, authority: &str) -> Result<Self, DialError> {
        let connected = async {
            let (mut server, (ours, relayed)) =
                (crate::connect(path).await?, tokio::net::UnixStream::pair()?);
            let mut relayed = crate::Accepted::with_authority(relayed, authority);
            // The relay ends with either side, and so with the connection.
            tokio::spawn(async move {
                let ((mut from_us, mut to_us), (mut from_server, mut to_server)) =
                    (tokio::io::split(&mut relayed), server.split());
                tokio::select! {
                    _ = tokio::io::copy(&mut from_us, &mut to_server) => {}
                    _ = tokio::io::copy(&mut from_server, &mut to_us) => {}
                }
            });
            Self::over(ours).await
        };
        connected.await.map_err(|source| DialError {
            path: path.to_owned(),
            source,
        })
    }

    async fn over(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> io::Result<Self> {
        let greeted = CancellationToken::new();
        let (mut offset, announce_greeting) = (0_usize, greeted.clone());
        let stream = InspectReader::new(stream, move |bytes| {
            // A server's first frame is SETTINGS, and a frame's fourth byte is its type.
            if 3_usize
                .checked_sub(offset)
                .and_then(|index| bytes.get(index))
                == Some(&SETTINGS)
            {
                announce_greeting.cancel();
            }
            offset = offset.saturating_add(bytes.len());
        });
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .max_header_list_size(MAX_HEADER_BYTES)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(io::Error::other)?;
        let closed = CancellationToken::new();
        let announce_close = closed.clone().drop_guard();
        let task = tokio::spawn(async move {
            // Calls in flight report the cause.
            let _ = connection.await;
            drop(announce_close);
        });
        Ok(Self {
            sender,
            greeted,
            closed,
            _task: Arc::new(AbortOnDropHandle::new(task)),
        })
    }

    /// Waits until the server has shown that it speaks HTTP/2, or the connection has ended. Dropping the future has
    /// no effect.
    pub async fn speaks_http2(&self) -> bool {
        self.closed
            .run_until_cancelled(self.greeted.cancelled())
            .await
            .is_some()
    }

    /// Whether the connection has ended.
    pub fn is_closed(&self) -> bool {
        self.closed.is_cancelled() || self.sender.is_closed()
    }

    /// Returns once the connection has ended. Dropping the future has no effect.
    pub async fn closed(&self) {
        self.closed.cancelled().await;
    }
}

impl tower_service::Service<Request<Body>> for Connection {
    type Response = Response<Incoming>;
    type Error = tonic::codegen::StdError;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let mut sender = self.sender.clone();
        Box::pin(async move {
            let mut uri = std::mem::take(request.uri_mut()).into_parts();
            uri.scheme = Some(Scheme::HTTP);
            uri.authority = Some(Authority::from_static("localhost"));
            *request.uri_mut() = Uri::from_parts(uri)?;
            Ok(sender.send_request(request).await?)
        })
    }
}

/// A socket could not be connected to.
#[derive(Debug, thiserror::Error)]
#[error("cannot connect to {}{}", path.display(), hint(source))]
pub struct DialError {
    path: PathBuf,
    source: io::Error,
}

impl DialError {
    /// The system's reason.
    pub fn io_error(&self) -> &io::Error {
        &self.source
    }
}

fn hint(error: &io::Error) -> &'static str {
    match error.kind() {
        ErrorKind::NotFound => ", which is missing",
        ErrorKind::ConnectionRefused => ", where no process listens",
        ErrorKind::PermissionDenied => ", which this user is forbidden to open",
        ErrorKind::WouldBlock => ", whose server has stopped accepting",
        ErrorKind::Other => ", which hung up, or does not speak gRPC",
        _ => "",
    }
}
