use serde_json::{Value, json};

use super::class::CSI_FS_TYPE;
use super::fields::without_zeros;
use super::{Class, Csi, Fields, Result, Translator, Volume};

const ZONE_KEY: &str = "topology.csi.vmware.com/zone";
const REGION_KEY: &str = "topology.csi.vmware.com/region";
const POLICY: &str = "storagepolicyname";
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

pub(in super::super) struct Vsphere;

impl Translator for Vsphere {
    fn to_csi(&self, source: &Fields<'_>, volume: &mut Volume) -> Result<Csi> {
        let family = volume.topology.family();
        for (key, driver_key) in [(family.zone, ZONE_KEY), (family.region, REGION_KEY)] {
            volume
                .topology
                .move_to(key, driver_key, |label| vec![label]);
        }
        let policy = source.text("storagePolicyName")?;
        let only_id = policy.is_empty() && !source.text("storagePolicyID")?.is_empty();
        volume.warn_if(
            only_id,
            "storagePolicyID is dropped; set storagePolicyName to keep the policy",
        );
        let csi = Csi {
            handle: source.required("volumePath")?,
            fs_type: source.text("fsType")?,
            ..Csi::default()
        };
        Ok(if policy.is_empty() {
            csi
        } else {
            csi.with(POLICY, policy)
        })
    }

    fn to_in_tree(&self, csi: &Csi, volume: &mut Volume) -> Result<Value> {
        let family = volume.topology.family();
        for (key, driver_key) in [(family.zone, ZONE_KEY), (family.region, REGION_KEY)] {
            volume.topology.rename(driver_key, key);
            let first = volume.topology.values(key).into_iter().next();
            volume.topology.label_unless_set(key, first);
        }
        let path = csi
            .attributes
            .get("initialvolumefilepath")
            .map_or("", String::as_str);
        volume.warn_if(
            path.is_empty(),
            "volumePath is empty, because the attribute initialvolumefilepath is not set",
        );
        volume.warn_if(csi.read_only, "readOnly is dropped");
        let mut source = without_zeros(json!({"fsType": csi.fs_type}));
        source["volumePath"] = path.into();
        Ok(source)
    }

    fn class(&self, class: &mut Class) -> Result<()> {
        let renamed = MIGRATION_PARAMETERS.map(|key| (key, format!("{key}-migrationparam")));
        let renamed = renamed
            .into_iter()
            .chain([("fstype", CSI_FS_TYPE.into()), (POLICY, POLICY.into())]);
        let kept = renamed
            .filter_map(|(from, to)| Some((to, class.take(from)?)))
            .collect();
        let dropped = std::mem::replace(&mut class.parameters, kept);
        class.warnings.extend(
            dropped
                .keys()
                .map(|key| format!("the parameter {key:?} is dropped")),
        );
        class
            .parameters
            .insert("csimigration".into(), "true".into());
        class.rename_zone_keys(ZONE_KEY);
        Ok(())
    }
}
