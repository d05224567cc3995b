//! Creates or imports a volume. Its future must be run to completion.

use std::sync::Arc;

use nodeplug_wire::names::check_driver_name;

use super::error::{Error, ErrorKind};
use super::locking::{NameGuard, VolumeGuard};
use super::machine::{Goal, Origin, Progress, Refusal, Unsaved, Volume};
use super::operations::{note_background_retry, unsupported};
use super::parameters::apply_reserved_parameters;
use super::request::{Definition, Source, check_text, checked_path};
use super::shared::Shared;
use super::status::Status;
use super::{reconcile, secrets_file};
use crate::csi;

/// The random part of a name has to lie within its first 24 characters, as in Kubernetes' `pvc-UID`.
/// Some drivers keep no more than those, and answer with an existing volume if they match.
const MAX_NAME_IN_REQUEST: usize = 11;

pub(super) async fn add(locked: NameGuard, definition: Definition) -> Result<Status, Error> {
    let shared = &Arc::clone(locked.shared());
    let volume = volume_of(locked.name(), definition)?;
    if let Some(file) = &volume.secrets_file {
        secrets_file::read(file).await?;
    }

    let mut failed_before = None;
    let mut guard = if locked.has_volume() {
        let mut guard = locked.into_volume()?;
        if guard.volume().creation == Progress::Refused {
            check_driver(shared, &volume).await?;
            failed_before = Some(guard.volume().clone());
        }
        guard.begin(|known| repeat(known, volume)).await?;
        guard
    } else {
        check_driver(shared, &volume).await?;
        check_no_mounts_left(shared, &volume.name).await?;
        locked.insert(volume).await?
    };

    let result = finish_creation(&mut guard).await;
    if let (Err(error), Some(earlier)) = (&result, failed_before)
        && error.is_rejection
    {
        // Only the earlier settings can reveal the handle of a volume that they have left behind.
        guard.entry.volume = earlier;
        guard.entry.volume.note(Unsaved::Intent);
        // If this fails, the retries save it.
        let _ = guard.save().await;
    }
    result.map(|()| guard.entry.status())
}

