//! The volumes of `nodeplug run`, and the container engines that use them.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The part of `nodeplug volume list` that the rules use.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct HostedVolumes {
    pub(crate) volumes: Vec<HostedVolume>,
    /// The host's warnings, such as an absent driver, a damaged record or a mistake in a class.
    pub(crate) warnings: Vec<String>,
    /// The sockets on which the host serves container engines. The host of an earlier release does
    /// not report them.
    pub(crate) engine_sockets: Option<Vec<PathBuf>>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct HostedVolume {
    pub(crate) name: String,
    pub(crate) driver: String,
    pub(crate) state: String,
    pub(crate) health: Option<String>,
    pub(crate) error: Option<String>,
    pub(crate) creator: Option<String>,
    pub(crate) mounts: Vec<HostedMount>,
    pub(crate) usage: Option<Usage>,
}

impl HostedVolume {
    pub(crate) fn was_created_by_engine(&self) -> bool {
        self.creator.as_deref() == Some("container-engines")
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct HostedMount {
    pub(crate) warning: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Usage {
    /// The abnormal condition that the driver reports.
    pub(crate) problem: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Engine {
    Docker,
    Podman,
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// What an engine's files say about its volume plugins and its local volumes.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct EngineFacts {
    pub(crate) engine: Engine,
    pub(crate) plugins: Vec<VolumePlugin>,
    /// How long the engine waits for a plugin. `None` if that cannot be configured.
    pub(crate) timeout_seconds: Option<u64>,
    /// The names of the host's volumes that the engine also has as local volumes.
    pub(crate) local_volumes: BTreeSet<String>,
}

/// A volume plugin that an engine knows.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct VolumePlugin {
    pub(crate) name: String,
    pub(crate) socket: PathBuf,
    /// The entry of [`HostedVolumes::engine_sockets`] that is the same file as `socket`, if any.
    pub(crate) host_socket: Option<PathBuf>,
    pub(crate) is_listening: bool,
}
