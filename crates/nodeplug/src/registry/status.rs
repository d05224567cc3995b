//! One plugin's entry in the registry.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::model::{Capabilities, FLEX_PLUGIN_TYPE, Generation, State};

/// The status of one plugin at one moment. Its strings are safe to print, because control
/// characters are escaped.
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
    /// Returns whether the first registration attempt has finished, successfully or not.
    pub(super) fn has_been_tried(&self) -> bool {
        self.state != State::Pending || self.error.is_some()
    }

    /// Returns whether this is a socket whose first attempt has not finished. A Flexvolume driver
    /// has no handshake.
    pub(super) fn is_in_first_handshake(&self) -> bool {
        !self.has_been_tried() && self.kind() != Some(FLEX_PLUGIN_TYPE)
    }

    /// Returns the number that identifies the plugin while it is listed. Numbers are never reused.
    ///
    /// Use this number rather than the path as a key, because a replaced socket is briefly listed
    /// together with its successor.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Returns the path at which the plugin was found. The path is not escaped.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the plugin's type, once it is known.
    pub fn kind(&self) -> Option<&str> {
        self.kind.as_deref()
    }

    /// Returns the plugin's name, once it is known.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// Returns the plugin's endpoint, once it is known.
    pub fn endpoint(&self) -> Option<&str> {
        self.endpoint.as_deref()
    }

    /// Returns the first 32 versions that the plugin supports.
    pub fn versions(&self) -> &[String] {
        &self.versions
    }

    /// Returns the plugin's registration state.
    pub fn state(&self) -> State {
        self.state
    }

    /// Returns whether this is the active instance of its name. An unreachable instance stays
    /// active until another instance takes over.
    pub fn is_active(&self) -> bool {
        self.active
    }

    /// Returns when the plugin entered its current state.
    pub fn since(&self) -> SystemTime {
        self.since
    }

    /// Returns the step that failed and its cause, if there is an error.
    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    /// Returns the capabilities of a loaded Flexvolume driver, or `None` for any other plugin.
    pub fn capabilities(&self) -> Option<Capabilities> {
        self.capabilities
    }
}
