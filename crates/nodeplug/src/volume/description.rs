//! The public view of a volume's settings.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::machine::{Origin, Volume};
use super::options::DataSource;
use super::secrets::{SecretRef, SecretUse};
use crate::csi::{self, AccessMode};

/// The settings of a volume that its [`Status`](super::Status) leaves out.
///
/// A value that may be secret is replaced with `[redacted]`. Attributes come from the driver, so
/// escape them before printing them. The serialised form may gain keys.
///
/// ```
/// fn server(volume: &nodeplug::volume::Description) -> Option<&String> {
///     volume.attributes().get("server")
/// }
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Description {
    /// The name in the `CreateVolume` request.
    created_as: Option<String>,
    source: Option<DataSource>,
    parameters: BTreeMap<String, String>,
    attributes: BTreeMap<String, String>,
    access_mode: AccessMode,
    fs_type: String,
    mount_flags: Vec<String>,
    uid: Option<u32>,
    gid: Option<u32>,
    /// In octal.
    mode: Option<String>,
    secrets_file: Option<PathBuf>,
    secret_refs: BTreeMap<SecretUse, SecretRef>,
}

impl Description {
    pub(super) fn new(volume: &Volume) -> Self {
        let (created_as, parameters) = match &volume.origin {
            Origin::Created {
                request_name,
                parameters,
                ..
            } => (Some(request_name.clone()), csi::redact_settings(parameters)),
            Origin::Imported | Origin::NodeOnly => (None, BTreeMap::new()),
        };
        let options = volume.options.clone();
        Self {
            created_as,
            source: options.source.map(|source| source.name),
            parameters,
            attributes: csi::redact_settings(&volume.csi.attributes),
            access_mode: volume.csi.access.mode,
            fs_type: volume.csi.access.fs_type.clone(),
            mount_flags: csi::redact_mount_flags(&volume.csi),
            uid: options.ownership.uid,
            gid: options.ownership.gid,
            mode: options.ownership.mode.map(|mode| format!("{mode:04o}")),
            secrets_file: volume.secrets_file.clone(),
            secret_refs: options.secrets,
        }
    }

    /// Returns the parameters that the volume was created with.
    pub fn parameters(&self) -> &BTreeMap<String, String> {
        &self.parameters
    }

    /// Returns the attributes, which another host needs together with the handle to mount the
    /// volume.
    pub fn attributes(&self) -> &BTreeMap<String, String> {
        &self.attributes
    }
}
