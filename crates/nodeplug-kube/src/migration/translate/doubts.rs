//! Warns of values that upstream passes on, though nobody can have meant them.

use super::plugins::is_azure_disk_id;
use crate::migration::plugin::InTreePlugin;

/// For the handle that a volume gets.
pub(super) fn of_handle(plugin: InTreePlugin, handle: &str) -> Option<String> {
    // Only vSphere's paths have spaces in them.
    let has_stray_space = match plugin {
        InTreePlugin::Vsphere => handle.trim() != handle,
        _ => handle.contains(char::is_whitespace),
    };

    let problem = if handle.is_empty() || handle.ends_with('/') {
        "names no volume"
    } else if has_placeholder(handle) {
        "has a placeholder that was not filled in"
    } else if has_stray_space {
        "has white space in it"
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

/// For a zone that the parameter `zone` or `zones` gives.
pub(super) fn of_zone(zone: &str) -> Option<String> {
    let problem = if zone.trim().is_empty() {
        "is empty"
    } else if has_placeholder(zone) {
        "has a placeholder that was not filled in"
    } else if zone.contains(',') {
        "has a comma, and a list belongs in zones"
    } else if zone.contains(char::is_whitespace) {
        "has white space in it"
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
    fn only_a_handle_that_can_name_a_volume_passes() {
        use InTreePlugin::*;
        assert_eq!(of_handle(AwsEbs, "vol-1"), None);
        assert_eq!(of_handle(Vsphere, "[store] a.vmdk"), None);

        for (plugin, handle) in [
            (Cinder, ""),
            (GcePd, "projects/UNSPECIFIED/zones/a/disks/"),
            (GcePd, "projects/UNSPECIFIED/zones/ a/disks/d"),
            (Portworx, "${ID}"),
            (Vsphere, "[store] a.vmdk "),
            (AwsEbs, "snap-1"),
            (AzureDisk, "disk-1"),
        ] {
            assert!(of_handle(plugin, handle).is_some(), "{handle}");
        }
    }

    #[test]
    fn only_a_zone_that_can_be_a_label_passes() {
        assert_eq!(of_zone("us-east1-b"), None);
        for zone in ["", " b", "a,b", "{{zone}}"] {
            assert!(of_zone(zone).is_some(), "{zone}");
        }
    }
}
