use std::fmt;

/// Where a plugin stands.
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

/// Why an instance is deregistered.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// Its socket was removed.
    Removed,
    /// Another socket took its path.
    Replaced,
    /// The handler refused to activate it. The host will register it again.
    Refused,
}
