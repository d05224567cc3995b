//! Code that only nodeplug's own programs need. It is behind the `program` feature, so users of the
//! libraries do not compile it.

pub mod http_probe;
pub mod log_queue;
pub mod signals;
mod tcp;
