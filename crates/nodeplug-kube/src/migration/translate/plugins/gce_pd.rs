//! GCE Persistent Disk.
//!
//! A handle contains the disk's project and its zone or region. An in-tree volume does not record
//! the project, and may not record the zone. So upstream (csi-translation-lib) writes
//! `UNSPECIFIED` for the unknown parts, and repairs the handle once the volume's node is known.

use serde_json::Value;

use super::{
    Class, CsiSource, Fields, InlineVolumePv, Result, Translator, Volume, disk_access_mode,
};
use crate::migration::translate::error::TranslateError;
use crate::migration::translate::topology::{
    BETA_KEYS, GA_KEYS, Topology, ZONE_SEPARATOR, common_region,
};
use crate::migration::translate::volume::{READ_ONLY_MANY, READ_WRITE_MANY, READ_WRITE_ONCE};

const ZONE_KEY: &str = "topology.gke.io/zone";
const UNSPECIFIED: &str = "UNSPECIFIED";
const HANDLE_FORM: &str = "projects/PROJECT/zones/ZONE/disks/NAME";
const NODE_ID_FORM: &str = "projects/PROJECT/zones/ZONE/instances/NAME";

pub(super) struct GcePd;

impl Translator for GcePd {
    fn to_csi(&self, source: &Fields<'_>, volume: &mut Volume) -> Result<CsiSource> {
        let location = disk_location(&volume.topology)?;
        let name = source.required_string("pdName")?;
        let handle = format!("projects/{UNSPECIFIED}/{location}/disks/{name}");
        volume.topology.zones_to_csi(ZONE_KEY);
        reduce_access_modes(volume)?;
        // For a whole disk, upstream writes an empty partition for GCE PD, but "0" for AWS EBS.
        let partition = match source.optional::<i32>("partition")? {
            None | Some(0) => String::new(),
            Some(number) => number.to_string(),
        };
        let mut csi = CsiSource::from_disk(source, handle)?;
        csi.set_attribute("partition", partition);
        Ok(csi)
    }

    fn inline_volume_pv(
        &self,
        driver: &str,
        source: &Fields<'_>,
        csi: CsiSource,
    ) -> Result<InlineVolumePv> {
        Ok(InlineVolumePv {
            name: format!("{driver}-{}", source.string_or_empty("pdName")?),
            access_mode: disk_access_mode(source.bool_or_false("readOnly")?),
            csi,
        })
    }

    fn to_in_tree(&self, csi: &CsiSource, volume: &mut Volume) -> Result<Value> {
        let disk = ResourceId::parse(&csi.handle).ok_or_else(|| bad_handle_error(&csi.handle))?;
        volume
            .topology
            .zones_to_in_tree(ZONE_KEY, Some(zone_to_region))?;
        let partition = csi.attribute("partition").filter(|text| !text.is_empty());
        csi.to_in_tree_disk("pdName", disk.name, partition)
    }

    fn class_to_csi(&self, class: &mut Class) -> Result<()> {
        class.rename_fs_type();
        class.zones_to_csi(ZONE_KEY)
    }

    fn repair_handle(&self, handle: &str, node_id: &str) -> Result<String> {
        let disk = ResourceId::parse(handle).ok_or_else(|| bad_handle_error(handle))?;
        // If the project is set, upstream leaves the handle unchanged, even if the zone is still
        // unspecified.
        if disk.project != UNSPECIFIED {
            return Ok(handle.into());
        }
        let node = ResourceId::parse(node_id).ok_or_else(|| bad_node_id_error(node_id))?;
        let location = match (disk.scope, disk.location) {
            ("zones", UNSPECIFIED) => node.location.into(),
            ("regions", UNSPECIFIED) => {
                zone_to_region(node.location).ok_or_else(|| bad_node_id_error(node_id))?
            }
            ("zones" | "regions", location) => location.into(),
            _ => return Err(bad_handle_error(handle)),
        };
        Ok(format!(
            "projects/{}/{}/{location}/disks/{}",
            node.project, disk.scope, disk.name
        ))
    }
}

/// The handle of a disk or the ID of a node: `projects/PROJECT/SCOPE/LOCATION/TYPE/NAME`.
struct ResourceId<'a> {
    project: &'a str,
    /// `zones` or `regions`, if the ID is well formed.
    scope: &'a str,
    location: &'a str,
    name: &'a str,
}

impl<'a> ResourceId<'a> {
    /// Like upstream, this only requires at least six parts, and does not validate any of them.
    fn parse(id: &'a str) -> Option<Self> {
        let parts: Vec<_> = id.split('/').collect();
        let [_, project, scope, location, _, name, ..] = parts[..] else {
            return None;
        };
        Some(Self {
            project,
            scope,
            location,
            name,
        })
    }
}

/// Returns the `zones/ZONE` part of a handle, or `regions/REGION` for a disk in several zones.
fn disk_location(topology: &Topology) -> Result<String> {
    // For the handle, upstream ignores the node affinity, and prefers the beta zone label to the GA
    // zone label.
    let key = if topology.label(BETA_KEYS.zone).is_empty() {
        GA_KEYS.zone
    } else {
        BETA_KEYS.zone
    };
    let zones = topology.label(key);
    if zones.is_empty() {
        return Ok(format!("zones/{UNSPECIFIED}"));
    }
    if !zones.contains(ZONE_SEPARATOR) {
        return Ok(format!("zones/{zones}"));
    }
    let field = format!("metadata.labels.{key}");
    let region = common_region(zones.split(ZONE_SEPARATOR), zone_to_region, &field)?;
    Ok(format!("regions/{region}"))
}

/// Reduces a volume's access modes to a single one, as upstream does. The result is never
/// `ReadWriteMany`, which the in-tree plugin accepted even though a disk has at most one writer.
fn reduce_access_modes(volume: &mut Volume) -> Result<()> {
    let Some(modes) = volume.spec()?.optional::<Vec<String>>("accessModes")? else {
        return Ok(());
    };
    let has_readers = modes.iter().any(|mode| mode == READ_ONLY_MANY);
    let has_writers = modes
        .iter()
        .any(|mode| mode == READ_WRITE_ONCE || mode == READ_WRITE_MANY);
    let kept = disk_access_mode(has_readers && !has_writers);
    volume.set_access_mode(kept);
    if modes.iter().any(|mode| mode != kept) {
        volume.warn(format!("accessModes is reduced to {kept}"));
    }
    Ok(())
}

/// Returns the region of a zone. A zone has exactly three parts, as in `us-east1-b`, and the first
/// two are its region.
fn zone_to_region(zone: &str) -> Option<String> {
    let parts: Vec<_> = zone.split('-').collect();
    let [area, place, _] = parts[..] else {
        return None;
    };
    Some(format!("{area}-{place}"))
}

fn bad_handle_error(handle: &str) -> TranslateError {
    TranslateError::bad_handle(handle, HANDLE_FORM)
}

fn bad_node_id_error(node_id: &str) -> TranslateError {
    let reason = format!("{node_id:?} is not of the form {NODE_ID_FORM}");
    TranslateError::new("nodeID", reason)
}
