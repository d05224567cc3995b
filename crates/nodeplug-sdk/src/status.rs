//! A plugin's registration status, and the stream that reports it.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use nodeplug_util::backoff::Backoff;
use tokio::sync::watch;

/// The back-off between retries while the status is [`Status::Refused`].
pub(crate) const REFUSAL_BACKOFF: Backoff =
    Backoff::new(Duration::from_secs(1), Duration::from_secs(30));

/// Whether a plugin is registered with its host, and if not, why.
///
/// `Display` prints a short phrase that suits a log line or the body of a readiness probe.
///
/// ```
/// use nodeplug_sdk::Status;
///
/// fn readiness(status: &Status) -> Result<(), String> {
///     match status {
///         Status::Registered => Ok(()),
///         other => Err(other.to_string()),
///     }
/// }
///
/// assert_eq!(readiness(&Status::Waiting).unwrap_err(), "waiting for the kubelet");
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// No host has accepted or refused the current socket yet.
    Waiting,
    /// The host has confirmed the registration.
    Registered,
    /// The host refused the plugin, for this reason. The status stays the same during retries,
    /// until one succeeds.
    Refused(String),
    /// Another running instance has taken over the socket's path. This instance takes the path back
    /// if the other one exits.
    StandingBy,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Waiting => f.write_str("waiting for the kubelet"),
            Self::Registered => f.write_str("registered"),
            Self::StandingBy => f.write_str("standing by, since another instance has the socket"),
            Self::Refused(reason) => write!(f, "refused: {reason}"),
        }
    }
}

/// Yields the current [`Status`] and then each change, until the plugin stops.
///
/// A slow reader skips to the latest status.
///
/// ```no_run
/// # async fn example(registration: nodeplug_sdk::Registration) {
/// let mut statuses = registration.status();
/// tokio::spawn(registration.run("/registration", std::future::pending()));
/// while let Some(status) = statuses.next().await {
///     println!("{status}");
/// }
/// # }
/// ```
pub struct StatusStream(BoxStream<'static, Status>);

impl StatusStream {
    fn new(mut receiver: watch::Receiver<Status>) -> Self {
        // Make the current status the first item.
        receiver.mark_changed();
        let changes = stream::unfold(receiver, async |mut receiver| {
            if receiver.changed().await.is_err() {
                return None;
            }
            let status = receiver.borrow_and_update().clone();
            Some((status, receiver))
        });
        Self(changes.fuse().boxed())
    }

    /// Waits for the next status. `None` means that the plugin has stopped.
    ///
    /// Dropping the future loses no status.
    pub async fn next(&mut self) -> Option<Status> {
        self.0.next().await
    }
}

impl Stream for StatusStream {
    type Item = Status;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Status>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for StatusStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StatusStream").finish_non_exhaustive()
    }
}

/// The sending side of a plugin's [`StatusStream`]s. The streams end when the last clone is
/// dropped.
#[derive(Debug, Clone)]
pub(crate) struct StatusSender(watch::Sender<Status>);

impl StatusSender {
    pub(crate) fn new() -> Self {
        Self(watch::Sender::new(Status::Waiting))
    }

    /// Sets the status, and returns whether it changed. Readers are woken only on a change.
    pub(crate) fn set(&self, status: Status) -> bool {
        self.0.send_if_modified(|current| {
            let has_changed = *current != status;
            *current = status;
            has_changed
        })
    }

    pub(crate) fn is_refused(&self) -> bool {
        matches!(*self.0.borrow(), Status::Refused(_))
    }

    pub(crate) fn subscribe(&self) -> StatusStream {
        StatusStream::new(self.0.subscribe())
    }
}
