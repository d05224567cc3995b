//! Serves so that the calls in flight outlive their socket.

use std::convert::Infallible;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::connections::Activity;
use super::listener::Listener;
use super::serve::{GrpcService, serve_connection};

/// The connections of one socket after another. Dropping it closes them all at once.
#[derive(Debug)]
pub struct Drain {
    deadline: Duration,
    connections: JoinSet<hyper::Result<()>>,
}

impl Drain {
    /// `deadline` is how long a connection may outlive the [`serve`](Self::serve) that took it.
    pub fn within(deadline: Duration) -> Self {
        Self {
            deadline,
            connections: JoinSet::new(),
        }
    }

    /// Serves `service` on `listener`.
    ///
    /// When the future is dropped, each connection takes no new call, and closes after its last.
    pub async fn serve(&mut self, listener: Listener, service: impl GrpcService) -> Infallible {
        let dropped = CancellationToken::new();
        let _cancel_on_drop = dropped.clone().drop_guard();

        loop {
            let stream = tokio::select! {
                stream = listener.accept_raw() => stream,
                // A finished task stays in the set until it is joined.
                Some(_) = self.connections.join_next() => continue,
            };

            let (dropped, deadline) = (dropped.clone(), self.deadline);
            let closing = async move {
                dropped.cancelled().await;
                deadline
            };
            let activity = Activity::default();
            let connection = serve_connection(stream, service.clone(), activity, closing);
            self.connections.spawn(connection);
        }
    }

    /// Returns once every connection has closed. Dropping the future has no effect.
    pub async fn finished(&mut self) {
        while self.connections.join_next().await.is_some() {}
    }
}
