//! What only nodeplug's own programs need. No user of the libraries compiles it.

pub mod http_probe;
pub mod signals;
