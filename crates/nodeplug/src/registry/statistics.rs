//! The counts that a program can export as metrics.

/// Figures for monitoring. Every count but [`watches`](Self::watches) only ever rises.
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
    /// How many instances handlers have taken.
    pub fn registrations(&self) -> u64 {
        self.registrations
    }

    /// How many instances handlers have let go.
    pub fn deregistrations(&self) -> u64 {
        self.deregistrations
    }

    /// How many attempts to register or activate a plugin have failed.
    pub fn failures(&self) -> u64 {
        self.failures
    }

    /// How many whole scans of a directory tree have run.
    pub fn scans(&self) -> u64 {
        self.scans
    }

    /// How many inotify watches are held now.
    pub fn watches(&self) -> usize {
        self.watches
    }

    /// Whether the host's scan is stuck in a file system that hangs. Until it ends, no socket that
    /// comes or goes is noticed.
    pub fn is_stalled(&self) -> bool {
        self.is_stalled
    }
}
