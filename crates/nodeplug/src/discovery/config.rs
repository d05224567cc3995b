//! The settings of discovery: which kind of file to find, in which directories, and the limits.

use std::path::PathBuf;
use std::time::Duration;

use nodeplug_util::disk::Walk;

/// The default is small, because all processes of a user share one inotify watch limit, which may
/// be as low as 8,192.
const DEFAULT_MAX_WATCHES: usize = 256;
/// Far more than the plugins of any node, but low enough to bound the memory used by stale sockets.
const DEFAULT_MAX_FILES: usize = 10_000;
/// inotify reports nearly every change, so periodic scans can be rare.
const DEFAULT_SCAN_PERIOD: Duration = Duration::from_secs(30);

/// The kind of file that discovery reports.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum WantedKind {
    Sockets,
    /// Regular files and directories. A regular file is reported again whenever it changes.
    Files,
}

/// The settings of one [`watch`](super::watch).
#[derive(Debug, Clone)]
pub(crate) struct Config {
    pub(crate) wanted_kind: WantedKind,
    /// The directories to search. A missing directory is created.
    pub(crate) roots: Vec<PathBuf>,
    pub(crate) walk: Walk,
    /// The maximum number of inotify watches. Directories without a watch are scanned more often.
    pub(crate) max_watches: usize,
    /// The maximum number of files to report. Further files are reported once others are removed.
    pub(crate) max_files: usize,
    /// The longest interval between two scans.
    pub(crate) scan_period: Duration,
}

impl Config {
    pub(crate) fn new(root: PathBuf, wanted_kind: WantedKind) -> Self {
        Self {
            wanted_kind,
            roots: vec![root],
            walk: Walk::default(),
            max_watches: DEFAULT_MAX_WATCHES,
            max_files: DEFAULT_MAX_FILES,
            scan_period: DEFAULT_SCAN_PERIOD,
        }
    }
}
