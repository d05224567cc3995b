//! What only nodeplug's own programs need. No user of the libraries compiles it.

pub mod http_probe;
pub mod log_queue;
pub mod signals;
mod tcp;
