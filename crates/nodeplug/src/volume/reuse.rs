//! Brings a retained volume back into use when a volume of its name is added again.
//!
//! Compose removes and recreates a volume whose options have changed. So unlike a repeated request,
//! this request may have other settings, and the volume keeps its data.

use super::add::update_from_repeated_request;
use super::error::Error;
use super::locking::VolumeGuard;
use super::machine::{Origin, UnsavedChanges, Volume};
use super::operations;
use super::status::Status;

pub(super) async fn reuse(mut guard: VolumeGuard, requested: Volume) -> Result<Status, Error> {
    let retained = guard.volume();
    let (name, current_size) = (retained.name.clone(), retained.size());
    let way_out = format!(
        "To start afresh, choose another name, or delete the data with `nodeplug volume remove \
         {name} --delete-data`"
    );
    if let Some(setting) = differing_fixed_setting(retained, &requested) {
        return Err(Error::conflict(format!(
            "the data of an earlier volume of this name was retained, and its {setting} cannot \
             change; repeat the earlier setting. {way_out}"
        )));
    }

    // Expand first. If that fails, the volume stays retained, so that the engine does not find a
    // volume that is smaller than requested.
    if let (Some(size), Some(current_size)) = (requested.size(), current_size)
        && size > current_size
    {
        operations::expand(&mut guard, size)
            .await
            .map_err(|error| {
                error.with_hint(format!(
                "the retained volume of this name has {current_size} bytes, so request no more. \
                 {way_out}"
            ))
            })?;
    }

    let apply_settings = |volume: &mut Volume| {
        if let (
            Origin::Created { parameters, .. },
            Origin::Created {
                parameters: requested,
                ..
            },
        ) = (&volume.origin, &requested.origin)
            && parameters != requested
        {
            tracing::warn!(
                volume = name,
                "the retained volume keeps the parameters that it was created with"
            );
        }
        volume
            .csi
            .access
            .mount_flags
            .clone_from(&requested.csi.access.mount_flags);
        volume.csi.access.mode = requested.csi.access.mode;
        volume.options.ownership = requested.options.ownership;
        update_from_repeated_request(volume, requested);
        volume.is_retained = false;
        volume.mark_unsaved(UnsavedChanges::Intent);
        Ok(())
    };
    guard.change_desired_state(apply_settings).await?;
    Ok(guard.entry.status())
}

/// Returns a setting that differs, and that is determined by the data that the volume contains.
fn differing_fixed_setting(retained: &Volume, requested: &Volume) -> Option<&'static str> {
    let (access, requested_access) = (&retained.csi.access, &requested.csi.access);
    if retained.driver != requested.driver {
        Some("driver")
    } else if requested.origin == Origin::Imported {
        Some("handle")
    } else if access.is_block != requested_access.is_block {
        Some("choice of block or file system")
    } else if !requested_access.fs_type.is_empty() && access.fs_type != requested_access.fs_type {
        Some("file system type")
    } else if requested.options.source.is_some()
        && retained.options.source != requested.options.source
    {
        Some("source")
    } else {
        None
    }
}
