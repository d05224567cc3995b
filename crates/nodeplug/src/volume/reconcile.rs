//! Compares a volume's record with the kernel's mounts, and corrects the record.
//!
//! A record may have been restored from a backup, or be older than a teardown that could not be
//! saved. The kernel is right in either case.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use nodeplug_wire::disk::{self, MountTable};

use super::error::Error;
use super::health::{Checker, Health};
use super::locking::VolumeGuard;
use super::machine::{Mount, MountKind, Origin, Phase, Progress, Unsaved};
use super::places::{self, Content};
use super::shared::Shared;
use crate::runtime::lock;

/// Does nothing if the record has been checked since it was loaded.
pub(super) async fn reconcile_once(guard: &mut VolumeGuard) -> Result<(), Error> {
    if !guard.entry.is_reconciled {
        check_recorded_mounts(guard).await;
        adopt_unrecorded_mounts(guard).await?;
        guard.entry.is_reconciled = true;
        guard.update_table();
    }
    Ok(())
}

async fn check_recorded_mounts(guard: &mut VolumeGuard) {
    let is_of_pods = guard.volume().origin == Origin::Pod;
    for (owner, mut mount) in guard.volume().mounts.clone() {
        let was_mounted = mount.phase == Phase::Published && mount.kind == MountKind::MountPoint;
        let is_gone = was_mounted
            && places::look(&mount.target)
                .await
                .is_ok_and(|content| !content.is_mounted());

        // Version 1 of the record has neither of these.
        if !is_of_pods
            && mount.resolved_target == mount.target
            && let Ok(resolved) = guard.shared().layout.resolve(&mount.target).await
        {
            mount.resolved_target = resolved;
        }
        if !is_of_pods && was_mounted && mount.identity.is_none() {
            mount.identity = Some(Mount::NO_IDENTITY.to_owned());
            if !is_gone {
                mount.identity = Checker::default().identify(&mount.target).await;
            }
        }

        // The record is of an earlier boot, and the volume has been mounted again since.
        if matches!(mount.phase, Phase::Lost { .. })
            && mount.identity.is_some()
            && matches!(Checker::default().check(&mount).await, Ok(Health::Working))
        {
            mount.phase = Phase::Published;
        }

        if guard.volume().mounts.get(&owner) != Some(&mount) {
            guard.entry.volume.note(Unsaved::Results);
        }
        guard.entry.volume.mounts.insert(owner.clone(), mount);
        if is_gone {
            guard.entry.volume.on_mount_gone(&owner);
        }
    }
    guard.entry.volume.on_record_checked();
    guard.update_table();
}

/// Adds the mounts that the record lacks, which also cancels a removal. If there are any, this
/// needs the driver, to learn whether the volume is attached as well.
pub(super) async fn adopt_unrecorded_mounts(guard: &mut VolumeGuard) -> Result<(), Error> {
    let (shared, volume) = (guard.shared(), guard.volume());
    if volume.origin == Origin::Pod || volume.creation != Progress::Done || volume.is_gone() {
        return Ok(());
    }
    let mut found = Vec::new();
    for (owner, target) in unrecorded_targets(shared, &volume.name).await? {
        let mount = describe(shared, target).await?;
        // A directory has the name of its owner, which a restored record may have for another one.
        let is_taken = volume.mounts.contains_key(&owner);
        found.push((
            if is_taken {
                format!("{owner}-found")
            } else {
                owner
            },
            mount,
        ));
    }
    let staging = shared.layout.staging(&volume.driver, &volume.csi.handle);
    let is_staged =
        volume.staging.is_none() && places::look(&staging).await? == Content::MountPoint;
    if found.is_empty() && !is_staged {
        return Ok(());
    }

    let mut required = guard.required_steps().await.map_err(|error| {
        error.with_remark(
            "the volume has mounts that its record lacks, and they stay until the driver is back",
        )
    })?;
    if is_staged {
        required.staging = Some(staging);
    }
    tracing::warn!(
        volume = volume.name,
        "the volume has mounts that its record lacks, and they are added to it"
    );
    guard.entry.volume.on_found_on_node(found, &required);
    guard.update_table();
    // If this fails, the retries save it.
    let _ = guard.save().await;
    Ok(())
}

/// The mounts under a volume's name that belong to no record, each with its owner's directory name.
pub(super) async fn unrecorded_targets(
    shared: &Shared,
    name: &str,
) -> Result<Vec<(String, PathBuf)>, Error> {
    let (layout, mut found) = (&shared.layout, Vec::new());
    for (dir, has_links) in [
        (layout.targets_of(name), false),
        (layout.links_of(name), true),
    ] {
        // Somebody may have chosen this very directory as a target.
        if places::look(&dir).await? != Content::Files {
            continue;
        }
        for (owner, target) in
            places::on_disk("list", &dir, move |dir| list(dir, has_links)).await?
        {
            let resolved = layout.resolve(&target).await?;
            if lock(&shared.table).overlaps_a_target(&resolved) {
                continue;
            }
            if places::look(&target).await?.is_mounted() {
                found.push((owner, target));
            } else if has_links {
                remove_link(&dir.join(owner)).await;
            }
        }
    }
    Ok(found)
}

#[expect(
    clippy::disallowed_methods,
    reason = "it runs on a thread for the disk"
)]
fn list(dir: &Path, has_links: bool) -> io::Result<Vec<(String, PathBuf)>> {
    let mut targets = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let target = if has_links {
            fs::read_link(entry.path())?
        } else {
            entry.path()
        };
        targets.push((entry.file_name().to_string_lossy().into_owned(), target));
    }
    Ok(targets)
}

async fn describe(shared: &Shared, target: PathBuf) -> Result<Mount, Error> {
    let resolved = shared.layout.resolve(&target).await?;
    let table = places::on_disk("inspect", &target, |_| MountTable::own()).await?;
    let is_read_only = table
        .containing(&resolved)
        .is_some_and(|mount| mount.has_option("ro"));
    let identity = Checker::default().identify(&target).await;

    let mut mount = Mount::new(target, is_read_only).found_published(identity);
    mount.resolved_target = resolved;
    Ok(mount)
}

/// Leaves a trace of a target that the owner has chosen, since only the record knows it otherwise.
#[expect(
    clippy::disallowed_methods,
    reason = "it runs on a thread for the disk"
)]
pub(super) async fn create_link(link: &Path, target: &Path) -> Result<(), Error> {
    let target = target.to_owned();
    places::on_disk("create", link, move |link| {
        if fs::read_link(link).is_ok_and(|found| found == target) {
            return Ok(());
        }
        disk::create_dir_all(places::parent_of(link))?;
        match fs::remove_file(link) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => symlink(target, link),
        }
    })
    .await
}

pub(super) async fn remove_link(link: &Path) {
    // A link that stays leads to no mount, and is removed by the next search.
    let _ = places::remove_if_symlink(link).await;
    places::remove_if_empty(places::parent_of(link)).await;
}
