//! What scripts and manifests may rely on: the released commands, flags, JSON keys and routes.
//!
//! A release adds to these tests. Nothing that they hold is ever changed or removed.

mod flags;
mod form;
mod json;
mod routes;
