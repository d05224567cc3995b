//! Limits the number of concurrent handshakes, each of which uses up to two file descriptors.

use std::sync::Arc;
use std::time::Duration;

use nodeplug_util::connection_limit_per_kind;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

/// The maximum number of handshakes that are starting: they have made their first call within the
/// last `MAX_STARTING_TIME`, and have had no reply yet. With a higher limit the handshakes would
/// not finish sooner, and their buffers would leave the heap fragmented.
const MAX_STARTING: usize = 64;
/// A socket that has not replied within this time stops counting against `MAX_STARTING`.
const MAX_STARTING_TIME: Duration = Duration::from_millis(50);

/// A permit for one handshake, held from `GetInfo` until the handler's `register` finishes.
pub(super) struct Slot {
    _permit: Option<OwnedSemaphorePermit>,
}

/// The handshake slots of a host. Retries have a separate queue, so that hung plugins cannot delay
/// a new plugin.
pub(super) struct HandshakeSlots {
    first_attempts: Queue,
    retries: Queue,
}

/// A queue for handshake slots. Clones share the same slots.
#[derive(Clone)]
pub(super) struct Queue {
    slots: Arc<Semaphore>,
    starting: Arc<Semaphore>,
}

impl HandshakeSlots {
    pub(super) fn for_this_process() -> Self {
        let queue = || Queue {
            slots: Arc::new(Semaphore::new(connection_limit_per_kind())),
            starting: Arc::new(Semaphore::new(MAX_STARTING)),
        };
        Self {
            first_attempts: queue(),
            retries: queue(),
        }
    }

    pub(super) fn queue(&self, is_retry: bool) -> Queue {
        if is_retry {
            self.retries.clone()
        } else {
            self.first_attempts.clone()
        }
    }
}

// Acquiring fails only on a closed semaphore, and these semaphores are never closed.
impl Queue {
    /// Waits for a slot. Dropping the future gives up the place in the queue.
    pub(super) async fn acquire(&self) -> Slot {
        Slot {
            _permit: self.slots.clone().acquire_owned().await.ok(),
        }
    }

    /// Waits for a slot, and makes the first call of its handshake.
    pub(super) async fn acquire_and_call<F: Future>(
        &self,
        call: impl FnOnce() -> F,
    ) -> (F::Output, Slot) {
        let slot = self.acquire().await;
        let starting_permit = self.starting.acquire().await;
        // Box the call, so that its state does not enlarge the thousands of tasks that may be
        // waiting.
        let mut call = Box::pin(call());
        if let Ok(reply) = timeout(MAX_STARTING_TIME, &mut call).await {
            return (reply, slot);
        }
        drop(starting_permit);
        (call.await, slot)
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn unresponsive_sockets_delay_the_next_handshake_only_briefly() {
        let queue = Queue {
            slots: Arc::new(Semaphore::new(1000)),
            starting: Arc::new(Semaphore::new(MAX_STARTING)),
        };
        for _ in 0..MAX_STARTING {
            let queue = queue.clone();
            tokio::spawn(async move { queue.acquire_and_call(pending::<()>).await });
        }
        tokio::time::sleep(Duration::from_millis(1)).await;

        let queued_at = Instant::now();
        queue.acquire_and_call(async || ()).await;

        assert!((MAX_STARTING_TIME / 2..=MAX_STARTING_TIME).contains(&queued_at.elapsed()));
    }
}
