//! Creates or imports a volume. The futures in this module must be run to completion.

use std::sync::Arc;

use nodeplug_wire::names::check_driver_name;

use super::error::{Error, ErrorKind};
use super::locking::{NameGuard, VolumeGuard};
use super::machine::{
    Goal, Origin, Progress, StateError, UnsavedChanges, Volume, with_background_retry_hint,
};
use super::operations::unsupported_error;
use super::parameters::apply_reserved_parameters;
use super::request::{Definition, Source, check_text_length, validate_and_normalize_path};
use super::shared::Shared;
use super::status::Status;
use super::{reconcile, secrets_file};
use crate::csi;

/// How many characters of a volume's name are used in the name for `CreateVolume`.
///
/// The random suffix that follows them has to be within the first 24 characters, as it is in
/// Kubernetes' `pvc-UID`. Some drivers truncate names to that length, and return an existing volume
/// if the truncated names match.
const MAX_NAME_IN_REQUEST: usize = 11;

pub(super) async fn add(name_guard: NameGuard, definition: Definition) -> Result<Status, Error> {
    let shared = &Arc::clone(name_guard.shared());
    let volume = build_volume(name_guard.name(), definition)?;
    if let Some(file) = &volume.secrets_file {
        secrets_file::read(file).await?;
    }

    let mut earlier_failed_volume = None;
    let mut guard = if name_guard.has_volume() {
        let mut guard = name_guard.into_volume()?;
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
    if volume.removal.is_some() && volume.is_too_small() {
        let reason = format!(
            "{} created a volume of only {} bytes, so the host is deleting it; request a size \
             that the driver supports",
            volume.driver,
            volume.csi.capacity.unwrap_or_default()
        );
        // If this fails, it is retried in the background.
        let _ = guard.drive(&Goal::Remove).await;
        return Err(Error::new(ErrorKind::Refused, reason));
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
            // Without a random suffix, the driver could return another host's volume of the same
            // name, and this host would later delete it.
            let prefix = &name[..name.len().min(MAX_NAME_IN_REQUEST)];
            let origin = Origin::Created {
                request_name: format!("{prefix}-{:012x}", fastrand::u64(..1 << 48)),
                size: new.size,
                parameters: new.parameters,
            };
            (origin, csi::Volume::new("", new.access))
        }
    };

    let mut volume = Volume::new(name.to_owned(), definition.driver, origin, csi);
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

    // This caller sets no `creator`, and relies on the volume too. Clear the recorded creator, so
    // that `remove_if_created_by` cannot remove the volume while this caller needs it.
    if requested.creator.is_none() && existing.creator.take().is_some() {
        existing.mark_unsaved(UnsavedChanges::Intent);
    }
    if requested.secrets_file.is_some() && requested.secrets_file != existing.secrets_file {
        existing.secrets_file = requested.secrets_file;
        existing.mark_unsaved(UnsavedChanges::Intent);
    }
    Ok(())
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
            request_name.clone_from(earlier);
        }
        _ => {
            return Err(Error::conflict(format!(
                "{} failed to create a volume of this name, and may have left one behind; \
                 run `nodeplug volume remove {}` first",
                existing.driver, existing.name
            )));
        }
    }
    requested.creation = Progress::Refused;
    *existing = requested;
    Ok(())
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
        ("access mode", access.mode == requested_access.mode),
        ("set of mount flags", access == requested_access),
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
                size == requested_size,
            ),
            ("set of parameters", parameters == requested_parameters),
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

    if volume.origin != Origin::Imported
        && !client
            .capabilities()
            .await
            .map_err(Error::from_csi_error)?
            .creates()
    {
        return Err(unsupported_error(
            volume,
            "cannot create volumes; import one that exists, or specify its controller's socket",
        ));
    }
    Ok(())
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
