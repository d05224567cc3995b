//! Mounts of pod volumes, for nodeplug-kube. This is not a stable API.
//!
//! The cluster attaches a pod's volume, and stores its secrets and attributes. Those are passed
//! with each request and never recorded, so a mount makes progress only during a request. The
//! manager tracks the volume from its first mount until its last mount is undone.

use std::sync::Arc;

use nodeplug_wire::names::check_driver_name;

use super::calls;
use super::error::{Error, ErrorKind};
use super::health::{Checker, Health};
use super::locking::{NameGuard, VolumeGuard};
use super::machine::{Call, Goal, Mount, MountKind, Origin, Phase, RequiredSteps, Volume};
use super::manager::Manager;
use super::paths;
pub use super::request::Publication;
use super::shared::Shared;
use super::status::MountStatus;
use super::{mounting, operations, reconcile, request, teardown};
use crate::csi;
use crate::runtime::lock;

/// A volume that has been published for a pod.
#[derive(Debug)]
pub struct Published {
    pub mount: MountStatus,
    /// Whether the driver has applied the mount group to the files, if the request had one.
    pub sets_mount_group: bool,
}

impl Manager {
    /// Stages and publishes a volume. A volume that is already mounted is only republished, and
    /// stays mounted if that fails. Dropping the future cancels the request only while it waits for
    /// the volume's lock.
    #[doc(hidden)]
    pub async fn mount_for_pod(&self, publication: Publication) -> Result<Published, Error> {
        let locked = NameGuard::lock(&self.shared, &publication.name).await?;
        let result = nodeplug_util::run_to_completion(mount(locked, publication)).await;
        result.unwrap_or_else(operations::interrupted)
    }

