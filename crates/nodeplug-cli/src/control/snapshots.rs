//! The requests and responses of the `snapshot` commands.

use std::collections::BTreeMap;
use std::path::PathBuf;

use nodeplug::volume::SnapshotStatus;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Snapshots {
    pub(crate) snapshots: Vec<SnapshotStatus>,
    pub(crate) warnings: Vec<String>,
    /// The snapshots that only the drivers know. Only `list --all` asks for them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) unknown: Option<Vec<SnapshotStatus>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Create {
    pub(crate) volume: String,
    pub(crate) class: Option<String>,
    pub(crate) parameters: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Import {
    pub(crate) driver: String,
    pub(crate) handle: String,
    pub(crate) secrets_file: Option<PathBuf>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Created {
    #[serde(flatten)]
    pub(crate) snapshot: SnapshotStatus,
    /// Whether the snapshot was ready before the request, so that no new one was taken.
    pub(crate) existed: bool,
}
