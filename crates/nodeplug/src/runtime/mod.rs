//! Helpers for the modules that do I/O: locks, sleeps, state files, redaction and log rate limits.

mod log_budget;
mod redact;
mod sleep;
mod unescape;

pub(crate) use log_budget::may_log;
pub(crate) use nodeplug_util::disk::{Revision, StateFile, WriteError};
pub(crate) use nodeplug_util::{KeyedLock, descriptor_limit, lock};
pub(crate) use redact::Redactor;
pub(crate) use sleep::sleep_until;
