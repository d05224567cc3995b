//! The translation rules of each in-tree plugin. Each file corresponds to one file of Kubernetes'
//! csi-translation-lib, which the comments call *upstream*.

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

/// The translation rules of one plugin.
pub(super) trait Translator {
    /// Returns the CSI form of an in-tree `source`, and changes the rest of the volume to match.
    fn to_csi(&self, source: &Fields<'_>, volume: &mut Volume) -> Result<CsiSource>;

    /// Builds the PV that represents an inline `source`, from the result of [`Self::to_csi`].
    ///
    /// The default implementation uses `ReadWriteOnce` even for a read-only volume, as upstream
    /// does.
    fn inline_volume_pv(
        &self,
        driver: &str,
        _source: &Fields<'_>,
        csi: CsiSource,
    ) -> Result<InlineVolumePv> {
        Ok(InlineVolumePv {
            name: format!("{driver}-{}", csi.handle),
            access_mode: READ_WRITE_ONCE,
            csi,
        })
    }

    /// Returns the in-tree form of a CSI source, and changes the rest of the volume to match.
    fn to_in_tree(&self, csi: &CsiSource, volume: &mut Volume) -> Result<Value>;

    /// Translates the parameters and the allowed topologies of a StorageClass for the driver.
    fn class_to_csi(&self, class: &mut Class) -> Result<()>;

    /// Fills in the parts of a handle that [`Self::to_csi`] could not know, using a node's ID.
    fn repair_handle(&self, handle: &str, _node_id: &str) -> Result<String> {
        Ok(handle.into())
    }
}

/// The parts of the PV that represents an inline volume.
pub(super) struct InlineVolumePv {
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

/// Returns the access mode of a disk. Several nodes can share a disk only if it is read-only.
fn disk_access_mode(read_only: bool) -> &'static str {
    if read_only {
        READ_ONLY_MANY
    } else {
        READ_WRITE_ONCE
    }
}
