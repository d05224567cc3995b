//! Tests for CSI migration: the commands, the annotation that a host publishes, and the library's
//! router.

mod annotation;
mod conversion;
mod for_apply;
mod memory;
mod routes;
mod translate;
mod upgrade;
