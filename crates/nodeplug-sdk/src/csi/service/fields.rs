//! Converts the fields of a request, and rejects requests that lack a field required by CSI.

use std::path::PathBuf;

use nodeplug_wire::proto::csi::volume_capability::AccessType;
use nodeplug_wire::proto::csi::volume_capability::access_mode::Mode;
use nodeplug_wire::proto::csi::{CapacityRange, VolumeCapability};
use tonic::{Result, Status};

use crate::csi::requests::{Access, AccessMode, Size, Volume};

pub(super) fn missing_field_error(field: &str) -> Status {
    Status::invalid_argument(format!("{field} is missing"))
}

pub(super) fn require_non_empty(text: String, field: &str) -> Result<String> {
    if text.is_empty() {
        return Err(missing_field_error(field));
    }
    Ok(text)
}

pub(super) fn require_absolute_path(path: String, field: &str) -> Result<PathBuf> {
    if !path.starts_with('/') {
        let message = format!("{field} must be an absolute path");
        return Err(Status::invalid_argument(message));
    }
    Ok(path.into())
}

/// Returns a [`Volume`] with only its ID set.
pub(super) fn volume_with_id(id: String) -> Result<Volume> {
    Ok(Volume {
        id: require_non_empty(id, "volume_id")?,
        context: Default::default(),
        publish_context: Default::default(),
        secrets: Default::default(),
        access: Access::default(),
    })
}

pub(super) fn parse_size(range: Option<CapacityRange>) -> Result<Size> {
    let range = range.unwrap_or_default();
    let parse_bound = |bytes: i64| match u64::try_from(bytes) {
        Ok(0) => Ok(None),
        Ok(bytes) => Ok(Some(bytes)),
        Err(_) => Err(Status::invalid_argument("capacity_range is negative")),
    };
    Ok(Size {
        at_least: parse_bound(range.required_bytes)?,
        at_most: parse_bound(range.limit_bytes)?,
    })
}

pub(super) fn parse_access(capability: Option<VolumeCapability>) -> Result<Access> {
    let Some(capability) = capability else {
        return Err(missing_field_error("volume_capability"));
    };
    let mode = parse_access_mode(capability.access_mode.unwrap_or_default().mode());

    match capability.access_type {
        None => Err(missing_field_error("the access_type of volume_capability")),
        Some(AccessType::Block(_)) => Ok(Access {
            mode,
            is_block: true,
            ..Access::default()
        }),
        Some(AccessType::Mount(mount)) => Ok(Access {
            mode,
            is_block: false,
            fs_type: mount.fs_type,
            mount_flags: mount.mount_flags,
            mount_group: mount.volume_mount_group,
        }),
    }
}

pub(super) fn parse_accesses(capabilities: Vec<VolumeCapability>) -> Result<Vec<Access>> {
    if capabilities.is_empty() {
        return Err(missing_field_error("volume_capabilities"));
    }
    capabilities
        .into_iter()
        .map(Some)
        .map(parse_access)
        .collect()
}

fn parse_access_mode(mode: Mode) -> Option<AccessMode> {
    match mode {
        Mode::Unknown => None,
        Mode::SingleNodeWriter => Some(AccessMode::SingleNodeWriter),
        Mode::SingleNodeReaderOnly => Some(AccessMode::SingleNodeReaderOnly),
        Mode::MultiNodeReaderOnly => Some(AccessMode::MultiNodeReaderOnly),
        Mode::MultiNodeSingleWriter => Some(AccessMode::MultiNodeSingleWriter),
        Mode::MultiNodeMultiWriter => Some(AccessMode::MultiNodeMultiWriter),
        Mode::SingleNodeSingleWriter => Some(AccessMode::SingleNodeSingleWriter),
        Mode::SingleNodeMultiWriter => Some(AccessMode::SingleNodeMultiWriter),
    }
}
