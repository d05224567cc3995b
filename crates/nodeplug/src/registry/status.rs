//! One plugin's entry in the registry.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::model::{Capabilities, FLEX_PLUGIN_TYPE, Generation, State};

/// One plugin at one moment. Its strings are safe to print: control characters are escaped.
///
/// ```
/// fn describe(plugin: &nodeplug::PluginStatus) -> String {
///     let name = plugin.name().unwrap_or("a socket that has not answered");
///     match plugin.error() {
///         Some(error) => format!("{name} is {}: {error}", plugin.state()),
///         None => format!("{name} is {}", plugin.state()),
///     }
/// }
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PluginStatus {
    pub(crate) generation: Generation,
    pub(crate) path: PathBuf,
    pub(crate) kind: Option<String>,
    pub(crate) name: Option<String>,
    pub(crate) endpoint: Option<String>,
    pub(crate) versions: Vec<String>,
    pub(crate) state: State,
    pub(crate) active: bool,
    pub(crate) since: SystemTime,
    pub(crate) error: Option<String>,
    pub(crate) capabilities: Option<Capabilities>,
}

impl PluginStatus {
    /// Whether its first attempt to register has ended, in success or not.
    pub(super) fn has_been_tried(&self) -> bool {
        self.state != State::Pending || self.error.is_some()
    }

    /// Whether it is a socket that has not been tried. A Flexvolume driver has no handshake.
    pub(super) fn is_in_first_handshake(&self) -> bool {
        !self.has_been_tried() && self.kind() != Some(FLEX_PLUGIN_TYPE)
    }

    /// The number that identifies it for as long as it is listed. No number is used twice.
    ///
    /// Key what you keep by this and not by the path, since a replaced socket is listed beside its
    /// successor for a moment.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// The file by which it was found, as it is on disk and so not escaped.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its type, once known.
    pub fn kind(&self) -> Option<&str> {
        self.kind.as_deref()
    }

    /// Its name, once known.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// Where it serves, once known.
    pub fn endpoint(&self) -> Option<&str> {
        self.endpoint.as_deref()
    }

    /// The first 32 versions that it supports.
    pub fn versions(&self) -> &[String] {
        &self.versions
    }

    /// How far its registration has come.
    pub fn state(&self) -> State {
        self.state
    }

    /// Whether it holds its name. An unreachable instance keeps the name until another takes
    /// over.
    pub fn is_active(&self) -> bool {
        self.active
    }

    /// When it entered its state.
    pub fn since(&self) -> SystemTime {
        self.since
    }

    /// The step that failed, and why.
    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    /// What it can do, if it is a Flexvolume driver that is loaded.
    pub fn capabilities(&self) -> Option<Capabilities> {
        self.capabilities
    }
}
