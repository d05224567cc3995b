//! A bounded set of server connections that evicts idle connections to make room for new ones.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::lock::lock;

/// How long to wait before retrying a failed `accept`. The usual cause of a failure is that the
/// process has run out of file descriptors.
pub const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
/// How long a connection may be idle before it can be evicted for a new one. This gives a client
/// time to send its request.
const DEFAULT_IDLE_GRACE: Duration = Duration::from_millis(100);

/// The open connections of one server. Dropping the set closes them.
#[derive(Debug)]
pub struct Connections {
    limit: usize,
    idle_grace: Duration,
    /// The open connections, oldest first.
    open: Vec<OpenConnection>,
}

#[derive(Debug)]
struct OpenConnection {
    task: AbortOnDropHandle<()>,
    activity: Activity,
}

impl Connections {
    /// Creates an empty set that allows up to `limit` connections.
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            idle_grace: DEFAULT_IDLE_GRACE,
            open: Vec::new(),
        }
    }

    /// Sets how long a connection must be idle before it can be evicted. During a flood of idle
    /// clients, a new client waits this long for every `limit` idle clients that are queued ahead
    /// of it.
    #[must_use]
    pub fn idle_grace(mut self, grace: Duration) -> Self {
        self.idle_grace = grace;
        self
    }

    /// Waits until there is room, and then spawns `serve` as the task for a new connection. During
    /// the wait, further clients stay in the kernel's listen backlog, where they use none of this
    /// process's file descriptors.
    ///
    /// Dropping the future closes the new connection.
    pub async fn add(&mut self, activity: Activity, serve: impl Future + Send + 'static) {
        while !self.make_room() {
            sleep(self.idle_grace / 4).await;
        }
        lock(&activity.0).idle_since = Instant::now();
        let task = AbortOnDropHandle::new(tokio::spawn(async {
            // The result is ignored, since a failure affects only this connection.
            serve.await;
        }));
        self.open.push(OpenConnection { task, activity });
    }

    /// Evicts the oldest idle connection if the set is full. Returns whether there is room for a
    /// new connection.
    fn make_room(&mut self) -> bool {
        self.open.retain(|open| !open.task.is_finished());
        if self.open.len() < self.limit {
            return true;
        }
        let is_idle = |open: &OpenConnection| open.activity.is_idle_for(self.idle_grace);
        let Some(index) = self.open.iter().position(is_idle) else {
            return false;
        };
        self.open.remove(index);
        true
    }
}

/// Tracks whether a connection has requests in flight. Clones share the state.
#[derive(Debug, Clone)]
pub struct Activity(Arc<Mutex<Requests>>);

#[derive(Debug)]
struct Requests {
    in_flight: usize,
    idle_since: Instant,
}

impl Default for Activity {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Requests {
            in_flight: 0,
            idle_since: Instant::now(),
        })))
    }
}

impl Activity {
    /// Protects the connection from eviction until the returned guard is dropped.
    pub fn begin_request(&self) -> InFlightGuard {
        lock(&self.0).in_flight += 1;
        InFlightGuard(self.clone())
    }

    fn is_idle_for(&self, time: Duration) -> bool {
        let requests = lock(&self.0);
        requests.in_flight == 0 && requests.idle_since.elapsed() >= time
    }
}

/// A guard for a request that is in flight.
#[derive(Debug)]
pub struct InFlightGuard(Activity);

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        let mut requests = lock(&self.0.0);
        requests.in_flight -= 1;
        requests.idle_since = Instant::now();
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::sync::oneshot;
    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_idle_connection_is_closed_for_a_new_one() {
        let mut connections = Connections::new(1);
        let (mut old, serve) = oneshot::channel::<()>();
        connections.add(Activity::default(), serve).await;

        connections.add(Activity::default(), pending::<()>()).await;

        timeout(DEFAULT_IDLE_GRACE, old.closed()).await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_connection_waits_for_one_with_a_request_in_flight() {
        let mut connections = Connections::new(1);
        let activity = Activity::default();
        let _request = activity.begin_request();
        connections.add(activity, pending::<()>()).await;

        let adding = connections.add(Activity::default(), pending::<()>());

        assert!(timeout(100 * DEFAULT_IDLE_GRACE, adding).await.is_err());
    }
}
