//! The requests and responses of the `volume` commands.
//!
//! No request implements `Debug`, because mount flags may contain secrets.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use nodeplug::csi::{self, AccessMode};
use nodeplug::volume::{Definition, MountStatus, Status};
use serde::{Deserialize, Serialize};

/// All volumes of a host.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Volumes {
    pub(crate) volumes: Vec<Status>,
    pub(crate) warnings: Vec<String>,
}

/// A request for one volume.
#[derive(Serialize, Deserialize)]
pub(crate) struct Request<T> {
    pub(crate) name: String,
    /// How long to retry while the driver is absent or the result of a call is uncertain.
    #[serde(default)]
    pub(crate) wait: Duration,
    #[serde(flatten)]
    pub(crate) arguments: T,
}

/// The arguments of a request that needs only the volume's name.
#[derive(Serialize, Deserialize)]
pub(crate) struct NoArguments {}

/// The settings of a new volume. If `handle` is set, the volume is imported instead of created.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Settings {
    pub(crate) driver: String,
    pub(crate) handle: Option<String>,
    pub(crate) attributes: BTreeMap<String, String>,
    pub(crate) size: Option<u64>,
    pub(crate) parameters: BTreeMap<String, String>,
    pub(crate) block: bool,
    pub(crate) fs_type: String,
    pub(crate) mount_flags: Vec<String>,
    pub(crate) access_mode: AccessMode,
    pub(crate) secrets_file: Option<PathBuf>,
}

impl Settings {
    pub(crate) fn into_definition(self) -> Definition {
        let access = if self.block {
            csi::Access::block()
        } else {
            csi::Access::file_system()
                .fs_type(self.fs_type)
                .mount_flags(self.mount_flags)
        };
        let access = access.mode(self.access_mode);

        let definition = if let Some(handle) = self.handle {
            let mut volume = csi::Volume::new(handle, access);
            for (key, value) in self.attributes {
                volume = volume.attribute(key, value);
            }
            Definition::import(self.driver, volume)
        } else {
            let mut volume = csi::NewVolume::new().access(access);
            if let Some(size) = self.size {
                volume = volume.size(size);
            }
            for (key, value) in self.parameters {
                volume = volume.parameter(key, value);
            }
            Definition::create(self.driver, volume)
        };
        match self.secrets_file {
            Some(file) => definition.secrets_file(file),
            None => definition,
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Mount {
    pub(crate) owner: String,
    pub(crate) target: Option<PathBuf>,
    #[serde(default)]
    pub(crate) read_only: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Unmount {
    pub(crate) owner: String,
    #[serde(default)]
    pub(crate) force: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Remove {
    #[serde(default)]
    pub(crate) force: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Expand {
    pub(crate) size: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Mounted {
    pub(crate) name: String,
    #[serde(flatten)]
    pub(crate) mount: MountStatus,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Unmounted {
    pub(crate) name: String,
    pub(crate) owner: String,
    pub(crate) was_mounted: bool,
    pub(crate) other_owners: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct VolumeStats {
    pub(crate) name: String,
    #[serde(flatten)]
    pub(crate) stats: csi::Stats,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Removed {
    pub(crate) name: String,
    /// Whether the driver deleted the volume. This is false if only the host's volume record was
    /// removed, as for an imported volume.
    pub(crate) deleted: bool,
}