    /// Unmounts a pod's volume. An unknown volume is not an error.
    #[doc(hidden)]
    pub async fn unmount_for_pod(&self, name: &str, owner: &str) -> Result<(), Error> {
        let (shared, name, owner) = (self.shared.clone(), name.to_owned(), owner.to_owned());
        let unmounting = async move {
            teardown::unmount(&mut VolumeGuard::lock(&shared, &name).await?, &owner).await
        };
        let result = nodeplug_util::run_to_completion(unmounting).await;
        match result.unwrap_or_else(operations::interrupted) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    /// Returns whether an owner's mount exists and needs no repair. This neither calls the driver
    /// nor waits for a call in progress.
    #[doc(hidden)]
    pub async fn is_mounted_for_pod(&self, name: &str, owner: &str) -> bool {
        let mount = lock(&self.shared.table)
            .get(name)
            .and_then(|entry| entry.volume.mounts.get(owner).cloned());
        match mount {
            Some(mount) if mount.kind == MountKind::MountPoint => {
                matches!(
                    health_of(&mount).await,
                    Ok(Health::Working | Health::Unresponsive)
                ) && mount.phase == Phase::Published
            }
            _ => false,
        }
    }
}

impl Publication {
    /// Returns the steps that the driver requires. The cluster attaches a pod's volume, so the
    /// driver's controller is not queried.
    pub(super) async fn required_steps(&self, shared: &Shared) -> Result<RequiredSteps, Error> {
        let client = shared.client(&self.driver).await;
        let capabilities = client.node_capabilities().await.map_err(Error::call)?;
        Ok(RequiredSteps {
            node_id: None,
            staging: self.staging.clone().filter(|_| capabilities.stages),
        })
    }
}

/// Returns the health of a pod's mount. A driver that only writes files has no mount that could
/// fail.
async fn health_of(mount: &Mount) -> Result<Health, Error> {
    if mount.phase == Phase::Published && mount.kind != MountKind::MountPoint {
        return Ok(Health::Working);
    }
    Checker::default().check(mount).await
}

async fn mount(locked: NameGuard, publication: Publication) -> Result<Published, Error> {
    check_driver_name(&publication.driver).map_err(Error::invalid)?;
    request::check_text("handle", &publication.volume.handle)?;
    request::checked_path("target", &publication.target)?;
    let shared = Arc::clone(locked.shared());

    let client = shared.client(&publication.driver).await;
    let capabilities = client.node_capabilities().await.map_err(Error::call)?;
    let required = publication.required_steps(&shared).await?;

    let owner = publication.owner.clone();
    let mut guard = begin(locked, &publication, required).await?;
    guard.publication = Some(publication);
    let is_repeat = guard
        .volume()
        .next_step(&Goal::Mount(owner.clone()))
        .is_none();
    if is_repeat {
        republish(&mut guard, &owner).await?;
    } else {
        mounting::finish_or_undo(&mut guard, &owner).await?;
    }

    Ok(Published {
        mount: mounting::status_of_mount(&guard, &owner)?,
        sets_mount_group: capabilities.sets_mount_group,
    })
}

/// Records the intent to mount, unless the volume is already mounted.
async fn begin(
    locked: NameGuard,
    publication: &Publication,
    required: RequiredSteps,
) -> Result<VolumeGuard, Error> {
    let owner = &publication.owner;
    let mut wanted = Mount::new(publication.target.clone(), publication.is_read_only);
    // An existing mount that another host created may be in use, so a failed call must not undo it.
    wanted.was_published = paths::inspect(&wanted.target).await?.is_mounted();
    let begin_mount = |volume: &mut Volume| {
        volume.csi = recorded(&publication.volume);
        volume
            .begin_mount(owner, wanted, &required)
            .map_err(Error::refusal)
    };

    if !locked.has_volume() {
        let (name, driver) = (publication.name.clone(), publication.driver.clone());
        let mut volume = Volume::new(name, driver, Origin::Pod, recorded(&publication.volume));
        begin_mount(&mut volume)?;
        return locked.insert(volume).await;
    }

    let mut guard = locked.into_volume()?;
    check_compatible(guard.volume(), publication)?;
    reconcile::reconcile_once(&mut guard).await?;
    let mut has_dead_target = false;
    if let Some(mount) = guard.volume().mounts.get(owner) {
        match health_of(mount).await? {
            health @ Health::Failing(_) => return Err(Error::from_health(health, &mount.target)),
            health if health.is_present() && mount.phase == Phase::Published => return Ok(guard),
            health => has_dead_target = matches!(health, Health::Dead(_)),
        }
        if needs_clearing(mount, publication).await? {
            mounting::clear_lost(&mut guard, owner).await?;
        }
    }
    // Other pods' mounts need their own secrets, so each is repaired by its own pod's request.
    mounting::check_staging(&mut guard, has_dead_target).await?;
    guard.begin(begin_mount).await?;
    Ok(guard)
}

/// Returns whether the target has to be unpublished before it is published again. A driver that
/// finds a dead mount, or finds the target in its own records, would not mount again. But
/// unpublishing deletes an inline volume, so an inline volume is unpublished only if its mount is
/// dead.
async fn needs_clearing(mount: &Mount, publication: &Publication) -> Result<bool, Error> {
    let is_inline = publication.staging.is_none();
    Ok(mount.kind == MountKind::MountPoint
        && (!is_inline || paths::inspect(&mount.target).await?.is_mounted()))
}

/// Returns the part of `volume` that is recorded: only what the teardown calls need.
fn recorded(volume: &csi::Volume) -> csi::Volume {
    let access = csi::Access {
        is_block: volume.access.is_block,
        mode: volume.access.mode,
        ..csi::Access::default()
    };
    csi::Volume::new(volume.handle.clone(), access)
}

fn check_compatible(known: &Volume, publication: &Publication) -> Result<(), Error> {
    if known.origin != Origin::Pod {
        let name = &known.name;
        return Err(Error::conflict(format!(
            "the volume {name} already uses the name that this pod's volume needs; remove it"
        )));
    }
    if known.csi.access.is_block != publication.volume.access.is_block {
        return Err(Error::conflict(
            "its handle is in use on this node with a different volumeMode; unmount that first",
        ));
    }
    Ok(())
}

/// Repeats `NodePublishVolume` outside the state machine, so nothing is recorded and a failure
/// changes nothing.
async fn republish(guard: &mut VolumeGuard, owner: &str) -> Result<(), Error> {
    let call = Call::Publish(owner.to_owned());
    let result = calls::send(guard, &call).await;
    let result = result.map(drop).map_err(|failed| failed.error);
    guard.entry.error = result.clone().err();
    guard.update_table();
    result
}
