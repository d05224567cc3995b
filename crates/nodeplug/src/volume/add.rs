//! Creates or imports a volume. The futures in this module must be run to completion.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::SystemTime;

use nodeplug_wire::names::check_driver_name;

use super::error::{Error, ErrorKind};
use super::layout::request_name;
use super::locking::{NameGuard, VolumeGuard};
use super::machine::{
    Goal, Origin, Progress, StateError, UnsavedChanges, Volume, with_background_retry_hint,
};
use super::operations::unsupported_error;
use super::options::{DataSource, ReclaimPolicy};
use super::parameters::{apply_reserved_parameters, is_same_request};
use super::request::{Definition, Source, check_text_length, validate_and_normalize_path};
use super::shared::Shared;
use super::status::Status;
use super::{reconcile, reuse, secrets, template};
use crate::csi;

pub(super) async fn add(
    name_guard: NameGuard,
    mut definition: Definition,
) -> Result<Status, Error> {
    let shared = &Arc::clone(name_guard.shared());
    template::resolve_source(shared, name_guard.name(), &mut definition)?;
    let volume = build_volume(name_guard.name(), definition)?;
    check_secrets(shared, &volume).await?;

    let mut earlier_failed_volume = None;
    let mut guard = if name_guard.has_volume() {
        let mut guard = name_guard.into_volume()?;
        if guard.volume().is_retained && guard.volume().removal.is_none() {
            return reuse::reuse(guard, volume).await;
        }
        if guard.volume().creation == Progress::Refused {
            check_driver(shared, &volume).await?;
            earlier_failed_volume = Some(guard.volume().clone());
        }
        guard
            .change_desired_state(|existing| apply_repeated_request(existing, volume))
            .await?;
        guard
    } else {
        check_driver(shared, &volume).await?;
        check_no_mounts_left(shared, &volume.name).await?;
        name_guard.insert(volume).await?
    };

    let result = finish_creation(&mut guard).await;
    if let (Err(error), Some(earlier)) = (&result, earlier_failed_volume)
        && error.is_rejection
    {
        // Restore the earlier settings. The earlier attempt may have created a volume, and only a
        // `CreateVolume` with the same settings returns its handle.
        guard.entry.volume = earlier;
        guard.entry.volume.mark_unsaved(UnsavedChanges::Intent);
        // If this save fails, the background retries save the record.
        let _ = guard.save().await;
    }
    result.map(|()| guard.entry.status())
}

/// Creates the volume if necessary. Returns an error unless it exists with the requested size.
pub(super) async fn finish_creation(guard: &mut VolumeGuard) -> Result<(), Error> {
    if let Err(error) = guard.drive(&Goal::Create).await {
        if guard.volume().creation != Progress::Refused {
            return Err(with_background_retry_hint(error, guard.volume()));
        }
        return Err(error.with_hint(format!(
            "fix the cause and create it again, or remove it with `nodeplug volume remove {}`",
            guard.volume().name
        )));
    }

    let volume = guard.volume();
    let defect = match &volume.options.source {
        _ if volume.removal.is_none() => return Ok(()),
        Some(source) if volume.lacks_source_data => {
            format!(
                "a volume without confirming that it has the data of {}",
                source.name
            )
        }
        _ if volume.is_too_small() => {
            format!(
                "a volume of only {} bytes",
                volume.csi.capacity.unwrap_or_default()
            )
        }
        _ => return Ok(()),
    };
    let action = if volume.may_have_earlier_data() {
        "left it untouched, because it may contain earlier data"
    } else {
        "is deleting it"
    };
    let advice = if volume.lacks_source_data {
        "copy the files yourself"
    } else {
        "request a size that the driver supports"
    };
    let reason = format!(
        "{} returned {defect}, so the host {action}; {advice}",
        volume.driver
    );
    // If this fails, it is retried in the background.
    let _ = guard.drive(&Goal::Remove).await;
    Err(Error::new(ErrorKind::Refused, reason))
}

/// Returns an error unless all the volume's secrets can be read. A Secret that only a later call
/// needs would otherwise be missed until a container fails to start.
async fn check_secrets(shared: &Shared, volume: &Volume) -> Result<(), Error> {
    if let Some(file) = &volume.secrets_file {
        return secrets::read(shared, Some(file), None).await.map(drop);
    }
    for secret in BTreeSet::from_iter(volume.options.secrets.values()) {
        secrets::read(shared, None, Some(secret)).await?;
    }
    Ok(())
}

