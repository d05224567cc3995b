//! The format of a volume entry in versions 1 and 2 of a pod's record, and its migration to the
//! current version. The rest of the record has not changed.

use std::path::PathBuf;

use serde::Deserialize;

use super::record::{self, CsiReference, FlexMount, VolumeEntry};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Volume {
    driver: String,
    path: PathBuf,
    plugin: Plugin,
    in_use_as: Option<String>,
    ready: bool,
    /// Version 1 does not have this field.
    #[serde(default)]
    fs_group_pending: bool,
}

#[derive(Deserialize)]
#[serde(
    rename_all = "camelCase",
    rename_all_fields = "camelCase",
    deny_unknown_fields
)]
enum Plugin {
    Csi {
        volume: String,
        /// `UID/NAME`.
        owner: String,
        #[serde(rename = "block")]
        _block: bool,
        republish: bool,
    },
    Flex {
        device_dir: Option<PathBuf>,
    },
}

impl From<Volume> for VolumeEntry {
    fn from(old: Volume) -> Self {
        let is_ready = old.ready && !old.fs_group_pending;
        let plugin = match old.plugin {
            // The driver, the path and the volume mode can be dropped here, because the volume
            // manager stores them in its volume record, in every version of that record.
            Plugin::Csi {
                volume,
                owner,
                republish,
                ..
            } => {
                let (_, name) = owner.split_once('/').unwrap_or_default();
                record::Plugin::Csi(CsiReference {
                    volume,
                    name: name.to_owned(),
                    unfinished: !is_ready,
                    republish: republish && old.ready,
                })
            }
            Plugin::Flex { device_dir } => record::Plugin::Flex(FlexMount {
                driver: old.driver,
                path: old.path,
                device_dir,
                ready: is_ready,
            }),
        };
        Self {
            plugin,
            in_use_as: old.in_use_as,
        }
    }
}
