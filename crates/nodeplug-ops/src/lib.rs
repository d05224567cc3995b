//! The operators' commands of the `nodeplug` program, without their flags and rendering.
//!
//! Do not depend on this crate directly. Its API can change in any release.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

pub mod doctor;
