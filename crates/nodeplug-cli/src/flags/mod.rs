//! Flags that several commands share.

pub(crate) mod cluster;
pub(crate) mod config;
pub(crate) mod kubectl;
pub(crate) mod root;
mod values;

pub(crate) use values::{
    Claim, NamespacedName, absolute_path, docker_size, file_mode, key_value, numeric_id, size,
    socket_path,
};
