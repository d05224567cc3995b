//! The reports that discovery sends to its caller.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use nodeplug_util::FileId;

/// The changes since the last report.
#[derive(Debug)]
pub(crate) struct Report {
    pub(crate) changes: Vec<Change>,
    /// Set when a full scan has finished. Everything that the scan found is in `changes` or in an
    /// earlier report.
    pub(crate) scan: Option<Scan>,
}

/// A change at one path.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// The path is new, or refers to a different file than before.
    Found(PathBuf, FileStamp),
    /// The path no longer refers to a file of the wanted kind.
    Lost(PathBuf),
}

/// The summary of a full scan.
#[derive(Debug, Default)]
pub(crate) struct Scan {
    /// Problems that keep discovery from seeing every change immediately. They are safe to print.
    pub(crate) warnings: Vec<String>,
    /// The number of inotify watches in use.
    pub(crate) watch_count: usize,
    /// Whether the scan is blocked on disk I/O and has not finished. Another report follows when it
    /// finishes.
    pub(crate) is_stalled: bool,
}

/// The metadata that distinguishes one version of a file from the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FileStamp {
    pub(crate) file_id: FileId,
    pub(crate) ctime: SystemTime,
    pub(crate) is_dir: bool,
}

impl FileStamp {
    pub(crate) fn from_metadata(metadata: &Metadata) -> Self {
        // A file system can report any time. Treat an out-of-range time as the oldest possible.
        let seconds = u64::try_from(metadata.ctime()).unwrap_or(0);
        let since_epoch = Duration::new(seconds, metadata.ctime_nsec() as u32);
        let ctime = SystemTime::UNIX_EPOCH
            .checked_add(since_epoch)
            .unwrap_or(SystemTime::UNIX_EPOCH);
        Self {
            file_id: FileId::from_metadata(metadata),
            ctime,
            is_dir: metadata.is_dir(),
        }
    }
}
