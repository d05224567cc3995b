//! Typed calls to a plugin, each under a deadline and with a size limit on its reply.
//!
//! The host, `doctor`, `check`, the registrar and the SDK all call through [`Client`], so they
//! agree on what a failure is and how it reads. Each protocol's calls are in a file of their own.

mod counted;
mod csi;
mod csi_volumes;
mod device;
mod dra;
mod error;
pub mod limits;
mod registration;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::uri::PathAndQuery;
use prost::Message;
use tokio::time::timeout;
use tonic::client::Grpc;
use tonic::{Request, Response, Status};

use counted::{Counted, EntryLimit};
pub use csi_volumes::VolumeCall;
pub use device::DeviceLists;
pub use dra::DraService;
use error::Step;
pub use error::{Error, ErrorKind};

use crate::transport::{Connection, FileId};

/// One connection to a socket. Clones share it, and it closes with the last of them.
///
/// It never connects again by itself, so the end of the server shows in [`closed`](Self::closed).
/// Dropping the future of a call cancels that call.
///
/// # Errors
///
/// Every call fails if its deadline passes, the connection breaks, the server answers with an error
/// or the reply is over its size limit. [`Error::kind`] says which it was.
///
/// # Examples
///
/// ```no_run
/// use std::path::Path;
///
/// use nodeplug_wire::client::{Client, Error, ErrorKind};
///
/// # async fn example(socket: &Path) -> Result<(), Error> {
/// let client = Client::connect(socket).await?;
/// match client.get_info().await {
///     Ok(info) => println!("{:?} is there", info.name),
///     Err(error) if error.kind() == ErrorKind::Unimplemented => println!("no plugin is there"),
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
    /// Connects to the socket at `path`. This does not wait for the server to say anything.
    ///
    /// Dropping the future abandons the attempt.
    ///
    /// # Errors
    ///
    /// Fails if the socket is missing, no process listens, or something on our side is in the way.
    pub async fn connect(path: &Path) -> Result<Self, Error> {
        let connection = Connection::dial(path).await?;
        Ok(Self::new(path, connection))
    }

    /// Connects with any `:authority`, to see whether the server takes what a Go client sends.
    ///
    /// Dropping the future abandons the attempt.
    ///
    /// # Errors
    ///
    /// Fails as [`connect`](Self::connect) does.
    pub async fn connect_as(path: &Path, authority: &str) -> Result<Self, Error> {
        let connection = Connection::dial_as(path, authority).await?;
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

    /// Gives every call this deadline, in place of its own from [`limits`].
    #[must_use]
    pub fn with_deadline(mut self, deadline: Duration) -> Self {
        self.deadline = Some(deadline);
        self
    }

    /// Gives every reply this size limit in bytes, in place of its own from [`limits`].
    #[must_use]
    pub fn with_size_limit(mut self, bytes: usize) -> Self {
        self.size_limit = Some(bytes);
        self
    }

    /// Waits until the server shows that it speaks HTTP/2, where no harmless call would show it.
    ///
    /// Dropping the future has no effect.
    ///
    /// # Errors
    ///
    /// Fails if the server hangs up, or sends no HTTP/2 before the deadline.
    pub async fn expect_grpc(&self) -> Result<(), Error> {
        let deadline = self.deadline.unwrap_or(limits::HANDSHAKE_DEADLINE);
        match timeout(deadline, self.connection.speaks_http2()).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(Step::HungUp(self.path.clone()).into()),
            Err(_) => Err(Step::Silent(self.path.clone()).into()),
        }
    }

    /// The socket that it is connected to, which may have left its path since.
    pub fn file(&self) -> FileId {
        self.connection.file()
    }

    /// Whether the connection has ended.
    pub fn is_closed(&self) -> bool {
        self.connection.is_closed()
    }

    /// Returns once the connection has ended. The future does not keep it open, and dropping the
    /// future has no effect.
    pub fn closed(&self) -> impl Future<Output = ()> + use<> {
        self.connection.closed()
    }

    /// Whether another clone keeps the connection open, as one does during each call.
    pub fn is_shared(&self) -> bool {
        self.connection.is_shared()
    }

    fn size_limit_or(&self, default: usize) -> usize {
        self.size_limit.unwrap_or(default)
    }

    /// Sends a request whose reply holds lists, which the generated clients would not bound.
    async fn send_counted<Reply: Message + Default + 'static>(
        &self,
        path: &'static str,
        request: impl Message + 'static,
        default_size_limit: usize,
        limits: &'static [EntryLimit],
    ) -> Result<Response<Reply>, Status> {
        let path = PathAndQuery::from_static(path);
        self.grpc(default_size_limit)
            .unary(Request::new(request), path, Counted::new(limits))
            .await
    }

    fn grpc(&self, default_size_limit: usize) -> Grpc<Connection> {
        let limit = self.size_limit_or(default_size_limit);
        Grpc::new(self.connection.clone()).max_decoding_message_size(limit)
    }

    /// Waits for the reply to `method`, which errors name.
    async fn call<T>(
        &self,
        method: &'static str,
        default_deadline: Duration,
        reply: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, Error> {
        let deadline = self.deadline.unwrap_or(default_deadline);
        match timeout(deadline, reply).await {
            Ok(Ok(response)) => Ok(response.into_inner()),
            Ok(Err(status)) => Err(Error::from_status(method, status)),
            Err(_) => Err(Step::TimedOut { method, deadline }.into()),
        }
    }
}
