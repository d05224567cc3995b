//! The requests and responses of the `volume` commands.
//!
//! No request implements `Debug`, because mount flags may contain secrets.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use nodeplug::csi::{self, AccessMode};
use nodeplug::volume::{
    DataSource, Definition, Description, MountStatus, ReclaimPolicy, SecretRef, SecretUse, Status,
};
use serde::{Deserialize, Serialize};

/// All volumes of a host.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Volumes {
    pub(crate) volumes: Vec<VolumeRow>,
    pub(crate) warnings: Vec<String>,
    /// The sockets on which the host serves container engines.
    pub(crate) engine_sockets: Vec<String>,
    /// The volumes that only the drivers know. Only `list --all` asks for them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) unknown: Option<Vec<UnknownVolume>>,
}

/// A volume's status, with the result of its last measurement.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct VolumeRow {
    #[serde(flatten)]
    pub(crate) status: Status,
    /// `None` unless the volume is mounted, or its mount is lost.
    pub(crate) health: Option<Health>,
    /// `None` unless the volume is mounted, and its driver has reported its usage.
    pub(crate) usage: Option<csi::Stats>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Health {
    /// The host's checks of the mounts have passed, and the driver reports no abnormal condition.
    Healthy,
    Unhealthy,
    /// The driver has not answered the last measurement, or has answered it with an error.
    Unknown,
}

/// The volume that a request has created or imported.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Added {
    #[serde(flatten)]
    pub(crate) status: Status,
    /// Whether the volume is a retained one, with its earlier data.
    pub(crate) reused: bool,
    /// Whether the volume was there before the request.
    pub(crate) existed: bool,
}

/// Everything that is known about a volume, except its secrets.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Inspected {
    #[serde(flatten)]
    pub(crate) row: VolumeRow,
    #[serde(flatten)]
    pub(crate) description: Description,
}

/// A volume that a driver lists, and that the host has no record of.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct UnknownVolume {
    pub(crate) driver: String,
    pub(crate) handle: String,
    pub(crate) capacity: Option<u64>,
    pub(crate) attributes: BTreeMap<String, String>,
}

/// A request to list volumes or snapshots.
#[derive(Serialize, Deserialize)]
pub(crate) struct ListRequest {
    /// Limits the list to this driver.
    pub(crate) driver: Option<String>,
    /// Whether to ask the drivers for the entries that the host has no record of.
    pub(crate) all: bool,
    pub(crate) wait: Duration,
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
    pub(crate) secret_refs: BTreeMap<SecretUse, SecretRef>,
    pub(crate) class: Option<String>,
    /// Whether these settings already include those of `class`, as the output of `inspect` does.
    pub(crate) is_class_applied: bool,
    pub(crate) source: Option<DataSource>,
    pub(crate) reclaim_policy: Option<ReclaimPolicy>,
    pub(crate) uid: Option<u32>,
    pub(crate) gid: Option<u32>,
    pub(crate) mode: Option<u32>,
    /// Only a class sets this.
    #[serde(skip)]
    pub(crate) host_id: Option<String>,
    /// The options of a copy, as an engine sent them.
    #[serde(skip)]
    pub(crate) engine_options: Option<String>,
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

        let mut definition = if let Some(handle) = self.handle {
            let mut volume = csi::Volume::new(handle, access);
            for (key, value) in self.attributes {
                volume = volume.attribute(key, value);
            }
            if let Some(size) = self.size {
                volume = volume.with_capacity(size);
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
        for (used_for, secret) in self.secret_refs {
            definition = definition.secret(used_for, secret);
        }
        definition = apply(definition, self.secrets_file, Definition::secrets_file);
        definition = apply(definition, self.class, Definition::class);
        definition = apply(definition, self.source, Definition::copy_of);
        definition = apply(definition, self.reclaim_policy, Definition::reclaim_policy);
        definition = apply(definition, self.uid, Definition::uid);
        definition = apply(definition, self.gid, Definition::gid);
        definition = apply(definition, self.mode, Definition::mode);
        definition = apply(
            definition,
            self.engine_options.as_deref(),
            Definition::user_options,
        );
        apply(definition, self.host_id, Definition::host_id)
    }
}

/// Calls a builder method if there is a value for it.
fn apply<T>(
    definition: Definition,
    value: Option<T>,
    set: fn(Definition, T) -> Definition,
) -> Definition {
    match value {
        Some(value) => set(definition, value),
        None => definition,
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

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Remove {
    pub(crate) force: bool,
    pub(crate) keep_data: bool,
    pub(crate) delete_data: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Update {
    pub(crate) reclaim_policy: ReclaimPolicy,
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
    /// Whether the driver deleted the volume or the snapshot. This is false if only the host's record
    /// was removed, as for an imported volume.
    pub(crate) deleted: bool,
    /// Whether the volume's data and its record were kept because of its reclaim policy.
    pub(crate) retained: bool,
    pub(crate) handle: Option<String>,
}
