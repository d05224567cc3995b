//! What scripts and manifests may rely on: the released commands, flags, JSON keys and routes.
//!
//! Each release adds its new interfaces to these tests. An existing expectation must never be
//! changed or removed.

mod flags;
mod json;
mod routes;
mod shape;
