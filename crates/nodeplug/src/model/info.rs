//! The data exchanged in the handshake: the plugin's description and its registration status.

use std::path::PathBuf;

/// The number that identifies one socket from its creation to its removal. Numbers are never
/// reused.
pub(crate) type Generation = u64;

/// A plugin's reply to `GetInfo`, with the default endpoint filled in.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Info {
    pub(crate) kind: String,
    pub(crate) name: String,
    pub(crate) endpoint: PathBuf,
    pub(crate) versions: Vec<String>,
}

/// The status sent to a plugin: success, or an error message.
pub(crate) type RegistrationStatus = Result<(), String>;