fn build_volume(name: &str, definition: Definition) -> Result<Volume, Error> {
    check_driver_name(&definition.driver).map_err(Error::invalid)?;
    let (origin, csi) = match definition.source {
        Source::Existing(volume) => {
            check_text_length("handle", &volume.handle)?;
            if volume.attributes.contains_key(csi::TOKENS_KEY) {
                return Err(Error::invalid(format!(
                    "the attribute {} contains tokens, which must not be stored on disk; omit it",
                    csi::TOKENS_KEY
                )));
            }
            (Origin::Imported, volume)
        }
        Source::New(mut new) => {
            apply_reserved_parameters(&mut new)?;
            let origin = Origin::Created {
                request_name: request_name(name, definition.host_id.as_deref()),
                size: new.size,
                parameters: new.parameters,
            };
            (origin, csi::Volume::new("", new.access))
        }
    };

    let mut volume = Volume::new(name.to_owned(), definition.driver, origin, csi);
    volume.created_at = Some(humantime::format_rfc3339_seconds(SystemTime::now()).to_string());
    volume.options = definition.options;
    volume.options.reclaim_policy = definition.reclaim_policy.unwrap_or_default();
    volume.options.has_stable_name = definition.host_id.is_some();
    volume
        .options
        .ownership
        .validate(volume.csi.access.is_block)?;
    if let Some(creator) = definition.creator {
        check_text_length("creator", &creator)?;
        volume.creator = Some(creator);
    }
    if let Some(file) = definition.secrets_file {
        volume.secrets_file = Some(validate_and_normalize_path("secrets file", &file)?);
    }
    Ok(volume)
}

/// Handles a repeated request for an existing volume. The request may name a different secrets
/// file.
fn apply_repeated_request(existing: &mut Volume, requested: Volume) -> Result<(), Error> {
    if existing.removal.is_some() {
        return Err(Error::from_state_error(StateError::BeingRemoved));
    }
    if existing.creation == Progress::Refused {
        return replace_settings_of_failed_creation(existing, requested);
    }
    if let Some(setting) = differing_setting(existing, &requested) {
        return Err(Error::conflict(format!(
            "a volume of this name exists with a different {setting}; repeat the settings that it \
             was created with, or choose another name"
        )));
    }

    update_from_repeated_request(existing, requested);
    Ok(())
}

/// Takes over the settings that a repeated request may change.
pub(super) fn update_from_repeated_request(existing: &mut Volume, requested: Volume) {
    let before = existing.clone();
    // This caller sets no `creator`, and relies on the volume too. Clear the recorded creator, so
    // that `remove_if_created_by` cannot remove the volume while this caller needs it.
    if requested.creator.is_none() {
        existing.creator = None;
    }
    existing.secrets_file = requested.secrets_file.or(existing.secrets_file.take());
    existing.options.secrets.extend(requested.options.secrets);
    if requested.options.request_digest.is_some() {
        existing.options.request_digest = requested.options.request_digest;
    }
    if requested.options.reclaim_policy == ReclaimPolicy::Retain {
        existing.options.reclaim_policy = ReclaimPolicy::Retain;
    }
    if *existing != before {
        existing.mark_unsaved(UnsavedChanges::Intent);
    }
}

/// Applies the new settings to a volume whose creation failed, since the user may have corrected a
/// setting. The name for `CreateVolume` stays the same, so that no second volume is created if the
/// failed attempt did create one.
fn replace_settings_of_failed_creation(
    existing: &mut Volume,
    mut requested: Volume,
) -> Result<(), Error> {
    match (&existing.origin, &mut requested.origin) {
        (
            Origin::Created {
                request_name: earlier,
                ..
            },
            Origin::Created { request_name, .. },
        ) if existing.driver == requested.driver => {
            // A stable name must not be replaced, or a reinstalled host would not find the volume.
            if requested.options.has_stable_name && !existing.options.has_stable_name {
                return Err(failed_earlier_error(existing));
            }
            if !existing.options.has_stable_name {
                request_name.clone_from(earlier);
            }
        }
        _ => return Err(failed_earlier_error(existing)),
    }
    requested.creation = Progress::Refused;
    *existing = requested;
    Ok(())
}

