//! The kinds of failure that the errors of all nodeplug libraries share.

/// The kind of a failure, so that a caller can act on an error without parsing its message.
///
/// `nodeplug`, `nodeplug-sdk` and `nodeplug-check` re-export this type, and a kind has the same
/// meaning in each of them. To decide only whether to try again, call the error's `should_retry`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting is invalid.
    Invalid,
    /// The request conflicts with the current state, such as an earlier allocation or an existing
    /// file.
    Conflict,
    /// Another process is using the directory that the operation needs.
    InUse,
    /// Too few devices are healthy and free.
    Exhausted,
    /// The plugin is not available, so it received no call.
    Absent,
    /// The plugin did not reply in time. The call may have taken effect.
    TimedOut,
    /// The plugin replied with an error, or does not implement the call.
    Refused,
    /// The plugin closed the connection, or its reply was unusable. The call may have taken effect.
    Broken,
    /// A system call failed in this process, for example for lack of permission or of file
    /// descriptors.
    Local,
    /// A file or a directory cannot be read, created or written.
    Disk,
    /// The operation was stopped before it finished. It may have taken effect.
    Interrupted,
}

impl ErrorKind {
    /// Returns whether failures of this kind usually clear up without anyone fixing them. An
    /// error's `should_retry` is more precise, because it also considers the cause.
    pub fn is_transient(self) -> bool {
        match self {
            Self::InUse
            | Self::Exhausted
            | Self::Absent
            | Self::TimedOut
            | Self::Broken
            | Self::Interrupted => true,
            Self::Invalid | Self::Conflict | Self::Refused | Self::Local | Self::Disk => false,
        }
    }
}
