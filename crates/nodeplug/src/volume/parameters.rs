//! The StorageClass parameters that Kubernetes' external-provisioner handles itself.
//!
//! A driver's documentation lists these parameters next to the driver's own, but the driver ignores
//! them.

use std::collections::BTreeMap;

use super::error::Error;
use crate::csi::NewVolume;

const RESERVED_PREFIX: &str = "csi.storage.k8s.io/";
const FS_TYPE_KEY: &str = "csi.storage.k8s.io/fstype";
/// The provisioner adds these parameters, and some drivers name a volume's directory after them.
const METADATA_KEYS: [&str; 3] = ["pv/name", "pvc/name", "pvc/namespace"];

const PV_NAME_KEY: &str = "csi.storage.k8s.io/pv/name";
const PVC_NAME_KEY: &str = "csi.storage.k8s.io/pvc/name";
/// In the value of [`PV_NAME_KEY`] or [`PVC_NAME_KEY`], this stands for the name in the
/// `CreateVolume` request.
const PV_NAME_TEMPLATE: &str = "${pv.name}";

/// Returns the parameters to send in the `CreateVolume` request that has this name.
pub(super) fn for_request(
    mut parameters: BTreeMap<String, String>,
    request_name: &str,
) -> BTreeMap<String, String> {
    for key in [PV_NAME_KEY, PVC_NAME_KEY] {
        if let Some(value) = parameters.get_mut(key) {
            *value = value.replace(PV_NAME_TEMPLATE, request_name);
        }
    }
    parameters
}

/// Replaces the names in a copy's parameters with the random name of its request. A driver that
/// names directories after them would otherwise write the copy over its source, or over an earlier
/// volume of the same name.
pub(super) fn use_random_names(parameters: &mut BTreeMap<String, String>) {
    for key in [PV_NAME_KEY, PVC_NAME_KEY] {
        if let Some(name) = parameters.get_mut(key) {
            PV_NAME_TEMPLATE.clone_into(name);
        }
    }
}

/// Returns whether `requested` repeats the `recorded` parameters, which may be those of a copy.
pub(super) fn is_same_request(
    recorded: &BTreeMap<String, String>,
    requested: &BTreeMap<String, String>,
) -> bool {
    let mut for_copy = requested.clone();
    use_random_names(&mut for_copy);
    recorded == requested || *recorded == for_copy
}

/// Returns whether a parameter of a StorageClass, such as a subdirectory, is a template of the
/// claim's name alone. Every host then gets the same data for the same volume name.
pub fn names_data_after_claim(parameters: &BTreeMap<String, String>) -> bool {
    let has_any = |value: &str, signs: &[&str]| signs.iter().any(|sign| value.contains(sign));
    let has_random_claim_name = parameters
        .get(PVC_NAME_KEY)
        .is_some_and(|name| name.contains(PV_NAME_TEMPLATE));
    !has_random_claim_name
        && parameters.values().any(|value| {
            has_any(value, &["${pvc.", ".PVC", "csi.storage.k8s.io/pvc/"])
                && !has_any(value, &["${pv.", ".PVName", "csi.storage.k8s.io/pv/"])
        })
}

/// Applies the file system type parameter, and rejects reserved parameters that would have no
/// effect.
pub(super) fn apply_reserved_parameters(volume: &mut NewVolume) -> Result<(), Error> {
    for (key, value) in &volume.parameters {
        // The key `fstype` without the prefix sets the type too, but unlike `FS_TYPE_KEY` it is
        // still passed on to the driver.
        if key == FS_TYPE_KEY || key.eq_ignore_ascii_case("fstype") {
            let fs_type = &mut volume.access.fs_type;
            if !fs_type.is_empty() && fs_type != value {
                return Err(Error::invalid(format!(
                    "the parameter {key} is {value:?}, but the file system type is {fs_type:?}; \
                     specify only one of them"
                )));
            }
            if !volume.access.is_block {
                fs_type.clone_from(value);
            }
        } else if key
            .replace(['-', '_'], "")
            .eq_ignore_ascii_case("reclaimPolicy")
        {
            return Err(Error::invalid(format!(
                "the parameter {key} would have no effect; set the volume's reclaim policy instead"
            )));
        } else if let Some(name) = key.strip_prefix(RESERVED_PREFIX)
            && !METADATA_KEYS.contains(&name)
        {
            let advice = if name.contains("secret") {
                "put it in a StorageClass, or save that Secret in a file and pass it as the \
                 volume's secrets file"
            } else {
                "check its spelling, or omit it"
            };
            return Err(Error::invalid(format!(
                "the parameter {key} would have no effect; {advice}"
            )));
        }
    }
    volume.parameters.remove(FS_TYPE_KEY);
    Ok(())
}
