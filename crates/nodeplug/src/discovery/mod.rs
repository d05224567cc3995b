//! Which sockets, or files, exist below some directories.
//!
//! Events are hints and the directory is the truth: an event about a file makes us look at that file, and any other
//! event makes us scan and compare.

mod inventory;
mod listing;
mod walk;
mod watcher;
mod watches;

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use nodeplug_wire::FileId;

pub use walk::{Gap, Walk, WalkEvent};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Target {
    Sockets,
    /// Regular files, which are found again whenever they change, and directories.
    Files,
}

#[derive(Debug, Clone)]
pub(crate) struct Config {
    pub(crate) target: Target,
    pub(crate) roots: Vec<PathBuf>,
    pub(crate) walk: Walk,
    pub(crate) max_watches: usize,
    pub(crate) max_found: usize,
    pub(crate) scan_period: Duration,
}

impl Config {
    pub(crate) fn new(root: PathBuf, target: Target) -> Self {
        Self {
            target,
            roots: vec![root],
            walk: Walk::default(),
            max_watches: 256,
            max_found: 10_000,
            scan_period: Duration::from_secs(30),
        }
    }
}

/// What tells one version of a file from the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(crate) file: FileId,
    pub(crate) ctime: SystemTime,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// The path is new, or holds another file than before.
    Found(PathBuf, Stamp),
    Lost(PathBuf),
}

#[derive(Debug, Default)]
pub(crate) struct Report {
    pub(crate) changes: Vec<Change>,
    /// Set when the changes come from a whole scan.
    pub(crate) scan: Option<Scan>,
}

#[derive(Debug, Default)]
pub(crate) struct Scan {
    pub(crate) warnings: Vec<String>,
    pub(crate) watches: usize,
}

/// Reports what is there, then what changes, without end.
pub(crate) fn watch(config: Config) -> BoxStream<'static, Report> {
    futures_util::stream::unfold(watcher::Tree::new(config), watcher::Tree::next_report).boxed()
}
