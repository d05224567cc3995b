//! Bounds the handshakes in flight, each of which holds up to two file descriptors.

use std::sync::Arc;
use std::time::Duration;

use nodeplug_wire::connection_share;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

/// How many handshakes start at once. More would finish no sooner, and the heap would keep the
/// holes of their buffers.
const MAX_STARTING: usize = 64;
/// After this long a socket that has not answered lets the next one start.
const START_TIME: Duration = Duration::from_millis(50);

/// The right to one handshake, from `GetInfo` to the end of the handler's `register`.
pub(super) struct Slot {
    _permit: Option<OwnedSemaphorePermit>,
}

/// Retries have slots of their own, so that plugins which hang cannot keep a new one waiting.
pub(super) struct HandshakeSlots {
    first_tries: Queue,
    retries: Queue,
}

/// Clones share the slots.
#[derive(Clone)]
pub(super) struct Queue {
    slots: Arc<Semaphore>,
    starting: Arc<Semaphore>,
}

impl HandshakeSlots {
    pub(super) fn for_this_process() -> Self {
        let queue = || Queue {
            slots: Arc::new(Semaphore::new(connection_share())),
            starting: Arc::new(Semaphore::new(MAX_STARTING)),
        };
        Self {
            first_tries: queue(),
            retries: queue(),
        }
    }

    pub(super) fn queue(&self, is_retry: bool) -> Queue {
        if is_retry {
            self.retries.clone()
        } else {
            self.first_tries.clone()
        }
    }
}

// Acquiring fails only on a semaphore that has been closed, which these never are.
impl Queue {
    /// Waits for a slot. Dropping the future gives up the place in the queue.
    pub(super) async fn acquire(&self) -> Slot {
        Slot {
            _permit: self.slots.clone().acquire_owned().await.ok(),
        }
    }

    /// Waits for a slot, and makes the first call of its handshake.
    pub(super) async fn start<F: Future>(&self, call: impl FnOnce() -> F) -> (F::Output, Slot) {
        let slot = self.acquire().await;
        let place = self.starting.acquire().await;
        // The box keeps the call's state out of the thousands of tasks that may be waiting.
        let mut call = Box::pin(call());
        if let Ok(answer) = timeout(START_TIME, &mut call).await {
            return (answer, slot);
        }
        drop(place);
        (call.await, slot)
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn sockets_that_do_not_answer_delay_the_next_only_briefly() {
        let queue = Queue {
            slots: Arc::new(Semaphore::new(1000)),
            starting: Arc::new(Semaphore::new(MAX_STARTING)),
        };
        for _ in 0..MAX_STARTING {
            let queue = queue.clone();
            tokio::spawn(async move { queue.start(pending::<()>).await });
        }
        tokio::time::sleep(Duration::from_millis(1)).await;

        let asked_at = Instant::now();
        queue.start(async || ()).await;

        assert!((START_TIME / 2..=START_TIME).contains(&asked_at.elapsed()));
    }
}
