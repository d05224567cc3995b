//! What discovery looks for, where, and within which limits.

use std::path::PathBuf;
use std::time::Duration;

use super::walk::Walk;

/// The watches of a user are shared by all its processes, and may be as few as 8,192.
const DEFAULT_MAX_WATCHES: usize = 256;
/// Far more than a node has plugins, and few enough to bound the memory that stale sockets take.
const DEFAULT_MAX_FOUND: usize = 10_000;
/// Events report nearly every change, so scans can be rare.
const DEFAULT_SCAN_PERIOD: Duration = Duration::from_secs(30);

/// The kind of file that is looked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Target {
    Sockets,
    /// Regular files, which are found again whenever they change, and directories.
    Files,
}

/// The settings of one [`watch`](super::watch).
#[derive(Debug, Clone)]
pub(crate) struct Config {
    pub(crate) target: Target,
    /// The directories to look in. One that is missing is made.
    pub(crate) roots: Vec<PathBuf>,
    pub(crate) walk: Walk,
    /// How many inotify watches to hold. The directories that get none are scanned more often.
    pub(crate) max_watches: usize,
    /// How many files to report. Further ones wait until others have gone.
    pub(crate) max_found: usize,
    /// The longest time between two scans.
    pub(crate) scan_period: Duration,
}

impl Config {
    pub(crate) fn new(root: PathBuf, target: Target) -> Self {
        Self {
            target,
            roots: vec![root],
            walk: Walk::default(),
            max_watches: DEFAULT_MAX_WATCHES,
            max_found: DEFAULT_MAX_FOUND,
            scan_period: DEFAULT_SCAN_PERIOD,
        }
    }
}
