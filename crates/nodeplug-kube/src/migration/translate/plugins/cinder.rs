//! OpenStack Cinder. *Upstream* is Kubernetes' csi-translation-lib.

use serde_json::Value;

use super::{Class, CsiSource, Fields, Result, Translator, Volume};

const ZONE_KEY: &str = "topology.cinder.csi.openstack.org/zone";

pub(super) struct Cinder;

impl Translator for Cinder {
    fn to_csi(&self, source: &Fields<'_>, volume: &mut Volume) -> Result<CsiSource> {
        volume.topology.zones_to_csi(ZONE_KEY);
        if source.optional::<Value>("secretRef")?.is_some() {
            volume.warn("secretRef is dropped; the driver uses its own credentials");
        }
        CsiSource::from_disk(source, source.required_string("volumeID")?)
    }

    fn to_in_tree(&self, csi: &CsiSource, volume: &mut Volume) -> Result<Value> {
        // Upstream does not derive a region from the name of an OpenStack zone.
        volume.topology.zones_to_in_tree(ZONE_KEY, None)?;
        csi.to_in_tree_disk("volumeID", &csi.handle, None)
    }

    /// Upstream leaves a `zone` parameter unchanged here, although it converts one for AWS and GCE.
    fn class_to_csi(&self, class: &mut Class) -> Result<()> {
        class.rename_fs_type();
        class.rename_zone_keys(ZONE_KEY);
        Ok(())
    }
}