/// Returns an error unless the volume exists with the size that was asked for.
pub(super) async fn finish_creation(guard: &mut VolumeGuard) -> Result<(), Error> {
    if let Err(error) = guard.drive(&Goal::Create).await {
        if guard.volume().creation != Progress::Refused {
            return Err(note_background_retry(error, guard));
        }
        return Err(error.with_remark(format!(
            "fix the cause and create it again, or remove it with `nodeplug volume remove {}`",
            guard.volume().name
        )));
    }

    let volume = guard.volume();
    if volume.removal.is_some() && volume.is_too_small() {
        let reason = format!(
            "{} created a volume of only {} bytes, which the host deletes again; ask for a size \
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

fn volume_of(name: &str, definition: Definition) -> Result<Volume, Error> {
    check_driver_name(&definition.driver).map_err(Error::invalid)?;
    let (origin, csi) = match definition.source {
        Source::Existing(volume) => {
            check_text("handle", &volume.handle)?;
            if volume.attributes.contains_key(csi::TOKENS_KEY) {
                return Err(Error::invalid(format!(
                    "the attribute {} has tokens, which no record may keep; leave it out",
                    csi::TOKENS_KEY
                )));
            }
            (Origin::Imported, volume)
        }
        Source::New(mut new) => {
            apply_reserved_parameters(&mut new)?;
            // Under a plain name, another host's volume would be taken for ours, and be deleted.
            let start = &name[..name.len().min(MAX_NAME_IN_REQUEST)];
            let origin = Origin::Created {
                request_name: format!("{start}-{:012x}", fastrand::u64(..1 << 48)),
                size: new.size,
                parameters: new.parameters,
            };
            (origin, csi::Volume::new("", new.access))
        }
    };

    let mut volume = Volume::new(name.to_owned(), definition.driver, origin, csi);
    if let Some(creator) = definition.creator {
        check_text("creator", &creator)?;
        volume.creator = Some(creator);
    }
    if let Some(file) = definition.secrets_file {
        volume.secrets_file = Some(checked_path("secrets file", &file)?);
    }
    Ok(volume)
}

/// Asking again for the same volume is safe, and may name another secrets file.
fn repeat(known: &mut Volume, asked: Volume) -> Result<(), Error> {
    if known.removal.is_some() {
        return Err(Error::refusal(Refusal::BeingRemoved));
    }
    if known.creation == Progress::Refused {
        return correct_failed_creation(known, asked);
    }
    if let Some(setting) = differing_setting(known, &asked) {
        return Err(Error::conflict(format!(
            "a volume of this name exists, with another {setting}; repeat the settings that it was \
             made with, or choose another name"
        )));
    }

    // A caller with no name of its own now relies on the volume too, so its creator may no longer
    // remove it.
    if asked.creator.is_none() && known.creator.take().is_some() {
        known.note(Unsaved::Intent);
    }
    if asked.secrets_file.is_some() && asked.secrets_file != known.secrets_file {
        known.secrets_file = asked.secrets_file;
        known.note(Unsaved::Intent);
    }
    Ok(())
}

/// The user may have corrected a setting. The driver is asked under the same name as before, so
/// that a failed try which did create a volume leaves no second one behind.
fn correct_failed_creation(known: &mut Volume, mut asked: Volume) -> Result<(), Error> {
    match (&known.origin, &mut asked.origin) {
        (
            Origin::Created {
                request_name: earlier,
                ..
            },
            Origin::Created { request_name, .. },
        ) if known.driver == asked.driver => {
            request_name.clone_from(earlier);
        }
        _ => {
            return Err(Error::conflict(format!(
                "{} has failed to create a volume of this name, and may have left one behind; \
                 run `nodeplug volume remove {}` first",
                known.driver, known.name
            )));
        }
    }
    asked.creation = Progress::Refused;
    *known = asked;
    Ok(())
}

fn differing_setting(known: &Volume, asked: &Volume) -> Option<&'static str> {
    let (access, asked_access) = (&known.csi.access, &asked.csi.access);
    let mut settings = vec![
        ("driver", known.driver == asked.driver),
        (
            "choice of block or file system",
            access.is_block == asked_access.is_block,
        ),
        (
            "type of file system",
            access.fs_type == asked_access.fs_type,
        ),
        ("access mode", access.mode == asked_access.mode),
        ("set of mount flags", access == asked_access),
    ];
    match (&known.origin, &asked.origin) {
        (
            Origin::Created {
                size, parameters, ..
            },
            Origin::Created {
                size: asked_size,
                parameters: asked_parameters,
                ..
            },
        ) => settings.extend([
            ("size (only expand changes that)", size == asked_size),
            ("set of parameters", parameters == asked_parameters),
        ]),
        (Origin::Imported, Origin::Imported) => settings.extend([
            ("handle", known.csi.handle == asked.csi.handle),
            (
                "set of attributes",
                known.csi.attributes == asked.csi.attributes,
            ),
        ]),
        _ => return Some("origin (created or imported)"),
    }
    let (setting, _) = settings.into_iter().find(|(_, is_same)| !is_same)?;
    Some(setting)
}

/// Finds a mistyped name, or a driver that cannot do it, before anything is written.
async fn check_driver(shared: &Shared, volume: &Volume) -> Result<(), Error> {
    let client = shared.client(&volume.driver).await;
    if let Err(error) = client.driver() {
        let drivers = shared.drivers.list();
        let names = Vec::from_iter(drivers.iter().map(csi::Driver::name));
        return Err(Error::call(error).with_remark(match names[..] {
            [] => "start it, with a registrar or as a CSI endpoint of the host".into(),
            _ => format!("these are: {}", names.join(", ")),
        }));
    }

    if volume.origin != Origin::Imported
        && !client.capabilities().await.map_err(Error::call)?.creates()
    {
        return Err(unsupported(
            volume,
            "creates no volumes; import one that exists, or name the socket of its controller",
        ));
    }
    Ok(())
}

/// The mounts of an earlier volume whose record has been deleted would be taken for the new one's.
async fn check_no_mounts_left(shared: &Shared, name: &str) -> Result<(), Error> {
    match reconcile::unrecorded_targets(shared, name).await?.first() {
        Some((_, target)) => Err(Error::conflict(format!(
            "an earlier volume of this name is still mounted at {}, and its record is missing; \
             restore the record, unmount that path, or choose another name",
            target.display()
        ))),
        None => Ok(()),
    }
}
