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
/// As the value of [`PV_NAME_KEY`], this stands for the name in the `CreateVolume` request.
const PV_NAME_TEMPLATE: &str = "${pv.name}";

/// Returns the parameters to send in the `CreateVolume` request that has this name.
pub(super) fn for_request(
    mut parameters: BTreeMap<String, String>,
    request_name: &str,
) -> BTreeMap<String, String> {
    if let Some(value) = parameters.get_mut(PV_NAME_KEY) {
        *value = value.replace(PV_NAME_TEMPLATE, request_name);
    }
    parameters
}

/// Adapts a volume's parameters for its copy `name`. With the source's own names, a driver that
/// names directories after them would give both volumes the same directory.
pub(super) fn for_copy(
    mut parameters: BTreeMap<String, String>,
    name: &str,
) -> BTreeMap<String, String> {
    for (key, value) in [(PV_NAME_KEY, PV_NAME_TEMPLATE), (PVC_NAME_KEY, name)] {
        if let Some(inherited) = parameters.get_mut(key) {
            value.clone_into(inherited);
        }
    }
    parameters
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
