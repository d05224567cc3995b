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
use tokio::net::UnixStream;
use tokio_util::io::InspectReader;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::body::Body;

use super::authority::Accepted;
use super::frame_header::{FrameHeader, SETTINGS};
use super::socket_file::FileId;
use super::socket_path::connect_and_identify;

/// Bounds the memory that a server's headers can take, error messages included.
const MAX_HEADER_BYTES: u32 = 64 << 10;

/// A gRPC connection to a Unix socket, for any client in [`proto`](crate::proto).
///
/// Clones share the connection, which closes with the last of them. It sends no pings, and it
/// closes itself when the server says GOAWAY, since a Go server's graceful stop waits for that.
#[derive(Debug, Clone)]
pub struct Connection {
    file: FileId,
    sender: http2::SendRequest<Body>,
    /// Is cancelled when the server's first frame turns out to be SETTINGS.
    got_settings: CancellationToken,
    /// Is cancelled when the connection ends.
    closed: CancellationToken,
    /// The task that moves the connection's bytes.
    task: Arc<AbortOnDropHandle<()>>,
}

impl Connection {
    /// Connects to `path`. Dropping the future abandons the attempt.
    ///
    /// # Errors
    ///
    /// Fails if the socket cannot be connected to, or the server hangs up at once.
    pub async fn dial(path: &Path) -> Result<Self, DialError> {
        let failed = |source| DialError::new(path, source);
        let (server, file) = connect_and_identify(path).await.map_err(failed)?;
        Self::start_http2(server, file).await.map_err(failed)
    }

    /// Connects with any `:authority`, even a path, as Go clients do. This is for testing a server.
    ///
    /// Dropping the future abandons the attempt.
    ///
    /// # Errors
    ///
    /// Fails as [`dial`](Self::dial) does.
    pub async fn dial_as(path: &Path, authority: &str) -> Result<Self, DialError> {
        let failed = |source| DialError::new(path, source);
        let (server, file) = connect_and_identify(path).await.map_err(failed)?;

        // hyper sends only a valid authority, so a relay rewrites the header on its way out.
        let (our_end, relay_end) = UnixStream::pair().map_err(failed)?;
        let rewritten = Accepted::with_authority(relay_end, authority);
        tokio::spawn(relay(rewritten, server));

        Self::start_http2(our_end, file).await.map_err(failed)
    }

    async fn start_http2(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        file: FileId,
    ) -> io::Result<Self> {
        // hyper's handshake does not wait for the server, and does not tell when it has spoken.
        let got_settings = CancellationToken::new();
        let mut first_frame = FirstFrame {
            bytes_read: 0,
            got_settings: got_settings.clone(),
        };
        let stream = InspectReader::new(stream, move |bytes| first_frame.inspect(bytes));

        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .max_header_list_size(MAX_HEADER_BYTES)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(io::Error::other)?;

        let closed = CancellationToken::new();
        let announce_close = closed.clone().drop_guard();
        let task = tokio::spawn(async move {
            // The calls in flight report the cause of a failure.
            let _ = connection.await;
            drop(announce_close);
        });

        Ok(Self {
            file,
            sender,
            got_settings,
            closed,
            task: Arc::new(AbortOnDropHandle::new(task)),
        })
    }

    /// Waits until the server has shown that it speaks HTTP/2, or the connection has ended.
    ///
    /// Dropping the future has no effect.
    pub async fn speaks_http2(&self) -> bool {
        let settings = self.got_settings.cancelled();
        self.closed.run_until_cancelled(settings).await.is_some()
    }

    /// The socket that it was made to, which may have left its path since.
    pub fn file(&self) -> FileId {
        self.file
    }

    /// Whether the connection has ended.
    pub fn is_closed(&self) -> bool {
        self.closed.is_cancelled() || self.sender.is_closed()
    }

    /// Returns once the connection has ended. The future does not keep it open, and dropping the
    /// future has no effect.
    pub fn closed(&self) -> impl Future<Output = ()> + use<> {
        self.closed.clone().cancelled_owned()
    }

    /// Whether another clone keeps it open, as one does during each call.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.task) > 1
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
            // tonic gives only the method's path, and HTTP/2 also needs a scheme and an authority.
            let mut uri = std::mem::take(request.uri_mut()).into_parts();
            uri.scheme = Some(Scheme::HTTP);
            uri.authority = Some(Authority::from_static("localhost"));
            *request.uri_mut() = Uri::from_parts(uri)?;

            Ok(sender.send_request(request).await?)
        })
    }
}

/// Looks for the type of the server's first frame, in reads of any size.
struct FirstFrame {
    bytes_read: usize,
    got_settings: CancellationToken,
}

impl FirstFrame {
    fn inspect(&mut self, bytes: &[u8]) {
        if let Some(index) = FrameHeader::KIND_OFFSET.checked_sub(self.bytes_read)
            && bytes.get(index) == Some(&SETTINGS)
        {
            self.got_settings.cancel();
        }
        self.bytes_read = self.bytes_read.saturating_add(bytes.len());
    }
}

/// Copies in both directions until either side closes, so it ends with the [`Connection`].
async fn relay(client: Accepted, mut server: UnixStream) {
    let (mut from_client, mut to_client) = tokio::io::split(client);
    let (mut from_server, mut to_server) = server.split();
    tokio::select! {
        _ = tokio::io::copy(&mut from_client, &mut to_server) => {}
        _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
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
    /// For a failed [`connect`](crate::connect) to `path`.
    pub fn new(path: &Path, source: io::Error) -> Self {
        Self {
            path: path.to_owned(),
            source,
        }
    }

    /// The system's reason.
    pub fn io_error(&self) -> &io::Error {
        &self.source
    }
}

/// What the system's error means for a Unix socket, as a clause to follow its path.
fn hint(error: &io::Error) -> &'static str {
    match error.kind() {
        ErrorKind::NotFound => ", which is missing",
        ErrorKind::ConnectionRefused => ", where no process listens",
        ErrorKind::PermissionDenied => ", which this user is forbidden to open",
        // The listener's backlog is full.
        ErrorKind::WouldBlock => ", whose server has stopped accepting",
        // The error is hyper's, from `start_http2`.
        ErrorKind::Other => ", which hung up, or does not speak gRPC",
        _ => "",
    }
}