fn failed_earlier_error(existing: &Volume) -> Error {
    Error::conflict(format!(
        "{} failed to create a volume of this name, and may have left one behind; \
         run `nodeplug volume remove {}` first",
        existing.driver, existing.name
    ))
}

fn differing_setting(existing: &Volume, requested: &Volume) -> Option<&'static str> {
    let (access, requested_access) = (&existing.csi.access, &requested.csi.access);
    let mut settings = vec![
        ("driver", existing.driver == requested.driver),
        (
            "choice of block or file system",
            access.is_block == requested_access.is_block,
        ),
        (
            "file system type",
            access.fs_type == requested_access.fs_type,
        ),
        (
            "class",
            Option::zip(
                existing.options.class.as_ref(),
                requested.options.class.as_ref(),
            )
            .is_none_or(|(class, requested)| class == requested),
        ),
        ("access mode", access.mode == requested_access.mode),
        ("set of mount flags", access == requested_access),
        (
            "uid, gid or mode",
            existing.options.ownership == requested.options.ownership,
        ),
        (
            "source of its data",
            existing.options.source == requested.options.source,
        ),
    ];
    match (&existing.origin, &requested.origin) {
        (
            Origin::Created {
                size, parameters, ..
            },
            Origin::Created {
                size: requested_size,
                parameters: requested_parameters,
                ..
            },
        ) => settings.extend([
            (
                "size (to change the size, expand the volume)",
                size == requested_size
                    || (requested_size.is_some() && existing.expanded_to == *requested_size),
            ),
            (
                "set of parameters",
                is_same_request(parameters, requested_parameters),
            ),
        ]),
        (Origin::Imported, Origin::Imported) => settings.extend([
            ("handle", existing.csi.handle == requested.csi.handle),
            (
                "set of attributes",
                existing.csi.attributes == requested.csi.attributes,
            ),
        ]),
        _ => return Some("origin (created or imported)"),
    }
    let (setting, _) = settings.into_iter().find(|(_, is_same)| !is_same)?;
    Some(setting)
}

/// Returns an error if the driver is not registered, for example because its name is mistyped, or
/// if the volume is new and the driver cannot create volumes. Call this before anything is written.
async fn check_driver(shared: &Shared, volume: &Volume) -> Result<(), Error> {
    let client = shared.client(&volume.driver).await;
    if let Err(error) = client.driver() {
        let drivers = shared.drivers.list();
        let names = Vec::from_iter(drivers.iter().map(csi::Driver::name));
        return Err(Error::from_csi_error(error).with_hint(match names[..] {
            [] => "start it, with a registrar or as a CSI endpoint of the host".into(),
            _ => format!("the registered drivers are: {}", names.join(", ")),
        }));
    }

    if volume.origin == Origin::Imported {
        return Ok(());
    }
    let capabilities = client
        .capabilities()
        .await
        .map_err(Error::from_csi_error)?
        .controller;
    let limitation = match volume.options.source.as_ref().map(|source| &source.name) {
        _ if !capabilities.creates => {
            "cannot create volumes; import one that exists, or specify its controller's socket"
        }
        Some(DataSource::Snapshot(_)) if !capabilities.takes_snapshots => {
            "cannot restore snapshots"
        }
        Some(DataSource::Volume(_)) if !capabilities.clones => {
            "cannot clone volumes; restore a snapshot instead, or copy the files"
        }
        _ => return Ok(()),
    };
    Err(unsupported_error(volume, limitation))
}

/// Returns an error if an earlier volume of this name, whose record was deleted, is still mounted.
/// Its mounts would be mistaken for those of the new volume.
async fn check_no_mounts_left(shared: &Shared, name: &str) -> Result<(), Error> {
    match reconcile::find_unrecorded_targets(shared, name)
        .await?
        .first()
    {
        Some((_, target)) => Err(Error::conflict(format!(
            "an earlier volume of this name is still mounted at {}, and its record is missing; \
             restore the record, unmount that path, or choose another name",
            target.display()
        ))),
        None => Ok(()),
    }
}
