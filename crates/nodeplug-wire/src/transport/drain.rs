//! A server with graceful shutdown: calls in flight can finish after the listener has been dropped.

use std::convert::Infallible;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::listener::Listener;
use super::serve::{GrpcService, serve_connection};
use nodeplug_util::Activity;

/// A gRPC server that drains its connections, which means that it lets their calls in flight
/// finish. It owns the connections accepted by every call to [`serve`](Self::serve). Dropping it
/// closes them all immediately.
#[derive(Debug)]
pub struct Drain {
    deadline: Duration,
    connections: JoinSet<hyper::Result<()>>,
}

impl Drain {
    /// Creates an empty `Drain`. `deadline` is how long a connection may stay open after the
    /// [`serve`](Self::serve) future that accepted it has been dropped.
    pub fn with_deadline(deadline: Duration) -> Self {
        Self {
            deadline,
            connections: JoinSet::new(),
        }
    }

    /// Serves `service` on `listener`.
    ///
    /// When the future is dropped, each connection stops accepting new calls, and closes once its
    /// calls in flight have finished.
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

    /// Waits until every connection has closed. Dropping the future has no effect.
    pub async fn wait_until_closed(&mut self) {
        while self.connections.join_next().await.is_some() {}
    }
}
