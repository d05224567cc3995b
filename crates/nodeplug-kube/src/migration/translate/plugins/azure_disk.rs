//! Azure Disk. Upstream (csi-translation-lib) translates the topology of a StorageClass, but not
//! that of a PV.

use serde_json::{Value, json};

use super::{Class, CsiSource, Fields, InlineVolumePv, Result, Translator, Volume};
use crate::migration::translate::error::TranslateError;
use crate::migration::translate::volume::READ_WRITE_ONCE;

const ZONE_KEY: &str = "topology.disk.csi.azure.com/zone";
/// The only kind of disk that the driver supports.
const MANAGED: &str = "Managed";
const CACHING_MODE_ATTRIBUTE: &str = "cachingmode";
const FS_TYPE_ATTRIBUTE: &str = "fstype";
const HANDLE_FORM: &str = "/subscriptions/S/resourceGroups/G/providers/Microsoft.Compute/disks/NAME \
    or https://HOST/vhds/NAME";

pub(super) struct AzureDisk;

impl Translator for AzureDisk {
    fn to_csi(&self, source: &Fields<'_>, _: &mut Volume) -> Result<CsiSource> {
        if let Some(kind) = source.optional::<String>("kind")?
            && !kind.eq_ignore_ascii_case(MANAGED)
        {
            let reason =
                format!("the driver does not support {kind:?} disks; convert it to a managed disk");
            return Err(source.error("kind", reason));
        }
        let mut csi = CsiSource::from_disk(source, source.required_string("diskURI")?)?;
        csi.set_attribute("kind", MANAGED);
        // Upstream copies `cachingMode` and `fsType` whenever they are set, even to an empty value.
        if let Some(mode) = source.optional::<String>("cachingMode")? {
            csi.set_attribute(CACHING_MODE_ATTRIBUTE, mode);
        }
        if let Some(fs_type) = source.optional::<String>("fsType")? {
            csi.set_attribute(FS_TYPE_ATTRIBUTE, fs_type);
        }
        Ok(csi)
    }

    fn inline_volume_pv(
        &self,
        _: &str,
        _: &Fields<'_>,
        mut csi: CsiSource,
    ) -> Result<InlineVolumePv> {
        // Upstream omits an empty caching mode for an inline volume, although it keeps one for a
        // PV.
        if csi.attribute(CACHING_MODE_ATTRIBUTE) == Some("") {
            csi.attributes.remove(CACHING_MODE_ATTRIBUTE);
        }
        Ok(InlineVolumePv {
            // Upstream uses the disk's URI as the name, including its slashes.
            name: csi.handle.clone(),
            access_mode: READ_WRITE_ONCE,
            csi,
        })
    }

    fn to_in_tree(&self, csi: &CsiSource, _: &mut Volume) -> Result<Value> {
        let Some(name) = parse_disk_name(&csi.handle) else {
            return Err(TranslateError::bad_handle(&csi.handle, HANDLE_FORM));
        };
        let fs_type = non_empty_attribute(csi, FS_TYPE_ATTRIBUTE).unwrap_or(&csi.fs_type);
        // `fsType` and `readOnly` are written even when empty. Otherwise the API server would fill
        // in its defaults.
        let mut source = json!({
            "diskName": name,
            "diskURI": csi.handle,
            "kind": MANAGED,
            "fsType": fs_type,
            "readOnly": csi.read_only,
        });
        if let Some(mode) = non_empty_attribute(csi, CACHING_MODE_ATTRIBUTE) {
            source["cachingMode"] = mode.into();
        }
        Ok(source)
    }

    /// Upstream does not rename the parameter `fstype` here, although it does for AWS and GCE.
    fn class_to_csi(&self, class: &mut Class) -> Result<()> {
        class.zones_to_csi(ZONE_KEY)?;
        for expression in class.expressions_mut() {
            if expression.key != ZONE_KEY {
                continue;
            }
            for zone in expression.values.iter_mut().flatten() {
                // A numeric value is an Azure fault domain, not a zone. The driver treats a node in
                // a fault domain as having no zone.
                if zone.bytes().all(|byte| byte.is_ascii_digit()) {
                    zone.clear();
                }
            }
        }
        Ok(())
    }
}

fn non_empty_attribute<'a>(csi: &'a CsiSource, key: &str) -> Option<&'a str> {
    csi.attribute_ignore_case(key)
        .filter(|value| !value.is_empty())
}

pub(in crate::migration::translate) fn is_azure_disk_id(uri: &str) -> bool {
    parse_disk_name(uri).is_some()
}

/// Returns the disk name at the end of the URI of a blob or a managed disk.
///
/// The match is greedy, as it is upstream. It differs from upstream in ignoring case, because
/// Azure's IDs are case-insensitive.
fn parse_disk_name(uri: &str) -> Option<&str> {
    let lower = uri.to_ascii_lowercase();
    let name = if lower.len() > 4 && lower.starts_with("http") {
        let (_, rest) = lower.split_once("://")?;
        after_last(rest, "/vhds/")?
    } else {
        let (_, rest) = lower.split_once("/subscriptions/")?;
        let (_, rest) = rest.split_once("/resourcegroups/")?;
        after_last(rest, "/providers/microsoft.compute/disks/")?
    };
    // Take the name from the original URI to preserve its case.
    uri.get(uri.len() - name.len()..)
}

/// Returns the text after the last occurrence of `marker` that is not at the very end.
fn after_last<'a>(text: &'a str, marker: &str) -> Option<&'a str> {
    text.rmatch_indices(marker)
        .map(|(start, _)| &text[start + marker.len()..])
        .find(|rest| !rest.is_empty())
}
