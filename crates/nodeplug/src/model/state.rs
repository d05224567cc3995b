//! The public names for where a plugin stands, and for why it leaves.

use std::fmt;

/// How far a plugin's registration has come, as the [`Registry`](crate::Registry) shows it.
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
    /// It is being registered, or waits for something other than itself.
    Pending,
    /// It is usable, as the active instance of its name or as a standby.
    Registered,
    /// Its socket is there, but that socket or its endpoint is dead. It is not deregistered.
    Unreachable,
    /// A step of its registration failed, and will be tried again.
    Failed,
    /// The socket serves no registration API.
    Ignored,
}

impl State {
    /// The state in lower case.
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

/// Why an instance is deregistered. [`Handler::deregister`](crate::Handler::deregister) gets one.
///
/// ```
/// use nodeplug::Reason;
///
/// fn describe(reason: Reason) -> &'static str {
///     match reason {
///         Reason::Removed => "was uninstalled",
///         Reason::Replaced => "has restarted",
///         _ => "was let go",
///     }
/// }
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// Its socket was removed.
    Removed,
    /// Another socket took its path.
    Replaced,
    /// The handler refused it, in `activate` or later. The host will register it again.
    Refused,
}
