//! The counts that a program can export as metrics.

/// Values for monitoring. All counts except [`watches`](Self::watches) only increase.
///
/// ```
/// fn print_metrics(registry: &nodeplug::Registry) {
///     let statistics = registry.statistics();
///     println!("plugin_failures_total {}", statistics.failures());
///     println!("inotify_watches {}", statistics.watches());
/// }
/// ```
#[derive(Debug, Clone, Copy, Default)]
pub struct Statistics {
    pub(crate) registrations: u64,
    pub(crate) deregistrations: u64,
    pub(crate) failures: u64,
    pub(crate) scans: u64,
    pub(crate) watches: usize,
    pub(crate) is_stalled: bool,
}

impl Statistics {
    /// Returns how many instances handlers have registered.
    pub fn registrations(&self) -> u64 {
        self.registrations
    }

    /// Returns how many instances handlers have deregistered.
    pub fn deregistrations(&self) -> u64 {
        self.deregistrations
    }

    /// Returns how many attempts to register or activate a plugin have failed.
    pub fn failures(&self) -> u64 {
        self.failures
    }

    /// Returns how many full scans of a directory tree have run.
    pub fn scans(&self) -> u64 {
        self.scans
    }

    /// Returns how many inotify watches are currently in use.
    pub fn watches(&self) -> usize {
        self.watches
    }

    /// Returns whether the host's scan is blocked on a hung file system. Until the scan finishes,
    /// the host does not detect new or removed sockets.
    pub fn is_stalled(&self) -> bool {
        self.is_stalled
    }
}
