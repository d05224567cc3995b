use serde_json::Value;

use super::class::CSI_FS_TYPE;
use super::{Class, Csi, Fields, Result, Translator, Volume};

const ZONE_KEY: &str = "topology.cinder.csi.openstack.org/zone";

pub(in super::super) struct Cinder;

impl Translator for Cinder {
    fn to_csi(&self, source: &Fields<'_>, volume: &mut Volume) -> Result<Csi> {
        volume.topology.zones_to_csi(ZONE_KEY);
        volume.warn_if(
            source.optional::<Value>("secretRef")?.is_some(),
            "secretRef is dropped; the driver uses its own credentials",
        );
        Csi::like(source, source.required("volumeID")?)
    }

    fn to_in_tree(&self, csi: &Csi, volume: &mut Volume) -> Result<Value> {
        volume.topology.zones_to_in_tree(ZONE_KEY, None)?;
        csi.disk("volumeID", &csi.handle, None)
    }

    fn class(&self, class: &mut Class) -> Result<()> {
        class.rename("fstype", CSI_FS_TYPE);
        class.rename_zone_keys(ZONE_KEY);
        Ok(())
    }
}
