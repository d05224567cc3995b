//! A typed client for plugins. Every call has a deadline, and every reply has a size limit.
//!
//! The host, `doctor`, `check`, the registrar and the SDK all use [`Client`], so they classify and
//! report failures in the same way. Each protocol's calls are in a separate file.

mod csi;
mod csi_volumes;
mod device;
mod dra;
mod entry_limit;
mod error;
pub mod limits;
mod registration;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::uri::PathAndQuery;
use prost::Message;
use tokio::time::{Instant, timeout};
use tonic::Request;
use tonic::client::Grpc;

pub use csi_volumes::VolumeCall;
pub use device::DeviceListStream;
pub use dra::{DraHealthStream, DraService};
use entry_limit::{EntryLimit, EntryLimitCodec};
use error::FailedStep;
pub use error::{Detail, Error};

use crate::transport::Connection;
use nodeplug_util::FileId;

/// tonic panics if a timeout does not fit in the header.
const LONGEST_GRPC_TIMEOUT: Duration = Duration::from_secs(u32::MAX as u64);

/// A gRPC connection to a Unix socket. Clones share the connection, which closes when the last
/// clone is dropped.
///
/// The client never reconnects, so [`closed`](Self::closed) can be used to detect that the server
/// has exited. Dropping the future of a call cancels that call.
///
/// # Errors
///
/// Every call returns an error if its deadline expires, the connection breaks, the server returns
/// an error status, or the reply exceeds its size limit. [`Error::kind`] distinguishes these cases.
///
/// # Examples
///
/// ```no_run
/// use std::path::Path;
///
/// use nodeplug_wire::client::{Client, Detail, Error};
///
/// # async fn example(socket: &Path) -> Result<(), Error> {
/// let client = Client::connect(socket).await?;
/// match client.get_info().await {
///     Ok(info) => println!("found plugin {:?}", info.name),
///     Err(error) if error.detail() == Detail::Unimplemented => println!("not a plugin"),
///     Err(error) => return Err(error),
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Client {
    path: Arc<Path>,
    connection: Connection,
    deadline: Option<Duration>,
    size_limit: Option<usize>,
}

impl Client {
    /// Connects to the socket at `path`. This does not wait for the server to send anything.
    ///
    /// Dropping the future cancels the connection attempt.
    ///
    /// # Errors
    ///
    /// Returns an error if the socket is missing, no process is listening on it, or a local error
    /// such as a lack of permission prevents the connection.
    pub async fn connect(path: &Path) -> Result<Self, Error> {
        let connection = Connection::dial(path).await?;
        Ok(Self::new(path, connection))
    }

    /// Connects like [`connect`](Self::connect), but sends `authority` as the `:authority` header.
    /// Use this to test whether a server accepts the values that Go clients send.
    ///
    /// Dropping the future cancels the connection attempt.
    ///
    /// # Errors
    ///
    /// Returns the same errors as [`connect`](Self::connect).
    pub async fn connect_with_authority(path: &Path, authority: &str) -> Result<Self, Error> {
        let connection = Connection::dial_with_authority(path, authority).await?;
        Ok(Self::new(path, connection))
    }

    fn new(path: &Path, connection: Connection) -> Self {
        Self {
            path: path.into(),
            connection,
            deadline: None,
            size_limit: None,
        }
    }

    /// Sets the deadline of every call, overriding the defaults in [`limits`].
    #[must_use]
    pub fn with_deadline(mut self, deadline: Duration) -> Self {
        self.deadline = Some(deadline);
        self
    }

    /// Sets the size limit in bytes of every reply, overriding the defaults in [`limits`].
    #[must_use]
    pub fn with_size_limit(mut self, bytes: usize) -> Self {
        self.size_limit = Some(bytes);
        self
    }

    /// Waits for the server's first HTTP/2 frame. This checks that the server responds without
    /// calling a method, which is useful if all of the server's methods have side effects.
    ///
    /// Dropping the future has no effect.
    ///
    /// # Errors
    ///
    /// Returns an error if the server closes the connection, or sends no HTTP/2 frame before the
    /// deadline.
    pub async fn check_speaks_grpc(&self) -> Result<(), Error> {
        let deadline = self.deadline.unwrap_or(limits::FIRST_FRAME_DEADLINE);
        match timeout(deadline, self.connection.wait_for_settings()).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(FailedStep::ClosedBeforeFirstFrame(self.path.clone()).into()),
            Err(_) => Err(FailedStep::FirstFrameTimedOut(self.path.clone()).into()),
        }
    }

    /// Returns the ID of the socket file that the client connected to. That file may since have
    /// been removed or replaced.
    pub fn file_id(&self) -> FileId {
        self.connection.file_id()
    }

    /// Returns whether the connection has closed.
    pub fn is_closed(&self) -> bool {
        self.connection.is_closed()
    }

    /// Waits until the connection has closed. The future does not keep the connection open, and
    /// dropping the future has no effect.
    pub fn closed(&self) -> impl Future<Output = ()> + use<> {
        self.connection.closed()
    }

    /// Returns whether another clone shares the connection. Each call in flight holds a clone.
    pub fn is_shared(&self) -> bool {
        self.connection.is_shared()
    }

    fn size_limit_or(&self, default: usize) -> usize {
        self.size_limit.unwrap_or(default)
    }

    /// Makes a call that has one reply, and sends its deadline to the server as `grpc-timeout`. A
    /// server that honours the header stops working on a call that nobody waits for any more.
    async fn call<Reply: Message + Default + 'static>(
        &self,
        method: Method,
        mut request: Request<impl Message + 'static>,
    ) -> Result<Reply, Error> {
        let deadline = self.deadline.unwrap_or(method.deadline);
        request.set_timeout(deadline.min(LONGEST_GRPC_TIMEOUT));
        let (path, codec) = (
            PathAndQuery::from_static(method.path),
            EntryLimitCodec::new(method.entry_limits),
        );
        let (mut client, started) = (self.grpc_client(method.size_limit), Instant::now());
        let method = method.name();
        match timeout(deadline, client.unary(request, path, codec)).await {
            Ok(Ok(response)) => Ok(response.into_inner()),
            // A server that enforces the deadline may respond before our own timer is polled.
            Ok(Err(status)) if started.elapsed() < deadline => {
                Err(Error::from_status(method, status))
            }
            _ => Err(FailedStep::TimedOut { method, deadline }.into()),
        }
    }

    fn grpc_client(&self, default_size_limit: usize) -> Grpc<Connection> {
        let limit = self.size_limit_or(default_size_limit);
        Grpc::new(self.connection.clone()).max_decoding_message_size(limit)
    }
}

/// A gRPC method, with the default limits on its reply.
#[derive(Clone, Copy)]
struct Method {
    path: &'static str,
    deadline: Duration,
    size_limit: usize,
    entry_limits: &'static [EntryLimit],
}

impl Method {
    /// Describes a method whose reply is small.
    const fn new(path: &'static str, deadline: Duration) -> Self {
        Self {
            path,
            deadline,
            size_limit: limits::MAX_MESSAGE_BYTES,
            entry_limits: &[],
        }
    }

    /// Allows a larger reply, which contains lists.
    const fn with_lists(mut self, size_limit: usize, entry_limits: &'static [EntryLimit]) -> Self {
        (self.size_limit, self.entry_limits) = (size_limit, entry_limits);
        self
    }

    fn name(self) -> &'static str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}
