//! The validation rules that a host applies to each type of plugin. The host, `doctor` and `check`
//! all use these rules.
//!
//! Each error is a message for the plugin's author that explains what to change.

use std::path::{Component, Path, PathBuf};

use crate::names;
use crate::proto::csi::NodeGetInfoResponse;
use crate::proto::device;
use crate::proto::dra::{v1, v1beta1};

/// The start of the error with which kubelets newer than 1.34 reject a `Register` call for a socket
/// whose `ListAndWatch` stream is still open. The socket's path follows this text.
pub const ALREADY_CONNECTED: &str = "device plugin already connected";

/// The maximum length in bytes of a node ID that the API server accepts in a CSINode.
const MAX_NODE_ID_BYTES: usize = 256;

/// Checks a CSI driver's `NodeGetInfo` response.
///
/// The API server would reject the same values, but later and with a less clear error.
///
/// # Errors
///
/// Returns an error if the node ID is empty or too long, or if a topology segment is not a valid
/// label.
pub fn check_node_info(info: &NodeGetInfoResponse) -> Result<(), String> {
    let length = info.node_id.len();
    if length == 0 {
        return Err("the node ID is empty; check the driver's node ID setting".into());
    }
    if length > MAX_NODE_ID_BYTES {
        return Err(format!(
            "the node ID has {length} bytes, but the limit is {MAX_NODE_ID_BYTES}; use a shorter ID"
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

/// Converts the volume limit that a CSI driver reports to the limit to publish in the CSINode.
///
/// Like the kubelet, this treats zero or a negative value as no limit, and clamps the value to
/// `i32::MAX`.
pub fn volume_limit(reported: i64) -> Option<i32> {
    if reported <= 0 {
        return None;
    }
    Some(i32::try_from(reported).unwrap_or(i32::MAX))
}

/// Resolves the `endpoint` of a `Register` call against the device plugin directory.
///
/// This matches the kubelet, which joins the paths as Go does: a leading slash is ignored, and `..`
/// is resolved lexically, without accessing the file system.
pub fn resolve_device_endpoint(dir: &Path, endpoint: &str) -> PathBuf {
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

/// Checks a device plugin's resource name and versions. The rules are the same whether the plugin
/// registers through `kubelet.sock` or through the registry directory.
///
/// # Errors
///
/// Returns an error if the name is invalid, or if [`choose_device_version`] finds no supported
/// version.
pub fn check_device_plugin(name: &str, versions: &[String]) -> Result<(), String> {
    names::check_resource_name(name).map_err(|error| error.to_string())?;
    choose_device_version(versions)?;
    Ok(())
}

/// Selects the API version to use with a device plugin. The protocol has only one version.
///
/// # Errors
///
/// Returns an error if the plugin does not list that version.
pub fn choose_device_version(versions: &[String]) -> Result<&str, String> {
    first_supported(versions, &[device::VERSION])
}

/// Selects the service to use with a DRA driver. Like the kubelet, this selects the first supported
/// service in the driver's list.
///
/// # Errors
///
/// Returns an error if the driver lists no supported service.
pub fn choose_dra_version(versions: &[String]) -> Result<&str, String> {
    first_supported(versions, &[v1::VERSION, v1beta1::VERSION])
}

fn first_supported<'a>(versions: &'a [String], known: &[&str]) -> Result<&'a str, String> {
    for version in versions {
        if known.contains(&version.as_str()) {
            return Ok(version);
        }
    }
    let known = known.join(" or ");
    Err(format!(
        "unsupported versions {versions:?}; the plugin must list {known}"
    ))
}

/// Selects the version to use with a CSI driver, which is the highest 1.x version that it lists.
///
/// # Errors
///
/// Returns an error if the driver lists no 1.x version.
pub fn choose_csi_version(versions: &[String]) -> Result<&str, String> {
    let mut highest = None;
    let mut highest_numbers = Vec::new();
    for version in versions {
        let Some(numbers) = parse_version(version) else {
            continue;
        };
        if numbers.starts_with(&[1]) && numbers >= highest_numbers {
            highest = Some(version.as_str());
            highest_numbers = numbers;
        }
    }
    highest.ok_or_else(|| {
        format!("unsupported versions {versions:?}; the driver must list 1.x, like \"1.0.0\"")
    })
}

/// Parses a version as the kubelet does: an optional `v`, two or more numbers separated by dots,
/// and then any suffix.
fn parse_version(version: &str) -> Option<Vec<u64>> {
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

    fn chosen_csi_version(versions: &[&str]) -> Option<String> {
        let versions: Vec<String> = versions.iter().map(|&version| version.into()).collect();
        choose_csi_version(&versions).ok().map(String::from)
    }

    #[test]
    fn the_highest_1_x_csi_version_is_chosen() {
        let chosen = chosen_csi_version(&["0.3.0", "1.2", "v1.10.0-rc1", "2.0.0", "junk"]);
        assert_eq!(chosen.unwrap(), "v1.10.0-rc1");
    }

    #[test]
    fn a_csi_version_may_start_with_a_space() {
        assert_eq!(chosen_csi_version(&[" 1.0"]).unwrap(), " 1.0");
    }

    #[test]
    fn a_csi_driver_without_a_valid_1_x_version_is_rejected() {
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
            assert_eq!(chosen_csi_version(versions), None, "{versions:?}");
        }
    }
}
