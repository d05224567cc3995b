//! Bounds the handshakes in flight, each of which holds up to two file descriptors.

use std::sync::Arc;

use nodeplug_wire::connection_share;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The right to one handshake, from `GetInfo` to the end of the handler's `register`.
pub(super) struct Slot {
    _permit: Option<OwnedSemaphorePermit>,
}

/// Retries have slots of their own, so that plugins which hang cannot keep a new one waiting.
pub(super) struct HandshakeSlots {
    first_tries: Arc<Semaphore>,
    retries: Arc<Semaphore>,
}

impl HandshakeSlots {
    pub(super) fn for_this_process() -> Self {
        Self {
            first_tries: Arc::new(Semaphore::new(connection_share())),
            retries: Arc::new(Semaphore::new(connection_share())),
        }
    }

    /// Waits for a slot. Dropping the future gives up the place in the queue.
    pub(super) fn acquire(&self, is_retry: bool) -> impl Future<Output = Slot> + use<> {
        let slots = if is_retry {
            &self.retries
        } else {
            &self.first_tries
        };
        let permit = slots.clone().acquire_owned();
        // It fails only on a semaphore that has been closed, which these never are.
        async {
            Slot {
                _permit: permit.await.ok(),
            }
        }
    }
}
