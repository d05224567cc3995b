//! The states in which a check can find a mount.

use std::path::Path;

use rustix::io::Errno;

/// The result of checking a mount.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Health {
    Working,
    /// Nothing is mounted at the path.
    NotMounted,
    /// Every system call on the mount fails with this error.
    Dead(Errno),
    /// The mount's server currently fails with this error. Remounting would permanently break the
    /// mount for the programs that use it.
    Failing(Errno),
    /// The mount at the path is not the one that the driver created.
    Foreign,
    /// The mount did not respond in time.
    Unresponsive,
}

impl Health {
    /// Returns whether the mount exists, and either works or may recover on its own.
    pub(crate) fn is_alive(self) -> bool {
        matches!(self, Self::Working | Self::Unresponsive | Self::Failing(_))
    }

    /// Describes the problem with the mount at `target` and how to fix it. Returns `None` if the
    /// mount's state needs no explanation.
    pub(crate) fn describe(self, target: &Path) -> Option<String> {
        match self {
            Self::Working | Self::NotMounted => None,
            Self::Dead(error) => Some(format!(
                "the mount at {target:?} is dead: {error}. Mount the volume again to repair it, \
                 and then restart whatever uses it"
            )),
            Self::Failing(error) => Some(format!(
                "the mount at {target:?} is failing: {error}. Check its server or its disk; if it \
                 does not recover, stop whatever uses it, unmount it and mount it again"
            )),
            Self::Foreign => Some(format!(
                "something other than this volume is mounted at {target:?}; unmount that first"
            )),
            Self::Unresponsive => Some(format!(
                "the mount at {target:?} is not responding; check its server or its disk"
            )),
        }
    }
}
