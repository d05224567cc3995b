//! AWS Elastic Block Store. *Upstream* is Kubernetes' csi-translation-lib.

use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::{Class, CsiSource, Fields, Result, Translator, Volume};

const ZONE_KEY: &str = "topology.ebs.csi.aws.com/zone";

pub(super) struct AwsEbs;

impl Translator for AwsEbs {
    fn to_csi(&self, source: &Fields<'_>, volume: &mut Volume) -> Result<CsiSource> {
        let id = source.required_string("volumeID")?;
        let Some(handle) = volume_id_to_handle(&id) else {
            let reason = format!("{id:?} is not of the form aws://ZONE/vol-ID");
            return Err(source.error("volumeID", reason));
        };
        volume.topology.zones_to_csi(ZONE_KEY);
        let partition: i32 = source.optional("partition")?.unwrap_or(0);
        let mut csi = CsiSource::from_disk(source, handle)?;
        // For a whole disk, upstream writes the partition "0" for AWS EBS, but an empty value for
        // GCE PD.
        csi.set_attribute("partition", partition.to_string());
        Ok(csi)
    }

    fn to_in_tree(&self, csi: &CsiSource, volume: &mut Volume) -> Result<Value> {
        volume
            .topology
            .zones_to_in_tree(ZONE_KEY, Some(zone_to_region))?;
        // Upstream rejects an empty partition here, although it accepts one for GCE PD.
        csi.to_in_tree_disk("volumeID", &csi.handle, csi.attribute("partition"))
    }

    fn class_to_csi(&self, class: &mut Class) -> Result<()> {
        class.rename_fs_type();
        // The in-tree plugin raised an IOPS value that was too low to the AWS minimum. The driver
        // does that only if this parameter is set.
        if class.has_parameter("iopspergb") {
            class.set_parameter("allowautoiopspergbincrease", "true");
        }
        class.zones_to_csi(ZONE_KEY)
    }
}

/// Extracts `vol-ID` from `aws://ZONE/vol-ID`, where the zone may be empty.
fn volume_id_to_handle(id: &str) -> Option<String> {
    let Some(url) = id.strip_prefix("aws://") else {
        // Upstream accepts any other ID without checking it.
        return Some(id.into());
    };
    let path = url_path(url)?;
    let handle = path.trim_matches('/');
    if !handle.starts_with("vol-") || handle.contains('/') {
        return None;
    }
    Some(handle.into())
}

/// Returns the decoded path of a URL whose scheme has been stripped.
///
/// Upstream uses Go's `url.Parse`, which drops the query and the fragment. It rejects a space in
/// the host, a non-numeric port and an invalid escape.
fn url_path(url: &str) -> Option<String> {
    let without_query = url.split(['?', '#']).next()?;
    let (host, path) = without_query.split_once('/')?;
    let port = host.rsplit_once(':').map_or("", |(_, port)| port);
    if host.contains(' ') || !port.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    for after_percent in path.split('%').skip(1) {
        let digits = after_percent.get(..2)?;
        if !digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return None;
        }
    }
    let path = percent_decode_str(path).decode_utf8().ok()?;
    Some(path.into_owned())
}

/// Returns the region of a zone. Upstream distinguishes the types of zone by the number of parts in
/// the name.
fn zone_to_region(zone: &str) -> Option<String> {
    let parts: Vec<_> = zone.split('-').collect();
    match parts.len() {
        // For `us-east-1a` and `us-gov-west-1b`, drop the final letter.
        3 | 4 if parts.last()?.len() == 2 => zone.get(..zone.len() - 1).map(String::from),
        // A local zone such as `us-west-2-lax-1a`, or a Wavelength zone, starts with its region.
        5 | 7 => Some(parts[..3].join("-")),
        _ => None,
    }
}
