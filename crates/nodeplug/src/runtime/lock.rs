use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks without regard to poison: one failed plugin must not fail all others.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
