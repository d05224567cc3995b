//! Locks, sleeps and the process's limits, for the modules that do I/O.

mod descriptors;
mod keyed_lock;
mod lock;
mod sleep;

pub(crate) use descriptors::descriptor_limit;
pub(crate) use keyed_lock::KeyedLock;
pub(crate) use lock::lock;
pub(crate) use sleep::sleep_until;
