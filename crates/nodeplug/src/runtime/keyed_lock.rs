use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use super::lock;

/// A lock for each key, which takes memory only while it is wanted.
#[derive(Debug, Default)]
pub(crate) struct KeyedLock(Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl KeyedLock {
    pub(crate) async fn lock(&self, key: &str) -> tokio::sync::OwnedMutexGuard<()> {
        self.mutex(key).lock_owned().await
    }

    fn mutex(&self, key: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut mutexes = lock(&self.0);
        mutexes.retain(|_, mutex| mutex.strong_count() > 0);
        let mutex = mutexes.get(key).and_then(Weak::upgrade).unwrap_or_default();
        mutexes.insert(key.into(), Arc::downgrade(&mutex));
        mutex
    }
}
