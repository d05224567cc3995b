//! What a host requires of each type of plugin. The host, `doctor` and `check` share it.
//!
//! Each error is a sentence for the plugin's author, which says what to change.

use std::path::{Component, Path, PathBuf};

use crate::names;
use crate::proto::csi::NodeGetInfoResponse;
use crate::proto::device;
use crate::proto::dra::{v1, v1beta1};

/// How kubelets after 1.34 refuse a `Register` for a socket whose stream is open. The socket's path
/// follows.
pub const ALREADY_CONNECTED: &str = "device plugin already connected";

/// The longest node ID, in bytes, that the API server takes in a CSINode.
const MAX_NODE_ID: usize = 256;

/// Checks a CSI driver's answer to `NodeGetInfo`.
///
/// The API server would refuse the same things, later and less clearly.
///
/// # Errors
///
/// Fails if the node ID is empty or too long, or a topology segment makes no valid label.
pub fn check_node_info(info: &NodeGetInfoResponse) -> Result<(), String> {
    let length = info.node_id.len();
    if length == 0 {
        return Err("the node ID is empty; check the driver's node ID setting".into());
    }
    if length > MAX_NODE_ID {
        return Err(format!(
            "the node ID has {length} bytes, and Kubernetes takes {MAX_NODE_ID}; use a shorter one"
        ));
    }

    let Some(topology) = &info.accessible_topology else {
        return Ok(());
    };
    for (key, value) in &topology.segments {
        names::check_qualified_name(key, "topology key").map_err(|error| error.to_string())?;
        names::check_label_value(value).map_err(|error| format!("topology key {key}: {error}"))?;
    }
    Ok(())
}

/// The volume limit to publish for the one that a CSI driver reports.
///
/// Like the kubelet, this takes zero or less as no limit, and clamps a huge one.
pub fn volume_limit(reported: i64) -> Option<i32> {
    if reported <= 0 {
        return None;
    }
    Some(i32::try_from(reported).unwrap_or(i32::MAX))
}

/// The path of the `endpoint` in a `Register` call.
///
/// The kubelet joins it to its directory as Go does: a leading slash counts for nothing, and `..`
/// is resolved without a look at the disk.
pub fn device_endpoint(dir: &Path, endpoint: &str) -> PathBuf {
    let mut path = dir.to_owned();
    for component in Path::new(endpoint).components() {
        match component {
            Component::Normal(name) => path.push(name),
            Component::ParentDir => {
                path.pop();
            }
            _ => {}
        }
    }
    path
}

/// Checks a device plugin's resource name and versions, whichever way it registers.
///
/// # Errors
///
/// Fails if the name is not valid, or [`device_version`] finds none.
pub fn check_device_plugin(name: &str, versions: &[String]) -> Result<(), String> {
    names::check_resource_name(name).map_err(|error| error.to_string())?;
    device_version(versions)?;
    Ok(())
}

/// Chooses among a device plugin's versions. The protocol has only one.
///
/// # Errors
///
/// Fails if the plugin does not list it.
pub fn device_version(versions: &[String]) -> Result<&str, String> {
    first_known(versions, &[device::VERSION])
}

/// Chooses among a DRA driver's services: like the kubelet, the first in the driver's own order.
///
/// # Errors
///
/// Fails if the driver lists none that we know.
pub fn dra_version(versions: &[String]) -> Result<&str, String> {
    first_known(versions, &[v1::VERSION, v1beta1::VERSION])
}

fn first_known<'a>(versions: &'a [String], known: &[&str]) -> Result<&'a str, String> {
    for version in versions {
        if known.contains(&version.as_str()) {
            return Ok(version);
        }
    }
    let known = known.join(" or ");
    Err(format!("unsupported versions {versions:?}; list {known}"))
}

/// Chooses among a CSI driver's versions: the highest 1.x.
///
/// # Errors
///
/// Fails if the driver lists no 1.x.
pub fn csi_version(versions: &[String]) -> Result<&str, String> {
    let mut highest = None;
    let mut highest_numbers = Vec::new();
    for version in versions {
        let Some(numbers) = version_numbers(version) else {
            continue;
        };
        if numbers.starts_with(&[1]) && numbers >= highest_numbers {
            highest = Some(version.as_str());
            highest_numbers = numbers;
        }
    }
    highest.ok_or_else(|| format!("unsupported versions {versions:?}; list a 1.x, like \"1.0.0\""))
}

/// Reads a version as the kubelet does: an optional `v`, two or more numbers, then anything.
fn version_numbers(version: &str) -> Option<Vec<u64>> {
    let version = version.trim_start();
    let version = version.strip_prefix('v').unwrap_or(version);
    let major_has_leading_zero = version.starts_with('0') && !version.starts_with("0.");
    if major_has_leading_zero {
        return None;
    }

    let end = version
        .find(|c: char| !c.is_ascii_digit() && c != '.')
        .unwrap_or(version.len());
    let mut numbers = Vec::new();
    for part in version[..end].split('.') {
        if part.is_empty() {
            break;
        }
        numbers.push(part.parse().ok()?);
    }

    if numbers.len() < 2 {
        return None;
    }
    Some(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen_for_csi(versions: &[&str]) -> Option<String> {
        let versions: Vec<String> = versions.iter().map(|&version| version.into()).collect();
        csi_version(&versions).ok().map(String::from)
    }

    #[test]
    fn the_highest_csi_version_of_major_one_is_chosen() {
        let chosen = chosen_for_csi(&["0.3.0", "1.2", "v1.10.0-rc1", "2.0.0", "junk"]);
        assert_eq!(chosen.unwrap(), "v1.10.0-rc1");
    }

    #[test]
    fn a_csi_version_may_start_with_a_space() {
        assert_eq!(chosen_for_csi(&[" 1.0"]).unwrap(), " 1.0");
    }

    #[test]
    fn a_csi_driver_with_no_valid_version_of_major_one_is_refused() {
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
            assert_eq!(chosen_for_csi(versions), None, "{versions:?}");
        }
    }
}
