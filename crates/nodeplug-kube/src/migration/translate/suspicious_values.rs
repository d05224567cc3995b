//! Warns about values that are clearly mistakes, but that Kubernetes' csi-translation-lib passes
//! through unchanged.

use super::plugins::is_azure_disk_id;
use crate::migration::plugin::InTreePlugin;

/// Returns a warning if a translated volume handle cannot be valid.
pub(super) fn check_handle(plugin: InTreePlugin, handle: &str) -> Option<String> {
    // Only vSphere handles, which are paths, may contain spaces.
    let has_stray_space = match plugin {
        InTreePlugin::Vsphere => handle.trim() != handle,
        _ => handle.contains(char::is_whitespace),
    };

    let problem = if handle.is_empty() || handle.ends_with('/') {
        "does not name a volume"
    } else if has_placeholder(handle) {
        "has a placeholder that was not filled in"
    } else if has_stray_space {
        "contains whitespace"
    } else if plugin == InTreePlugin::AwsEbs && !handle.starts_with("vol-") {
        "does not start with vol-"
    } else if plugin == InTreePlugin::AzureDisk && !is_azure_disk_id(handle) {
        "is not the ID of an Azure disk"
    } else {
        return None;
    };
    Some(format!(
        "the handle {handle:?} {problem}, so the driver will not find it"
    ))
}

/// Returns a warning if a zone from the parameter `zone` or `zones` cannot be valid.
pub(super) fn check_zone(zone: &str) -> Option<String> {
    let problem = if zone.trim().is_empty() {
        "is empty"
    } else if has_placeholder(zone) {
        "has a placeholder that was not filled in"
    } else if zone.contains(',') {
        "contains a comma (use the parameter zones for a list)"
    } else if zone.contains(char::is_whitespace) {
        "contains whitespace"
    } else {
        return None;
    };
    Some(format!(
        "the zone {zone:?} {problem}, so no node will match it"
    ))
}

fn has_placeholder(text: &str) -> bool {
    ["${", "$(", "{{"].iter().any(|start| text.contains(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_invalid_handles_get_a_warning() {
        use InTreePlugin::*;
        assert_eq!(check_handle(AwsEbs, "vol-1"), None);
        assert_eq!(check_handle(Vsphere, "[store] a.vmdk"), None);

        for (plugin, handle) in [
            (Cinder, ""),
            (GcePd, "projects/UNSPECIFIED/zones/a/disks/"),
            (GcePd, "projects/UNSPECIFIED/zones/ a/disks/d"),
            (Portworx, "${ID}"),
            (Vsphere, "[store] a.vmdk "),
            (AwsEbs, "snap-1"),
            (AzureDisk, "disk-1"),
        ] {
            assert!(check_handle(plugin, handle).is_some(), "{handle}");
        }
    }

    #[test]
    fn only_invalid_zones_get_a_warning() {
        assert_eq!(check_zone("us-east1-b"), None);
        for zone in ["", " b", "a,b", "{{zone}}"] {
            assert!(check_zone(zone).is_some(), "{zone}");
        }
    }
}
