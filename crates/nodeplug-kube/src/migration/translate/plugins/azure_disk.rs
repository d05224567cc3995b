use serde_json::{Value, json};

use super::volume::bad_handle;
use super::{Class, Csi, Fields, READ_WRITE_ONCE, Result, Translator, Volume};

const ZONE_KEY: &str = "topology.disk.csi.azure.com/zone";
const MANAGED: &str = "Managed";
const CACHING_MODE: &str = "cachingmode";
const FS_TYPE: &str = "fstype";

pub(in super::super) struct AzureDisk;

impl Translator for AzureDisk {
    fn to_csi(&self, source: &Fields<'_>, _: &mut Volume) -> Result<Csi> {
        if let Some(kind) = source
            .optional::<String>("kind")?
            .filter(|kind| !kind.eq_ignore_ascii_case(MANAGED))
        {
            return Err(source.error(
                "kind",
                format!("the driver takes no {kind:?} disk; convert it to a managed one"),
            ));
        }
        let mut csi = Csi::like(source, source.required("diskURI")?)?.with("kind", MANAGED);
        for (field, attribute) in [("cachingMode", CACHING_MODE), ("fsType", FS_TYPE)] {
            csi.attributes.extend(
                source
                    .optional(field)?
                    .map(|value| (attribute.into(), value)),
            );
        }
        Ok(csi)
    }

    fn inline(&self, _: &str, _: &Fields<'_>, csi: &mut Csi) -> Result<(String, &'static str)> {
        csi.attributes
            .retain(|key, value| key != CACHING_MODE || !value.is_empty());
        Ok((csi.handle.clone(), READ_WRITE_ONCE))
    }

    fn to_in_tree(&self, csi: &Csi, _: &mut Volume) -> Result<Value> {
        let form = "/subscriptions/S/resourceGroups/G/providers/Microsoft.Compute/disks/NAME or https://HOST/vhds/NAME";
        let name = disk_name(&csi.handle).ok_or_else(|| bad_handle(&csi.handle, form))?;
        let attribute = |key| {
            csi.attribute_in_any_case(key)
                .filter(|value| !value.is_empty())
        };
        // These are written even when empty, or the API server would put its defaults in.
        let fs_type = attribute(FS_TYPE).unwrap_or(&csi.fs_type);
        let mut source = json!({"diskName": name, "diskURI": csi.handle, "kind": MANAGED, "fsType": fs_type, "readOnly": csi.read_only});
        if let Some(mode) = attribute(CACHING_MODE) {
            source["cachingMode"] = mode.into();
        }
        Ok(source)
    }

    fn class(&self, class: &mut Class) -> Result<()> {
        class.move_zones(ZONE_KEY)?;
        // A number is a fault domain, and to the driver a node in one has no zone.
        let zones = class
            .expressions()
            .filter(|expression| expression.key == ZONE_KEY);
        let zones = zones.flat_map(|expression| expression.values.iter_mut().flatten());
        zones
            .filter(|zone| zone.bytes().all(|byte| byte.is_ascii_digit()))
            .for_each(String::clear);
        Ok(())
    }
}

/// What follows the last marker, provided that the others come before it in order.
fn disk_name(uri: &str) -> Option<&str> {
    let is_blob = uri.len() > 4
        && uri
            .get(..4)
            .is_some_and(|scheme| scheme.eq_ignore_ascii_case("http"));
    let [first, second, last] = if is_blob {
        ["http", "://", "/vhds/"]
    } else {
        [
            "/subscriptions/",
            "/resourceGroups/",
            "/providers/Microsoft.Compute/disks/",
        ]
    };
    let rest = uri.split_once(first)?.1.split_once(second)?.1;
    rest.rmatch_indices(last)
        .map(|(start, _)| &rest[start + last.len()..])
        .find(|name| !name.is_empty())
}
