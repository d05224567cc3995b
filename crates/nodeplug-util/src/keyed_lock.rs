//! A per-key lock: work on one key is serialized, and work on different keys runs concurrently.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

use crate::lock::lock;

/// An async mutex for each key. A mutex that no task holds or waits for is eventually removed.
#[derive(Debug)]
pub struct KeyedLock<K>(Mutex<Table<K>>);

#[derive(Debug)]
struct Table<K> {
    mutexes: HashMap<K, Weak<AsyncMutex<()>>>,
    /// Unused mutexes are removed when the table grows beyond this size. The threshold is then set
    /// to twice the number that remain, so the amortized cost per key is constant even with
    /// thousands of keys.
    prune_threshold: usize,
}

impl<K> Default for KeyedLock<K> {
    fn default() -> Self {
        Self(Mutex::new(Table {
            mutexes: HashMap::new(),
            prune_threshold: 0,
        }))
    }
}

impl<K: Hash + Eq> KeyedLock<K> {
    /// Waits until the lock for `key` is free, and acquires it. Dropping the future gives up the
    /// caller's place in the queue.
    pub async fn lock(&self, key: K) -> OwnedMutexGuard<()> {
        self.get_or_create_mutex(key).lock_owned().await
    }

    fn get_or_create_mutex(&self, key: K) -> Arc<AsyncMutex<()>> {
        let mut table = lock(&self.0);
        if table.mutexes.len() > table.prune_threshold {
            table.mutexes.retain(|_, mutex| mutex.strong_count() > 0);
            table.prune_threshold = 2 * table.mutexes.len();
        }
        if let Some(mutex) = table.mutexes.get(&key).and_then(Weak::upgrade) {
            return mutex;
        }

        let mutex = Arc::default();
        table.mutexes.insert(key, Arc::downgrade(&mutex));
        mutex
    }
}
