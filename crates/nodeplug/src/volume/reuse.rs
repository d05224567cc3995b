//! Brings a retained volume back into use when a volume of its name is added again.
//!
//! Compose removes and recreates a volume whose options have changed. So unlike a repeated request,
//! this request may have other settings, and the volume keeps its data.

use std::collections::BTreeMap;

use super::add::update_from_repeated_request;
use super::error::Error;
use super::locking::VolumeGuard;
use super::machine::{Origin, UnsavedChanges, Volume};
use super::operations;
use super::status::Status;

pub(super) async fn reuse(mut guard: VolumeGuard, requested: Volume) -> Result<Status, Error> {
    let retained = guard.volume();
    let advice = fresh_start_advice(&retained.name);
    if let Some(source) = &requested.options.source
        && !is_recreation_of_copy(retained, &requested)
    {
        return Err(Error::conflict(format!(
            "the data of an earlier volume of this name was retained, so nothing would be copied \
             from {}. To use the retained data, omit the source. {advice}",
            source.name
        )));
    }
    if let Some(setting) = differing_fixed_setting(retained, &requested) {
        return Err(Error::conflict(format!(
            "the data of an earlier volume of this name was retained, and its {setting} cannot \
             change; repeat the earlier setting. {advice}"
        )));
    }

    // Expand first. If that fails, the volume stays retained, so that the engine does not find a
    // volume that is smaller than requested.
    if let Some(size) = requested
        .size()
        .filter(|size| Some(*size) > retained.size())
    {
        let expanding = operations::expand(&mut guard, size).await;
        expanding.map_err(|error| {
            error.with_hint(format!(
                "to use the retained volume of this name with its current size, omit the size. {advice}"
            ))
        })?;
    }

    let apply_settings = |volume: &mut Volume| {
        take_over_settings(volume, requested);
        Ok(())
    };
    guard.change_desired_state(apply_settings).await?;
    Ok(guard.entry.status())
}

/// Returns whether a request that names a source only changes another setting. A Compose file keeps
/// the source that its volume once started from. Any other request with a source asks for a restore,
/// and must not get the retained data in its place.
fn is_recreation_of_copy(retained: &Volume, requested: &Volume) -> bool {
    let (retained, requested) = (&retained.options, &requested.options);
    let digests = Option::zip(
        retained.request_digest.as_ref(),
        requested.request_digest.as_ref(),
    );
    requested.source == retained.source && digests.is_some_and(|(old, new)| old != new)
}

fn take_over_settings(volume: &mut Volume, requested: Volume) {
    let name = &volume.name;
    if parameters(volume) != parameters(&requested) {
        tracing::warn!(
            volume = name,
            "the retained volume keeps the parameters that it was created with"
        );
    }
    if requested.options.has_stable_name && !volume.options.has_stable_name {
        tracing::warn!(
            volume = name,
            "the retained volume has no stable name, so a reinstalled host will not find it by the \
             host ID"
        );
    }

    // A request without a class does not cancel the mount options of the volume's class.
    let flags = &requested.csi.access.mount_flags;
    if !flags.is_empty() || requested.options.class.is_some() || volume.options.class.is_none() {
        volume.csi.access.mount_flags.clone_from(flags);
    }
    volume.csi.access.mode = requested.csi.access.mode;
    volume.options.class = requested
        .options
        .class
        .clone()
        .or(volume.options.class.take());
    volume.options.ownership = requested.options.ownership;
    volume.options.source.clone_from(&requested.options.source);
    volume
        .options
        .request_digest
        .clone_from(&requested.options.request_digest);
    update_from_repeated_request(volume, requested);
    volume.is_retained = false;
    volume.mark_unsaved(UnsavedChanges::Intent);
}

fn fresh_start_advice(name: &str) -> String {
    format!(
        "To start afresh, choose another name, or delete the data with `nodeplug volume remove \
         {name} --delete-data`"
    )
}

fn parameters(volume: &Volume) -> Option<&BTreeMap<String, String>> {
    match &volume.origin {
        Origin::Created { parameters, .. } => Some(parameters),
        Origin::Imported | Origin::NodeOnly => None,
    }
}

/// Returns a setting that differs, and that is determined by the data that the volume contains.
fn differing_fixed_setting(retained: &Volume, requested: &Volume) -> Option<&'static str> {
    let (access, requested_access) = (&retained.csi.access, &requested.csi.access);
    let has_other_class =
        requested.options.class.is_some() && requested.options.class != retained.options.class;
    let has_other_parameters = parameters(retained) != parameters(requested);
    let secrets = &requested.options.secrets;
    let has_other_secrets = !secrets.is_empty() && *secrets != retained.options.secrets;
    if retained.driver != requested.driver {
        Some("driver")
    } else if requested.origin == Origin::Imported {
        Some("handle")
    } else if has_other_class && (has_other_parameters || has_other_secrets) {
        // That class may describe another server, and its Secrets must not be sent to this one.
        Some("class")
    } else if has_other_parameters && has_other_secrets {
        Some("parameters and Secrets")
    } else if access.is_block != requested_access.is_block {
        Some("choice of block or file system")
    } else if !requested_access.fs_type.is_empty() && access.fs_type != requested_access.fs_type {
        Some("file system type")
    } else {
        None
    }
}
