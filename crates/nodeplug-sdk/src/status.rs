use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::stream::{BoxStream, Stream, StreamExt};
use tokio::sync::watch;

/// How a plugin stands with its host.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// No host has given a verdict on the present socket.
    Waiting,
    /// The host has confirmed the registration.
    Registered,
    /// The host refused it, for this reason. This lasts through the retries, until one succeeds.
    Refused(String),
    /// Another live instance has taken the socket's path. This one takes it back if that one leaves.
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

/// The present [`Status`], then each new one, until the plugin stops. A slow reader skips to the latest.
pub struct StatusStream(BoxStream<'static, Status>);

#[derive(Debug, Clone)]
pub(crate) struct Reporter(pub(crate) watch::Sender<Status>);

impl Reporter {
    pub(crate) fn new() -> Self {
        Self(watch::Sender::new(Status::Waiting))
    }

    pub(crate) fn set(&self, status: Status) {
        self.0
            .send_if_modified(|old| std::mem::replace(old, status) != *old);
    }

    pub(crate) fn stream(&self) -> StatusStream {
        StatusStream::new(self.0.subscribe())
    }
}

impl StatusStream {
    fn new(mut receiver: watch::Receiver<Status>) -> Self {
        receiver.mark_changed();
        let changes = futures_util::stream::unfold(receiver, async |mut receiver| {
            receiver.changed().await.ok()?;
            let status = receiver.borrow_and_update().clone();
            Some((status, receiver))
        });
        Self(changes.fuse().boxed())
    }

    /// Waits for the next status. Dropping the future loses none.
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
