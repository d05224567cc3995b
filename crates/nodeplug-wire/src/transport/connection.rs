//! The client side of the transport: an HTTP/2 connection that never reconnects, so that callers
//! can detect when it closes.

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

use super::authority::AcceptedStream;
use super::frame_header::{FrameHeader, SETTINGS};
use super::socket_path::connect_and_identify;
use nodeplug_util::FileId;

/// Limits the memory that a server's response headers can use. gRPC error messages are sent in
/// headers, so they count too.
const MAX_HEADER_BYTES: u32 = 64 << 10;

/// A gRPC connection to a Unix socket, on which a client makes its calls.
///
/// Clones share the connection, which closes when the last clone is dropped. The connection sends
/// no pings. It closes when the server sends GOAWAY, since a Go server's graceful stop waits for
/// its clients to disconnect.
#[derive(Debug, Clone)]
pub(crate) struct Connection {
    file: FileId,
    sender: http2::SendRequest<Body>,
    /// Cancelled when the server's first frame arrives, if that frame is SETTINGS.
    got_settings: CancellationToken,
    /// Cancelled when the connection closes.
    closed: CancellationToken,
    /// The task that drives the connection's I/O.
    task: Arc<AbortOnDropHandle<()>>,
}

impl Connection {
    /// Connects to `path`. Dropping the future cancels the attempt.
    ///
    /// # Errors
    ///
    /// Returns an error if connecting to the socket fails, or if the server closes the connection
    /// immediately.
    pub(crate) async fn dial(path: &Path) -> Result<Self, DialError> {
        let to_dial_error = |source| DialError::new(path, source);
        let (server, file) = connect_and_identify(path).await.map_err(to_dial_error)?;
        Self::start_http2(server, file).await.map_err(to_dial_error)
    }

    /// Connects to `path`, and sends `authority` as the `:authority` header. The value can be
    /// anything, including a socket path, which is what Go clients send. This is for testing
    /// servers.
    ///
    /// Dropping the future cancels the attempt.
    ///
    /// # Errors
    ///
    /// Returns the same errors as [`dial`](Self::dial).
    pub(crate) async fn dial_with_authority(
        path: &Path,
        authority: &str,
    ) -> Result<Self, DialError> {
        let to_dial_error = |source| DialError::new(path, source);
        let (server, file) = connect_and_identify(path).await.map_err(to_dial_error)?;

        // hyper refuses to send an invalid authority, so a relay rewrites the outgoing header.
        let (our_end, relay_end) = UnixStream::pair().map_err(to_dial_error)?;
        let rewritten = AcceptedStream::with_authority(relay_end, authority);
        tokio::spawn(relay(rewritten, server));

        Self::start_http2(our_end, file)
            .await
            .map_err(to_dial_error)
    }

    async fn start_http2(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        file: FileId,
    ) -> io::Result<Self> {
        // hyper's handshake does not wait for the server's SETTINGS frame or report its arrival, so
        // inspect the incoming bytes for that frame.
        let got_settings = CancellationToken::new();
        let mut detector = SettingsDetector {
            bytes_read: 0,
            got_settings: got_settings.clone(),
        };
        let stream = InspectReader::new(stream, move |bytes| detector.inspect(bytes));

        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .max_header_list_size(MAX_HEADER_BYTES)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(io::Error::other)?;

        let closed = CancellationToken::new();
        let cancel_on_close = closed.clone().drop_guard();
        let task = tokio::spawn(async move {
            // The error can be ignored, since the calls in flight report it.
            let _ = connection.await;
            drop(cancel_on_close);
        });

        Ok(Self {
            file,
            sender,
            got_settings,
            closed,
            task: Arc::new(AbortOnDropHandle::new(task)),
        })
    }

    /// Waits for the server's initial SETTINGS frame. Returns `false` if the connection closes
    /// first.
    ///
    /// Dropping the future has no effect.
    pub(crate) async fn wait_for_settings(&self) -> bool {
        let settings = self.got_settings.cancelled();
        self.closed.run_until_cancelled(settings).await.is_some()
    }

    /// Returns the ID of the socket file that was connected to. That file may since have been
    /// removed or replaced.
    pub(crate) fn file_id(&self) -> FileId {
        self.file
    }

    /// Returns whether the connection has closed.
    pub(crate) fn is_closed(&self) -> bool {
        self.closed.is_cancelled() || self.sender.is_closed()
    }

    /// Waits until the connection has closed. The future does not keep the connection open, and
    /// dropping the future has no effect.
    pub(crate) fn closed(&self) -> impl Future<Output = ()> + use<> {
        self.closed.clone().cancelled_owned()
    }

    /// Returns whether another clone shares the connection. Each call in flight holds a clone.
    pub(crate) fn is_shared(&self) -> bool {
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
            // tonic sets only the method's path, but HTTP/2 also requires a scheme and an
            // authority.
            let mut uri = std::mem::take(request.uri_mut()).into_parts();
            uri.scheme = Some(Scheme::HTTP);
            uri.authority = Some(Authority::from_static("localhost"));
            *request.uri_mut() = Uri::from_parts(uri)?;

            Ok(sender.send_request(request).await?)
        })
    }
}

/// Checks whether the server's first frame is SETTINGS, however its bytes are split across reads.
struct SettingsDetector {
    bytes_read: usize,
    got_settings: CancellationToken,
}

impl SettingsDetector {
    fn inspect(&mut self, bytes: &[u8]) {
        if let Some(index) = FrameHeader::KIND_OFFSET.checked_sub(self.bytes_read)
            && bytes.get(index) == Some(&SETTINGS)
        {
            self.got_settings.cancel();
        }
        self.bytes_read = self.bytes_read.saturating_add(bytes.len());
    }
}

/// Copies bytes in both directions until either side closes. The task therefore ends when the
/// [`Connection`] is dropped.
async fn relay(client: AcceptedStream, mut server: UnixStream) {
    let (mut from_client, mut to_client) = tokio::io::split(client);
    let (mut from_server, mut to_server) = server.split();
    tokio::select! {
        _ = tokio::io::copy(&mut from_client, &mut to_server) => {}
        _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
    }
}

/// The error for a failed connection to a socket.
#[derive(Debug, thiserror::Error)]
#[error("cannot connect to {}{}", path.display(), hint(source))]
pub(crate) struct DialError {
    path: PathBuf,
    source: io::Error,
}

impl DialError {
    pub(crate) fn new(path: &Path, source: io::Error) -> Self {
        Self {
            path: path.to_owned(),
            source,
        }
    }

    pub(crate) fn io_error(&self) -> &io::Error {
        &self.source
    }
}

/// Explains what an I/O error means for a Unix socket. The result is a clause that follows the
/// socket's path in the error message.
fn hint(error: &io::Error) -> &'static str {
    match error.kind() {
        ErrorKind::NotFound => ", which is missing",
        ErrorKind::ConnectionRefused => ", where no process listens",
        ErrorKind::PermissionDenied => ", which this user has no permission to open",
        // The listener's backlog is full.
        ErrorKind::WouldBlock => ", whose server has stopped accepting connections",
        // This is an error from hyper, which `start_http2` has wrapped.
        ErrorKind::Other => ", which closed the connection, or does not speak gRPC",
        _ => "",
    }
}
