//! Flags that several commands share.

pub(crate) mod cluster;
pub(crate) mod kubectl;
pub(crate) mod root;
mod values;

pub(crate) use values::{Claim, NamespacedName, absolute_path, key_value, size, socket_path};
