//! What discovery tells its caller.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use nodeplug_wire::FileId;

/// What has changed since the last report.
#[derive(Debug)]
pub(crate) struct Report {
    pub(crate) changes: Vec<Change>,
    /// Set when a whole scan has ended, and these or earlier changes have all that it found.
    pub(crate) scan: Option<Scan>,
}

/// What has happened at one path.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// The path is new, or holds another file than before.
    Found(PathBuf, Stamp),
    /// The path has ceased to hold what is looked for.
    Lost(PathBuf),
}

/// How a whole scan went.
#[derive(Debug, Default)]
pub(crate) struct Scan {
    /// What keeps discovery from seeing everything at once. They are safe to print.
    pub(crate) warnings: Vec<String>,
    /// How many inotify watches are held.
    pub(crate) watches: usize,
    /// The scan has not ended, but is stuck on the disk. Another report follows when it ends.
    pub(crate) is_stalled: bool,
}

/// What tells one version of a file from the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(crate) file: FileId,
    pub(crate) ctime: SystemTime,
    pub(crate) is_dir: bool,
}

impl Stamp {
    pub(crate) fn of(metadata: &Metadata) -> Self {
        // A file system can report any time. One that is out of range counts as the oldest.
        let seconds = u64::try_from(metadata.ctime()).unwrap_or(0);
        let since_epoch = Duration::new(seconds, metadata.ctime_nsec() as u32);
        let ctime = SystemTime::UNIX_EPOCH
            .checked_add(since_epoch)
            .unwrap_or(SystemTime::UNIX_EPOCH);
        Self {
            file: FileId::of(metadata),
            ctime,
            is_dir: metadata.is_dir(),
        }
    }
}
