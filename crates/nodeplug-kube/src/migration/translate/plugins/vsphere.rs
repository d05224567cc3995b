//! vSphere, whose driver has a topology key for regions as well as for zones. *Upstream* is
//! Kubernetes' csi-translation-lib.

use serde_json::{Value, json};

use super::{Class, CsiSource, Fields, Result, Translator, Volume};
use crate::migration::translate::class::CSI_FS_TYPE_PARAMETER;
use crate::migration::translate::fields::{StringMap, omit_empty};
use crate::migration::translate::topology::Topology;

const ZONE_KEY: &str = "topology.csi.vmware.com/zone";
const REGION_KEY: &str = "topology.csi.vmware.com/region";
/// The key of the storage policy's name, both in a PV's attributes and in a StorageClass's
/// parameters.
const POLICY_NAME_KEY: &str = "storagepolicyname";
/// The in-tree parameters that the driver accepts with the suffix `-migrationparam`.
const MIGRATION_PARAMETERS: [&str; 8] = [
    "datastore",
    "diskformat",
    "hostfailurestotolerate",
    "forceprovisioning",
    "cachereservation",
    "diskstripes",
    "objectspacereservation",
    "iopslimit",
];

pub(super) struct Vsphere;

impl Translator for Vsphere {
    fn to_csi(&self, source: &Fields<'_>, volume: &mut Volume) -> Result<CsiSource> {
        let keys = volume.topology.keys_in_use();
        volume
            .topology
            .key_to_csi(keys.zone, ZONE_KEY, label_as_single_value);
        volume
            .topology
            .key_to_csi(keys.region, REGION_KEY, label_as_single_value);

        let policy = source.string_or_empty("storagePolicyName")?;
        if policy.is_empty() && !source.string_or_empty("storagePolicyID")?.is_empty() {
            volume.warn("storagePolicyID is dropped; set storagePolicyName to keep the policy");
        }
        let mut csi = CsiSource::new(source.required_string("volumePath")?);
        csi.fs_type = source.string_or_empty("fsType")?;
        // For an inline volume with a policy, upstream dereferences a nil pointer. nodeplug applies
        // upstream's rule for a PV in that case too.
        if !policy.is_empty() {
            csi.set_attribute(POLICY_NAME_KEY, policy);
        }
        Ok(csi)
    }

    fn to_in_tree(&self, csi: &CsiSource, volume: &mut Volume) -> Result<Value> {
        let keys = volume.topology.keys_in_use();
        key_to_in_tree(&mut volume.topology, ZONE_KEY, keys.zone);
        key_to_in_tree(&mut volume.topology, REGION_KEY, keys.region);

        // Upstream takes the path from this attribute, and never from the handle.
        let path = csi.attribute("initialvolumefilepath").unwrap_or_default();
        if path.is_empty() {
            volume.warn(
                "volumePath is empty, because the attribute initialvolumefilepath is not set",
            );
        }
        if csi.read_only {
            volume.warn("readOnly is dropped");
        }
        let mut source = omit_empty(json!({"fsType": csi.fs_type}));
        source["volumePath"] = path.into();
        Ok(source)
    }

    /// vSphere is the only plugin for which upstream drops unknown parameters.
    fn class_to_csi(&self, class: &mut Class) -> Result<()> {
        let mut kept = StringMap::new();
        for key in MIGRATION_PARAMETERS {
            if let Some(value) = class.take_parameter(key) {
                kept.insert(format!("{key}-migrationparam"), value);
            }
        }
        if let Some(fs_type) = class.take_parameter("fstype") {
            kept.insert(CSI_FS_TYPE_PARAMETER.into(), fs_type);
        }
        if let Some(policy) = class.take_parameter(POLICY_NAME_KEY) {
            kept.insert(POLICY_NAME_KEY.into(), policy);
        }
        let dropped = std::mem::replace(&mut class.parameters, kept);
        for key in dropped.keys() {
            class.warn(format!("the parameter {key:?} is dropped"));
        }
        class.set_parameter("csimigration", "true");
        class.rename_zone_keys(ZONE_KEY);
        Ok(())
    }
}

/// For vSphere, upstream does not split a label into several zones.
fn label_as_single_value(label: &str) -> Vec<&str> {
    vec![label]
}

fn key_to_in_tree(topology: &mut Topology, driver_key: &str, key: &str) {
    topology.rename_key(driver_key, key);
    // Upstream puts only the first value in the label, whereas for other plugins it joins them all.
    if let Some(first) = topology.affinity_values(key).first() {
        topology.set_label_if_absent(key, first);
    }
}
