use serde_json::Value;

use super::class::CSI_FS_TYPE;
use super::{Class, Csi, Fields, Result, Translator, Volume};

const ZONE_KEY: &str = "topology.ebs.csi.aws.com/zone";

pub(in super::super) struct AwsEbs;

impl Translator for AwsEbs {
    fn to_csi(&self, source: &Fields<'_>, volume: &mut Volume) -> Result<Csi> {
        let id = source.required("volumeID")?;
        let handle = handle(&id).ok_or_else(|| {
            source.error(
                "volumeID",
                format!("{id:?} is not of the form aws://ZONE/vol-ID"),
            )
        })?;
        volume.topology.zones_to_csi(ZONE_KEY);
        let partition: i32 = source.optional("partition")?.unwrap_or(0);
        Ok(Csi::like(source, handle)?.with("partition", partition.to_string()))
    }

    fn to_in_tree(&self, csi: &Csi, volume: &mut Volume) -> Result<Value> {
        volume.topology.zones_to_in_tree(ZONE_KEY, Some(region))?;
        csi.disk("volumeID", &csi.handle, csi.attributes.get("partition"))
    }

    fn class(&self, class: &mut Class) -> Result<()> {
        class.rename("fstype", CSI_FS_TYPE);
        // The in-tree plugin raised too few IOPS to the least that AWS takes, and the driver does so only if asked.
        if class
            .parameters
            .keys()
            .any(|key| key.eq_ignore_ascii_case("iopspergb"))
        {
            class
                .parameters
                .insert("allowautoiopspergbincrease".into(), "true".into());
        }
        class.move_zones(ZONE_KEY)
    }
}

fn handle(id: &str) -> Option<String> {
    let Some(url) = id.strip_prefix("aws://") else {
        return Some(id.into());
    };
    let (zone, path) = url.split(['?', '#']).next()?.split_once('/')?;
    let is_escape = |rest: &str| {
        rest.get(..2)
            .is_some_and(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()))
    };
    let port = zone.rsplit_once(':').map_or("", |(_, port)| port);
    let is_url = path.split('%').skip(1).all(is_escape)
        && port.bytes().all(|byte| byte.is_ascii_digit())
        && !zone.contains(' ');
    let path = percent_encoding::percent_decode_str(path)
        .decode_utf8()
        .ok()?;
    let name = path.trim_matches('/');
    (name.starts_with("vol-") && !name.contains('/') && is_url).then(|| name.into())
}

/// `us-east-1a` and `us-gov-west-1b` lose their letter; local and wavelength zones start with their region.
fn region(zone: &str) -> Option<String> {
    let parts: Vec<_> = zone.split('-').collect();
    match parts.len() {
        3 | 4 if parts.last()?.len() == 2 => zone.get(..zone.len() - 1).map(Into::into),
        5 | 7 => Some(parts[..3].join("-")),
        _ => None,
    }
}
