//! What a plugin says of itself in the handshake, and what it is told in return.

use std::path::PathBuf;

/// The number of one socket, from its appearance to its removal. No number is used twice.
pub(crate) type Generation = u64;

/// A plugin's answer to `GetInfo`, with the endpoint filled in.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Info {
    pub(crate) kind: String,
    pub(crate) name: String,
    pub(crate) endpoint: PathBuf,
    pub(crate) versions: Vec<String>,
}

/// What a plugin is told: success, or the reason for a failure.
pub(crate) type RegistrationStatus = Result<(), String>;
