//! Compares a volume's record with the kernel's mounts, and corrects the record.
//!
//! A record may have been restored from a backup, or may predate a teardown that could not be
//! saved. In both cases the kernel is the source of truth.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use nodeplug_util::disk::{self, MountTable, mount_point};

use super::error::Error;
use super::fs_ops::{self, Content};
use super::health::{Health, MountChecker};
use super::locking::VolumeGuard;
use super::machine::{Effects, Mount, MountKind, Phase, Progress, UnsavedChanges};
use super::shared::Shared;
use crate::runtime::lock;

/// Reconciles the record, unless that has been done since the record was loaded.
pub(super) async fn reconcile_once(guard: &mut VolumeGuard) -> Result<(), Error> {
    if !guard.entry.is_reconciled {
        correct_recorded_mounts(guard).await;
        adopt_unrecorded_mounts(guard).await?;
        guard.entry.is_reconciled = true;
        guard.update_table();
    }
    Ok(())
}

async fn correct_recorded_mounts(guard: &mut VolumeGuard) {
    let is_node_only = guard.volume().is_node_only();
    for (owner, mut mount) in guard.volume().mounts.clone() {
        let was_mounted = mount.phase == Phase::Published && mount.kind == MountKind::MountPoint;
        let is_gone = was_mounted
            && fs_ops::inspect(&mount.target)
                .await
                .is_ok_and(|content| !content.is_mounted());

        // A version 1 record has neither the resolved target nor the identity.
        if !is_node_only
            && mount.resolved_target == mount.target
            && let Ok(resolved) = guard.shared().layout.resolve(&mount.target).await
        {
            mount.resolved_target = resolved;
        }
        if !is_node_only && was_mounted && mount.identity.is_none() {
            mount.identity = Some(Mount::LOST_IDENTITY.to_owned());
            if !is_gone {
                mount.identity = MountChecker::default().identify(&mount.target).await;
            }
        }

        // A mount is marked as lost when its record is from an earlier boot. If a working mount
        // with the same identity is at the target, the volume has been mounted again since then.
        if matches!(mount.phase, Phase::Lost { .. })
            && mount.identity.is_some()
            && matches!(
                MountChecker::default().check(&mount).await,
                Ok(Health::Working)
            )
        {
            mount.phase = Phase::Published;
        }

        if guard.volume().mounts.get(&owner) != Some(&mount) {
            guard.entry.volume.mark_unsaved(UnsavedChanges::Results);
        }
        guard.entry.volume.mounts.insert(owner.clone(), mount);
        if is_gone {
            guard.entry.volume.on_mount_lost(&owner);
        }
    }
    guard.entry.volume.on_record_checked();
    guard.update_table();
}

/// Adds the mounts that are missing from the record, which also cancels a pending removal. If any
/// mount is missing, the driver must be available, because its capabilities determine whether the
/// volume is also attached.
///
/// A request searches only once, because nothing mounts the volume while the request holds the
/// volume's lock.
pub(super) async fn adopt_unrecorded_mounts(guard: &mut VolumeGuard) -> Result<(), Error> {
    let volume = guard.volume();
    let may_have_unrecorded_mounts =
        !volume.is_node_only() && volume.creation == Progress::Done && !volume.is_removed();
    if may_have_unrecorded_mounts && !guard.has_searched_for_mounts {
        search_and_adopt(guard).await?;
        guard.has_searched_for_mounts = true;
    }
    Ok(())
}

async fn search_and_adopt(guard: &mut VolumeGuard) -> Result<(), Error> {
    let (shared, volume) = (guard.shared(), guard.volume());
    let mut found = Vec::new();
    for (owner, target) in find_unrecorded_targets(shared, &volume.name).await? {
        let mount = inspect_existing_mount(shared, target).await?;
        // The directory is named after its owner, but a restored record may already use that owner
        // for a different mount.
        let is_owner_taken = volume.mounts.contains_key(&owner);
        found.push((
            if is_owner_taken {
                format!("{owner}-found")
            } else {
                owner
            },
            mount,
        ));
    }
    let staging = shared
        .layout
        .staging_dir(&volume.driver, &volume.csi.handle);
    let has_unrecorded_staging =
        volume.staging.is_none() && fs_ops::inspect(&staging).await? == Content::MountPoint;
    if found.is_empty() && !has_unrecorded_staging {
        return Ok(());
    }

    let mut required = guard.required_steps().await.map_err(|error| {
        error.with_hint(
            "the volume has mounts that are not in its record, and they stay mounted until the \
             driver is available again",
        )
    })?;
    if has_unrecorded_staging {
        required.staging = Some(staging);
    }
    tracing::warn!(
        volume = volume.name,
        "found mounts that are not in the volume's record; adding them"
    );
    guard.entry.volume.adopt_unrecorded_state(found, &required);
    guard.update_table();
    // If this save fails, the background retries save the record.
    let _ = guard.save().await;
    Ok(())
}

/// Returns the mounts under a volume's name that are in no record, each with the name of its
/// owner's directory. It also removes leftover links to targets at which nothing is mounted.
pub(super) async fn find_unrecorded_targets(
    shared: &Shared,
    name: &str,
) -> Result<Vec<(String, PathBuf)>, Error> {
    let (layout, mut found) = (&shared.layout, Vec::new());
    for (dir, has_links) in [
        (layout.volume_targets_dir(name), false),
        (layout.volume_links_dir(name), true),
    ] {
        // Skip an empty or missing directory. Also skip a mount point, because somebody may have
        // chosen this directory itself as a target.
        if fs_ops::inspect(&dir).await? != Content::NonEmpty {
            continue;
        }
        for (owner, target) in
            fs_ops::run_blocking("list", &dir, move |dir| list_targets(dir, has_links)).await?
        {
            let resolved = layout.resolve(&target).await?;
            if lock(&shared.table).overlaps_a_target(&resolved) {
                continue;
            }
            if fs_ops::inspect(&target).await?.is_mounted() {
                found.push((owner, target));
            } else if has_links {
                remove_link(&dir.join(owner)).await;
            }
        }
    }
    Ok(found)
}

#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
fn list_targets(dir: &Path, has_links: bool) -> io::Result<Vec<(String, PathBuf)>> {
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

async fn inspect_existing_mount(shared: &Shared, target: PathBuf) -> Result<Mount, Error> {
    let resolved = shared.layout.resolve(&target).await?;
    let table = fs_ops::run_blocking("inspect", &target, |_| MountTable::read_own()).await?;
    let is_read_only = table
        .mount_containing(&resolved)
        .is_some_and(|mount| mount.has_option("ro"));
    let identity = MountChecker::default().identify(&target).await;

    let mut mount = Mount::new(target, is_read_only).into_published(identity);
    mount.resolved_target = resolved;
    Ok(mount)
}

/// Creates a symlink to a target that the owner has chosen. Without the link, such a target could
/// be found only through the record.
#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
pub(super) async fn create_link(link: &Path, target: &Path) -> Result<(), Error> {
    let target = target.to_owned();
    fs_ops::run_blocking("create", link, move |link| {
        if fs::read_link(link).is_ok_and(|found| found == target) {
            return Ok(());
        }
        disk::create_dir_all(fs_ops::parent_or_self(link))?;
        match fs::remove_file(link) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => symlink(target, link),
        }
    })
    .await
}

pub(super) async fn remove_link(link: &Path) {
    // A leftover link points to no mount, and the next search removes it.
    let _ = mount_point::remove_if_symlink(link).await;
    fs_ops::remove_if_empty(fs_ops::parent_or_self(link)).await;
}
