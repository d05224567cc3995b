//! The public enums for a plugin's state and for the reason that it is deregistered.

use std::fmt;

/// The registration state of a plugin, as the [`Registry`](crate::Registry) shows it.
///
/// ```
/// use nodeplug::{PluginStatus, State};
///
/// fn needs_attention(plugin: &PluginStatus) -> bool {
///     matches!(plugin.state(), State::Failed | State::Unreachable)
/// }
/// assert_eq!(State::Unreachable.to_string(), "unreachable");
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// The plugin is being registered, or is waiting for an external dependency.
    Pending,
    /// The plugin is usable, as the active instance of its name or as a standby.
    Registered,
    /// The socket file exists, but the socket or the endpoint does not respond. The host does not
    /// deregister the plugin for that reason.
    Unreachable,
    /// A registration step failed, and will be retried.
    Failed,
    /// The socket does not serve the registration API.
    Ignored,
}

impl State {
    /// Returns the name of the state in lower case.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Registered => "registered",
            Self::Unreachable => "unreachable",
            Self::Failed => "failed",
            Self::Ignored => "ignored",
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// Why an instance is deregistered. The host passes this to
/// [`Handler::deregister`](crate::Handler::deregister).
///
/// ```
/// use nodeplug::Reason;
///
/// fn describe(reason: Reason) -> &'static str {
///     match reason {
///         Reason::Removed => "was uninstalled",
///         Reason::Replaced => "has restarted",
///         _ => "was deregistered",
///     }
/// }
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// The instance's socket was removed.
    Removed,
    /// A new socket replaced the instance's socket at the same path.
    Replaced,
    /// The handler refused the instance, in `activate` or later. The host will retry registration.
    Refused,
}
