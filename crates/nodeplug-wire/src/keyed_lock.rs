//! Runs the work for one key in turn, and the work for different keys at once.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

use crate::lock::lock;

/// A lock for each key. One that is neither held nor waited for is forgotten in time.
#[derive(Debug)]
pub struct KeyedLock<K>(Mutex<Table<K>>);

#[derive(Debug)]
struct Table<K> {
    mutexes: HashMap<K, Weak<AsyncMutex<()>>>,
    /// The size at which the unused ones are cleared out. It doubles with what is left, so that
    /// thousands of keys at once cost no more for each than a few do.
    clear_at: usize,
}

impl<K> Default for KeyedLock<K> {
    fn default() -> Self {
        Self(Mutex::new(Table {
            mutexes: HashMap::new(),
            clear_at: 0,
        }))
    }
}

impl<K: Hash + Eq> KeyedLock<K> {
    /// Waits until nobody else holds `key`. Dropping the future gives up the place in the queue.
    pub async fn lock(&self, key: K) -> OwnedMutexGuard<()> {
        self.mutex(key).lock_owned().await
    }

    fn mutex(&self, key: K) -> Arc<AsyncMutex<()>> {
        let mut table = lock(&self.0);
        if table.mutexes.len() > table.clear_at {
            table.mutexes.retain(|_, mutex| mutex.strong_count() > 0);
            table.clear_at = 2 * table.mutexes.len();
        }
        if let Some(mutex) = table.mutexes.get(&key).and_then(Weak::upgrade) {
            return mutex;
        }

        let mutex = Arc::default();
        table.mutexes.insert(key, Arc::downgrade(&mutex));
        mutex
    }
}
