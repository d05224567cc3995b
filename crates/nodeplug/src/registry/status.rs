use std::time::SystemTime;

use nodeplug_wire::text::printable;

use crate::lifecycle::View;
use crate::model::{Capabilities, FLEX_PLUGIN_TYPE, State};

const MAX_VERSIONS_SHOWN: usize = 32;

/// One plugin at one moment. Its strings are safe to print: control characters are escaped.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PluginStatus {
    pub(crate) generation: u64,
    pub(crate) path: std::path::PathBuf,
    pub(crate) kind: Option<String>,
    pub(crate) name: Option<String>,
    pub(crate) endpoint: Option<String>,
    pub(crate) versions: Vec<String>,
    pub(crate) state: State,
    pub(crate) active: bool,
    pub(crate) since: SystemTime,
    pub(crate) error: Option<String>,
    pub(crate) capabilities: Option<Capabilities>,
}

impl PluginStatus {
    pub(crate) fn of(generation: u64, view: &View<'_>) -> Self {
        let versions = view
            .info
            .iter()
            .flat_map(|info| &info.versions)
            .take(MAX_VERSIONS_SHOWN);
        Self {
            generation,
            path: view.path.to_owned(),
            kind: view.info.map(|info| printable(&info.kind)),
            name: view.info.map(|info| printable(&info.name)),
            endpoint: view
                .info
                .map(|info| printable(&info.endpoint.to_string_lossy())),
            versions: versions.map(|version| printable(version)).collect(),
            state: view.state,
            active: view.active,
            since: SystemTime::now(),
            error: view.error.map(printable),
            capabilities: None,
        }
    }

    /// Whether it is a socket whose first handshake has neither succeeded nor failed yet.
    pub(super) fn is_in_first_handshake(&self) -> bool {
        self.state == State::Pending
            && self.error.is_none()
            && self.kind() != Some(FLEX_PLUGIN_TYPE)
    }

    /// Its identity. A path is none: a replaced socket is listed beside its successor for a moment.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// The file by which it was found, as it is on disk and so not escaped.
    pub fn path(&self) -> &std::path::Path {
        &self.path
    }

    /// Its type, once known.
    pub fn kind(&self) -> Option<&str> {
        self.kind.as_deref()
    }

    /// Its name, once known.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// Where it serves, once known.
    pub fn endpoint(&self) -> Option<&str> {
        self.endpoint.as_deref()
    }

    /// The first 32 versions that it supports.
    pub fn versions(&self) -> &[String] {
        &self.versions
    }

    /// Where it stands.
    pub fn state(&self) -> State {
        self.state
    }

    /// Whether it holds its name. An unreachable instance keeps the name until another takes over.
    pub fn is_active(&self) -> bool {
        self.active
    }

    /// When it entered its state.
    pub fn since(&self) -> SystemTime {
        self.since
    }

    /// The step that failed, and why.
    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    /// What it can do, if it is a Flexvolume driver that is loaded.
    pub fn capabilities(&self) -> Option<Capabilities> {
        self.capabilities
    }
}

/// The whole registry at one moment.
#[derive(Debug, Clone)]
pub struct Snapshot {
    pub(super) plugins: Vec<PluginStatus>,
    pub(super) warnings: Vec<String>,
    pub(super) synced: bool,
}

impl Snapshot {
    /// Every plugin, ordered by path.
    pub fn plugins(&self) -> &[PluginStatus] {
        &self.plugins
    }

    /// What keeps the host from working fully.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Whether each plugin that was there at the start has had its first try. Until then, one that is not listed is
    /// not known yet, rather than absent.
    pub fn is_synced(&self) -> bool {
        self.synced
    }
}

/// One item of a [`Subscription`](super::Subscription).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Change {
    /// The whole state, which replaces what the subscriber knew. It comes first, and again after falling behind.
    Snapshot(Snapshot),
    /// A plugin appeared or changed.
    Updated(PluginStatus),
    /// A Flexvolume driver that was loaded has changed on disk, and has been loaded again.
    Upgraded(PluginStatus),
    /// A plugin is gone. This is how it was last seen.
    Removed(PluginStatus),
    /// The warnings are now these.
    Warnings(Vec<String>),
    /// Each plugin that was there at the start has had its first try.
    Synced,
}

/// Counts for monitoring.
#[derive(Debug, Clone, Copy, Default)]
pub struct Statistics {
    pub(crate) registrations: u64,
    pub(crate) deregistrations: u64,
    pub(crate) failures: u64,
    pub(crate) scans: u64,
    pub(crate) watches: usize,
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
}
