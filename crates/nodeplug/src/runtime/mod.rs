//! Locks, sleeps, and the limits of the process and its log, for the modules that do I/O.

mod log_budget;
mod sleep;

pub(crate) use log_budget::may_log;
pub(crate) use nodeplug_wire::{KeyedLock, descriptor_limit, lock};
pub(crate) use sleep::sleep_until;
