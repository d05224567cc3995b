//! Validates a `GetInfo` response as the kubelet does. Each error is a message that `doctor` or
//! `check` prints in its report.

use crate::proto::registration::{CSI_PLUGIN, DEVICE_PLUGIN, DRA_PLUGIN, PluginInfo};
use crate::{names, rules};

/// Checks that the kubelet has a handler for the plugin's type.
pub fn check_type(info: &PluginInfo) -> Result<(), String> {
    match info.r#type.as_str() {
        CSI_PLUGIN | DEVICE_PLUGIN | DRA_PLUGIN => Ok(()),
        other => Err(format!(
            "the plugin's type is {other:?}, but the kubelet accepts only {CSI_PLUGIN}, \
             {DEVICE_PLUGIN} and {DRA_PLUGIN}"
        )),
    }
}

/// Checks the plugin's name: a resource name for a device plugin, and a driver name otherwise.
pub fn check_name(info: &PluginInfo) -> Result<(), String> {
    let result = match info.r#type.as_str() {
        DEVICE_PLUGIN => names::check_resource_name(&info.name),
        _ => names::check_driver_name(&info.name),
    };
    result.map_err(|error| error.to_string())
}

/// Returns the version that the kubelet would choose. The plugin must have passed [`check_type`].
pub fn choose_version(info: &PluginInfo) -> Result<&str, String> {
    match info.r#type.as_str() {
        CSI_PLUGIN => rules::choose_csi_version(&info.supported_versions),
        DEVICE_PLUGIN => rules::choose_device_version(&info.supported_versions),
        _ => rules::choose_dra_version(&info.supported_versions),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn info(plugin_type: &str, name: &str) -> PluginInfo {
        PluginInfo {
            r#type: plugin_type.into(),
            name: name.into(),
            endpoint: String::new(),
            supported_versions: vec!["v1beta1".into(), "1.0.0".into(), "v1.DRAPlugin".into()],
        }
    }

    #[test]
    fn a_type_must_be_spelt_exactly() {
        assert_eq!(check_type(&info("CSIPlugin", "a")), Ok(()));
        assert!(check_type(&info("csiplugin", "a")).is_err());
    }

    #[test]
    fn only_a_device_plugin_may_use_a_resource_name() {
        assert_eq!(check_name(&info(DEVICE_PLUGIN, "example.com/a")), Ok(()));
        assert!(check_name(&info(DEVICE_PLUGIN, "a")).is_err());
        assert!(check_name(&info(CSI_PLUGIN, "example.com/a")).is_err());
    }

    #[test]
    fn the_chosen_version_depends_on_the_plugin_type() {
        assert_eq!(choose_version(&info(CSI_PLUGIN, "a")), Ok("1.0.0"));
        assert_eq!(choose_version(&info(DEVICE_PLUGIN, "a")), Ok("v1beta1"));
        assert_eq!(choose_version(&info(DRA_PLUGIN, "a")), Ok("v1.DRAPlugin"));
    }
}
