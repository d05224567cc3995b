use serde_json::Value;

use super::class::CSI_FS_TYPE;
use super::topology::{BETA, GA, ZONE_SEPARATOR, common_region};
use super::volume::bad_handle;
use super::{
    Class, Csi, Fields, READ_ONLY_MANY, READ_WRITE_MANY, READ_WRITE_ONCE, Result, TranslateError,
    Translator, Volume, access_mode,
};

const ZONE_KEY: &str = "topology.gke.io/zone";
const UNSPECIFIED: &str = "UNSPECIFIED";
const HANDLE_FORM: &str = "projects/PROJECT/zones/ZONE/disks/NAME";

pub(in super::super) struct GcePd;

impl Translator for GcePd {
    fn to_csi(&self, source: &Fields<'_>, volume: &mut Volume) -> Result<Csi> {
        let handle = format!(
            "projects/{UNSPECIFIED}/{}/disks/{}",
            location(volume)?,
            source.required("pdName")?
        );
        volume.topology.zones_to_csi(ZONE_KEY);
        if let Some(modes) = volume.spec()?.optional::<Vec<String>>("accessModes")? {
            let has = |mode: &str| modes.iter().any(|listed| listed == mode);
            let read_only = has(READ_ONLY_MANY) && !has(READ_WRITE_ONCE) && !has(READ_WRITE_MANY);
            let mode = if read_only {
                READ_ONLY_MANY
            } else {
                READ_WRITE_ONCE
            };
            volume.set_access_mode(mode);
            volume.warn_if(
                modes.iter().any(|listed| listed != mode),
                &format!("accessModes becomes {mode} alone"),
            );
        }
        let partition = source
            .optional::<i32>("partition")?
            .filter(|&number| number != 0);
        Ok(Csi::like(source, handle)?.with(
            "partition",
            partition
                .map(|number| number.to_string())
                .unwrap_or_default(),
        ))
    }

    fn inline(
        &self,
        driver: &str,
        source: &Fields<'_>,
        _: &mut Csi,
    ) -> Result<(String, &'static str)> {
        Ok((
            format!("{driver}-{}", source.text("pdName")?),
            access_mode(source)?,
        ))
    }

    fn to_in_tree(&self, csi: &Csi, volume: &mut Volume) -> Result<Value> {
        let [.., name] = parts(&csi.handle).ok_or_else(|| bad_handle(&csi.handle, HANDLE_FORM))?;
        volume.topology.zones_to_in_tree(ZONE_KEY, Some(region))?;
        csi.disk(
            "pdName",
            name,
            csi.attributes
                .get("partition")
                .filter(|partition| !partition.is_empty()),
        )
    }

    fn class(&self, class: &mut Class) -> Result<()> {
        class.rename("fstype", CSI_FS_TYPE);
        class.move_zones(ZONE_KEY)
    }
}

/// Only labels count here, and the older one first.
fn location(volume: &Volume) -> Result<String> {
    let key = if volume.topology.label(BETA.zone).is_empty() {
        GA.zone
    } else {
        BETA.zone
    };
    match volume.topology.label(key) {
        "" => Ok(format!("zones/{UNSPECIFIED}")),
        zone if !zone.contains(ZONE_SEPARATOR) => Ok(format!("zones/{zone}")),
        zones => common_region(zones.split(ZONE_SEPARATOR), region)
            .map(|region| format!("regions/{region}"))
            .map_err(|reason| TranslateError::new(format!("metadata.labels.{key}"), reason)),
    }
}

fn region(zone: &str) -> Option<String> {
    zone.rsplit_once('-')
        .filter(|_| zone.split('-').count() == 3)
        .map(|(region, _)| region.into())
}

/// The first six parts of a disk's handle or of a node's ID.
fn parts(id: &str) -> Option<[&str; 6]> {
    Vec::from_iter(id.split('/').take(6)).try_into().ok()
}

pub(in super::super) fn repair_handle(handle: &str, node_id: &str) -> Result<String> {
    let [_, project, scope, place, _, name] =
        parts(handle).ok_or_else(|| bad_handle(handle, HANDLE_FORM))?;
    if project != UNSPECIFIED {
        return Ok(handle.into());
    }
    let bad_node = || {
        TranslateError::new(
            "nodeID",
            format!("{node_id:?} is not of the form projects/PROJECT/zones/ZONE/instances/NAME"),
        )
    };
    let [_, project, _, node_zone, ..] = parts(node_id).ok_or_else(bad_node)?;
    let place = match (scope, place) {
        ("zones", UNSPECIFIED) => node_zone.into(),
        ("regions", UNSPECIFIED) => region(node_zone).ok_or_else(bad_node)?,
        ("zones" | "regions", place) => place.into(),
        _ => return Err(bad_handle(handle, HANDLE_FORM)),
    };
    Ok(format!("projects/{project}/{scope}/{place}/disks/{name}"))
}
