//! A bounded set of connections, in which idle ones make room for new ones.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::lock::lock;

/// How long a client has for its request, before a newer client can take its place.
const GRACE: Duration = Duration::from_millis(100);

/// The connections of one server. Dropping it closes them.
#[derive(Debug)]
pub struct Connections {
    limit: usize,
    grace: Duration,
    /// Oldest first.
    open: Vec<Open>,
}

#[derive(Debug)]
struct Open {
    task: AbortOnDropHandle<()>,
    activity: Activity,
}

impl Connections {
    /// An empty set, with room for `limit`.
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            grace: GRACE,
            open: Vec::new(),
        }
    }

    /// Sets how long a connection must be idle before a newer one may take its place. A flood of
    /// idle clients delays a new client by this time for every `limit` of them.
    #[must_use]
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = grace;
        self
    }

    /// Serves a connection in a task, once there is room. Meanwhile further clients wait in the
    /// kernel's backlog, where they take none of our descriptors.
    ///
    /// Dropping the future closes that connection.
    pub async fn add(&mut self, activity: Activity, serve: impl Future + Send + 'static) {
        while !self.make_room() {
            sleep(self.grace / 4).await;
        }
        lock(&activity.0).idle_since = Instant::now();
        let task = AbortOnDropHandle::new(tokio::spawn(async {
            // A connection that fails only ends.
            serve.await;
        }));
        self.open.push(Open { task, activity });
    }

    /// Closes the oldest idle connection if need be, and says whether there is room.
    fn make_room(&mut self) -> bool {
        self.open.retain(|open| !open.task.is_finished());
        if self.open.len() < self.limit {
            return true;
        }
        let is_idle = |open: &Open| open.activity.is_idle_for(self.grace);
        let Some(index) = self.open.iter().position(is_idle) else {
            return false;
        };
        self.open.remove(index);
        true
    }
}

/// Whether a connection has a request in flight. Clones share it.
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
    /// Keeps the connection from being closed for a newer one, until the result is dropped.
    pub fn begin_request(&self) -> InFlight {
        lock(&self.0).in_flight += 1;
        InFlight(self.clone())
    }

    fn is_idle_for(&self, time: Duration) -> bool {
        let requests = lock(&self.0);
        requests.in_flight == 0 && requests.idle_since.elapsed() >= time
    }
}

/// A request that has not been answered.
#[derive(Debug)]
pub struct InFlight(Activity);

impl Drop for InFlight {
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

        timeout(GRACE, old.closed()).await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_connection_waits_for_one_with_a_request_in_flight() {
        let mut connections = Connections::new(1);
        let activity = Activity::default();
        let _request = activity.begin_request();
        connections.add(activity, pending::<()>()).await;

        let adding = connections.add(Activity::default(), pending::<()>());

        assert!(timeout(100 * GRACE, adding).await.is_err());
    }
}
