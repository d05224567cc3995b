//! What a host requires of each type of plugin. The host, `doctor` and `check` share it. Not a stable API.

use crate::names;
use crate::proto::csi::NodeGetInfoResponse;
use crate::proto::device;
use crate::proto::dra::{v1, v1beta1};

const MAX_NODE_ID: usize = 256;

/// The API server would refuse the same things, later and less clearly.
pub fn check_node_info(info: &NodeGetInfoResponse) -> Result<(), String> {
    match info.node_id.len() {
        0 => return Err("the node ID is empty; check the driver's node ID setting".into()),
        length if length > MAX_NODE_ID => {
            return Err(format!(
                "the node ID has {length} bytes, and Kubernetes takes {MAX_NODE_ID}; use a shorter one"
            ));
        }
        _ => {}
    }
    for (key, value) in info
        .accessible_topology
        .iter()
        .flat_map(|topology| &topology.segments)
    {
        names::check_qualified_name(key, "topology key").map_err(|error| error.to_string())?;
        names::check_label_value(value).map_err(|error| format!("topology key {key}: {error}"))?;
    }
    Ok(())
}

/// Like the kubelet, takes a negative limit as none, and clamps a huge one.
pub fn volume_limit(reported: i64) -> Option<i32> {
    (reported > 0).then(|| reported.try_into().unwrap_or(i32::MAX))
}

/// A device plugin's resource name and versions, whichever way it registers.
pub fn check_device_plugin(name: &str, versions: &[String]) -> Result<(), String> {
    names::check_resource_name(name).map_err(|error| error.to_string())?;
    device_version(versions).map(drop)
}

/// The only version that device plugins have.
pub fn device_version(versions: &[String]) -> Result<&str, String> {
    first_known(versions, &[device::VERSION])
}

/// Like the kubelet, takes the first in the plugin's own order.
pub fn dra_version(versions: &[String]) -> Result<&str, String> {
    first_known(versions, &[v1::VERSION, v1beta1::VERSION])
}

fn first_known<'a>(versions: &'a [String], known: &[&str]) -> Result<&'a str, String> {
    let found = versions
        .iter()
        .map(String::as_str)
        .find(|version| known.contains(version));
    found.ok_or_else(|| {
        format!(
            "unsupported versions {versions:?}; list {}",
            known.join(" or ")
        )
    })
}

/// The highest 1.x.
pub fn csi_version(versions: &[String]) -> Result<&str, String> {
    let parsed = versions
        .iter()
        .filter_map(|text| Some((parse(text)?, text.as_str())));
    let highest = parsed
        .filter(|(numbers, _)| numbers.first() == Some(&1))
        .max_by(|a, b| a.0.cmp(&b.0));
    highest
        .map(|(_, text)| text)
        .ok_or_else(|| format!("unsupported versions {versions:?}; list a 1.x, like \"1.0.0\""))
}

/// An optional `v`, then two or more numbers, then anything.
fn parse(text: &str) -> Option<Vec<u64>> {
    let text = text.trim_start();
    let text = text.strip_prefix('v').unwrap_or(text);
    let numeric = text
        .split(|c: char| !c.is_ascii_digit() && c != '.')
        .next()?;
    let numbers = numeric
        .split('.')
        .take_while(|part| !part.is_empty())
        .map(|part| part.parse().ok());
    let numbers: Vec<u64> = numbers.collect::<Option<_>>()?;
    let leading_zero = text.starts_with('0') && !text.starts_with("0.");
    (numbers.len() >= 2 && !leading_zero).then_some(numbers)
}

#[cfg(test)]
mod tests {
    fn choose(versions: &[&str]) -> Option<String> {
        super::csi_version(&versions.iter().map(|v| v.to_string()).collect::<Vec<_>>())
            .ok()
            .map(Into::into)
    }

    #[test]
    fn the_highest_of_major_one_wins() {
        assert_eq!(
            choose(&["0.3.0", "1.2", "v1.10.0-rc1", "2.0.0", "junk"]).unwrap(),
            "v1.10.0-rc1"
        );
        assert_eq!(choose(&[" 1.0"]).unwrap(), " 1.0");
    }

    #[test]
    fn others_are_refused() {
        for versions in [
            &[][..],
            &["1"],
            &["v1"],
            &["1."],
            &["01.0"],
            &["0.3.0"],
            &["2.0.0"],
            &["1.99999999999999999999"],
        ] {
            assert_eq!(choose(versions), None, "{versions:?}");
        }
    }
}
