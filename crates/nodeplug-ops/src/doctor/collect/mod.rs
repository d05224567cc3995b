//! Collects a snapshot of facts. All of `doctor`'s I/O is here, each part under a deadline.
//!
//! A collector records what it saw and what it could not read, and the rules then evaluate those
//! facts. Where reading everything would be too slow, as in a large cluster, the collector calls a
//! pure function in `rules/` to choose what to read next.

pub(super) mod access;
pub(super) mod api;
pub(super) mod host;
pub(super) mod saved;
