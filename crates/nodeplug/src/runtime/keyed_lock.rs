//! Runs the work for one key in turn, and the work for different keys at once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

use super::lock::lock;

/// A lock for each key, which takes memory only while it is held or waited for.
#[derive(Debug, Default)]
pub(crate) struct KeyedLock(Mutex<HashMap<String, Weak<AsyncMutex<()>>>>);

impl KeyedLock {
    /// Waits until nobody else holds `key`. Dropping the future gives up the place in the queue.
    pub(crate) async fn lock(&self, key: &str) -> OwnedMutexGuard<()> {
        self.mutex(key).lock_owned().await
    }

    fn mutex(&self, key: &str) -> Arc<AsyncMutex<()>> {
        let mut mutexes = lock(&self.0);
        mutexes.retain(|_, mutex| mutex.strong_count() > 0);
        if let Some(mutex) = mutexes.get(key).and_then(Weak::upgrade) {
            return mutex;
        }

        let mutex = Arc::default();
        mutexes.insert(key.into(), Arc::downgrade(&mutex));
        mutex
    }
}
