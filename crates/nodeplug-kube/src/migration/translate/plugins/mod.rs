//! The rules of each in-tree plugin, in a file that matches one of upstream's.

mod aws_ebs;
mod azure_disk;
mod azure_file;
mod cinder;
mod gce_pd;
mod portworx;
mod vsphere;

use serde_json::Value;

pub(super) use azure_disk::is_azure_disk_id;

use super::class::Class;
use super::csi::CsiSource;
use super::error::Result;
use super::fields::Fields;
use super::volume::{READ_ONLY_MANY, READ_WRITE_ONCE, Volume};
use crate::migration::plugin::InTreePlugin;

/// The rules of one plugin.
pub(super) trait Translator {
    /// Returns the CSI form of an in-tree `source`, and changes the rest of the volume to match.
    fn to_csi(&self, source: &Fields<'_>, volume: &mut Volume) -> Result<CsiSource>;

    /// Makes the PV that stands for an inline `source`, from what [`Self::to_csi`] returned.
    ///
    /// Unless a plugin says otherwise, upstream makes it `ReadWriteOnce` even if it is read-only.
    fn inline_volume(
        &self,
        driver: &str,
        _source: &Fields<'_>,
        csi: CsiSource,
    ) -> Result<InlineVolume> {
        Ok(InlineVolume {
            name: format!("{driver}-{}", csi.handle),
            access_mode: READ_WRITE_ONCE,
            csi,
        })
    }

    /// Returns the in-tree form of a CSI source, and changes the rest of the volume to match.
    fn to_in_tree(&self, csi: &CsiSource, volume: &mut Volume) -> Result<Value>;

    /// Changes the parameters and the allowed topologies of a StorageClass into the driver's.
    fn class_to_csi(&self, class: &mut Class) -> Result<()>;

    /// Fills in what [`Self::to_csi`] could not know about a handle, from the ID of a node.
    fn repair_handle(&self, handle: &str, _node_id: &str) -> Result<String> {
        Ok(handle.into())
    }
}

/// What the PV that stands for an inline volume is made of.
pub(super) struct InlineVolume {
    pub(super) name: String,
    pub(super) access_mode: &'static str,
    pub(super) csi: CsiSource,
}

pub(super) fn translator(plugin: InTreePlugin) -> &'static dyn Translator {
    match plugin {
        InTreePlugin::AwsEbs => &aws_ebs::AwsEbs,
        InTreePlugin::AzureDisk => &azure_disk::AzureDisk,
        InTreePlugin::AzureFile => &azure_file::AzureFile,
        InTreePlugin::Cinder => &cinder::Cinder,
        InTreePlugin::GcePd => &gce_pd::GcePd,
        InTreePlugin::Portworx => &portworx::Portworx,
        InTreePlugin::Vsphere => &vsphere::Vsphere,
    }
}

/// The access mode of a disk that many nodes can share only if none of them writes.
fn disk_access_mode(read_only: bool) -> &'static str {
    if read_only {
        READ_ONLY_MANY
    } else {
        READ_WRITE_ONCE
    }
}
