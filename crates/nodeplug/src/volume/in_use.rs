//! Blocks the teardown of a volume while a bind mount or a container still uses it.
//!
//! The kernel allows an unmount even if the same files are mounted elsewhere. The driver would then
//! disconnect, detach or delete the disk underneath that other mount.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use nodeplug_util::disk::{self, MountTable};
use nodeplug_util::procfs::{Process, Stat};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use super::error::Error;
use super::fs_ops::{self, Content};
use super::health::{Health, MountChecker};
use super::locking::VolumeGuard;
use super::machine::{Call, MountKind, Origin, Phase};
use super::mount_search::{Scope, Search, Subject};
use super::shared::Shared;
use crate::runtime::{lock, may_log};

/// The path of every staging directory contains this string.
const STAGING_PATH_INFIX: &str = "/plugins/kubernetes.io/";

/// Returns an error if the owner's unmount would take the volume away from something that uses it.
pub(super) async fn check_safe_to_unmount(
    guard: &mut VolumeGuard,
    owner: &str,
) -> Result<(), Error> {
    if guard.is_forced {
        guard.entry.volume.remember_unchecked_identities();
    }
    let volume = guard.volume();
    let Some(mount) = volume.mounts.get(owner) else {
        return Ok(());
    };
    // A node-only mount, such as a pod's, is not checked, because another pod's subPath mount would
    // look like a user of its target.
    let skips_check = guard.is_forced || guard.owner_verified_unused.as_deref() == Some(owner);
    if skips_check || volume.is_node_only() || mount.kind != MountKind::MountPoint {
        return Ok(());
    }
    let others = volume.mounts.iter().filter(|(other, _)| *other != owner);
    let other_published_count = others
        .filter(|(_, other)| other.phase == Phase::Published)
        .count();
    let stays_staged = match &volume.staging {
        Some(staging) if other_published_count > 0 => {
            matches!(
                fs_ops::inspect(&staging.path).await,
                Ok(Content::MountPoint)
            )
        }
        _ => false,
    };
    if volume.csi.access.is_block && other_published_count == 0 {
        check_device_is_free(&mount.target).await?;
    }
    let scope = match &mount.users {
        Some(users) if !users.is_empty() => Scope::ReportedContainers,
        _ if stays_staged => Scope::OpenFiles,
        _ => Scope::AllNamespaces,
    };

    let target = mount.target.clone();
    let content = fs_ops::inspect(&target).await;
    if content.is_ok_and(|content| content.is_mounted()) {
        check_no_other_users(guard, &target, scope).await?;
        guard.owner_verified_unused = Some(owner.to_owned());
    } else if scope == Scope::ReportedContainers {
        return Err(Error::conflict(
            "its mount is lost, so the host cannot check whether the engine's containers still \
             use it; stop them first. If they have already exited, run `nodeplug volume \
             unmount` with --force",
        ));
    } else {
        guard.entry.volume.remember_unchecked_identities();
    }
    Ok(())
}

/// Returns whether a mount point is the target or the staging path of any volume.
pub(super) fn belongs_to_any_volume(shared: &Shared, point: &Path) -> bool {
    point.to_string_lossy().contains(STAGING_PATH_INFIX) || lock(&shared.table).has_target(point)
}

/// Returns an error if the call would take the volume away from something that uses it.
///
/// Otherwise returns `true` if the call removes the volume's last mount, and the host has searched
/// for other users of that mount. The last mount is the staging mount if there is one, and otherwise
/// the last target. The searches before earlier unmounts do not cover every bind mount.
pub(super) async fn check_safe_to_call(
    guard: &mut VolumeGuard,
    call: &Call,
) -> Result<bool, Error> {
    let volume = guard.volume();
    match (call, &volume.staging) {
        (Call::Unpublish(owner), staging) => {
            let phase = volume.mounts.get(owner).map(|mount| mount.phase);
            let is_last_mount =
                volume.mounts.len() == 1 && !staging.iter().any(|step| step.is_mount_point);
            if phase == Some(Phase::Unpublishing) {
                check_safe_to_unmount(guard, owner).await?;
            }
            Ok(is_last_mount && guard.owner_verified_unused.as_ref() == Some(owner))
        }
        (Call::Unstage, Some(staging)) => {
            let scope = match guard.owner_verified_unused {
                Some(_) => Scope::OwnNamespace,
                None => Scope::AllNamespaces,
            };
            let path = staging.path.clone();
            check_no_other_users(guard, &path, scope).await?;
            let content = fs_ops::inspect(&path).await;
            Ok(!guard.is_forced && content.is_ok_and(|content| content.is_mounted()))
        }
        _ => Ok(false),
    }
}

/// Returns an error if another mount uses the files at `path`, unless the mount at `path` is dead.
/// If the search fails or is inconclusive, the teardown continues, and the host searches again
/// before it deletes the volume.
#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
async fn check_no_other_users(
    guard: &mut VolumeGuard,
    path: &Path,
    scope: Scope,
) -> Result<(), Error> {
    if guard.is_forced {
        return Ok(());
    }
    let volume = guard.volume();
    let targets = volume.mounts.values().map(|mount| &mount.resolved_target);
    let targets: Vec<PathBuf> = targets.cloned().collect();
    let staging = volume.staging.as_ref().map(|step| step.path.clone());
    let staging_was_mounted = volume.staging.iter().any(|step| step.is_mount_point);
    let shared = Arc::clone(guard.shared());

    let blocking_search = fs_ops::run_blocking("search for other mounts of", path, move |path| {
        let subject = Subject {
            path: resolve_symlinks(path)?,
            targets,
            staging: staging.and_then(|dir| disk::resolve_parents(&dir).ok()),
            staging_was_mounted,
            unordered_mounts: &shared.unordered_mounts,
        };
        let belongs_to_any_volume = |point: &Path| belongs_to_any_volume(&shared, point);
        let search = Search::new(&MountTable::read_own()?, &subject, belongs_to_any_volume);
        let user =
            search.describe_first_user(scope, MountTable::read_other_namespaces, find_open_file)?;
        Ok((user, search))
    });
    let (user, mount_points) = match blocking_search.await {
        Ok((Some(user), search)) => (user, search.mount_points),
        Ok((None, search)) => {
            if search.is_inconclusive {
                guard.entry.volume.remember_unchecked_identities();
            }
            return Ok(());
        }
        Err(error) => {
            if may_log(&volume.name) {
                tracing::warn!(
                    volume = volume.name,
                    "{error}; continuing the teardown without that check"
                );
            }
            guard.entry.volume.remember_unchecked_identities();
            return Ok(());
        }
    };
    for point in mount_points {
        if let Ok(Health::Dead(_)) = MountChecker::default().check_path(&point).await {
            return Ok(());
        }
    }

    let advice = match volume.origin {
        Origin::NodeOnly => "stop or unmount that first",
        _ => {
            "stop or unmount that first. To unmount the volume anyway, run `nodeplug volume \
             unmount` with --force"
        }
    };
    Err(Error::conflict(format!(
        "the volume is still in use: {user}; {advice}"
    )))
}

/// Returns an error if the block device is in use. The kernel refuses an exclusive open while a
/// file system or the device mapper holds the device, in any namespace.
#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
async fn check_device_is_free(target: &Path) -> Result<(), Error> {
    let exclusive_open = fs_ops::run_blocking("open", target, |target| {
        let flags = OFlags::RDONLY | OFlags::EXCL | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(rustix::fs::open(target, flags, Mode::empty()).err())
    });
    if matches!(exclusive_open.await, Ok(Some(Errno::BUSY))) {
        return Err(Error::conflict(format!(
            "the volume is still in use: a file system or another device is built on {}; unmount \
             or remove that first. To unmount the volume anyway, run `nodeplug volume unmount` \
             with --force",
            target.display()
        )));
    }
    Ok(())
}

/// Searches the mount namespace of the process `pid` for a process that has an open file or its
/// working directory below `dir`. This only reads links in `/proc`, so it cannot hang on a file
/// system.
fn find_open_file(pid: u32, dir: &Path) -> Option<u32> {
    let namespace = Process::with_pid(pid).namespace("mnt")?;
    let user = Process::all().ok()?.find(|process| {
        process.namespace("mnt").as_ref() == Some(&namespace) && process.has_open_file_below(dir)
    });
    user?.pid()
}

/// Returns the IDs of the mounts whose position in the host's mount table does not reflect their
/// age. Call this at startup. `mounted_by` is the time by which the volumes on the node had been
/// mounted. This blocks on `/proc`.
///
/// The table normally lists mounts from oldest to newest. But a mount namespace that was created
/// after `mounted_by`, for example when the host's container restarted, received copies of the
/// mounts in tree order. The namespace is known to be older than `mounted_by` if a process in it
/// started before that time.
pub(super) fn unordered_mounts(mounted_by: SystemTime) -> HashSet<u64> {
    let own_namespace = Process::current().namespace("mnt");
    let proves_namespace_is_older = |pid: u32| {
        let process = Process::with_pid(pid);
        process.namespace("mnt") == own_namespace
            && process_start_time(&process).is_some_and(|time| time < mounted_by)
    };
    if [1, std::os::unix::process::parent_id()]
        .into_iter()
        .any(proves_namespace_is_older)
    {
        return HashSet::new();
    }
    let table = MountTable::read_own().unwrap_or_default();
    table.entries().iter().map(|mount| mount.id).collect()
}

/// Returns when a process started, rounded up.
fn process_start_time(process: &Process) -> Option<SystemTime> {
    let after_boot = process.stat()?.start_time + Stat::TICK;
    let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?;
    SystemTime::now().checked_sub(uptime.saturating_sub(after_boot))
}

/// Resolves the symlinks in `path`. The last component can be a symlink too, because some drivers
/// create a symlink to the volume when they cannot mount it.
#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
fn resolve_symlinks(path: &Path) -> io::Result<PathBuf> {
    if path.read_link().is_ok() {
        path.canonicalize()
    } else {
        disk::resolve_parents(path)
    }
}

/// Searches the other mount namespaces for a mount at `target` that has not propagated to the
/// host's namespace. Returns the ID of a process in the namespace that has the mount.
#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
pub(super) async fn find_unpropagated_mount(target: &Path) -> Option<u32> {
    let blocking_search = fs_ops::run_blocking("search for mounts at", target, |target| {
        let target = disk::resolve_parents(target)?;
        let own_table = MountTable::read_own()?;
        let location = own_table
            .mount_containing(&target)
            .and_then(|mount| mount.locate(&target));
        let mut tables = MountTable::read_other_namespaces()?;
        let found = tables.find(|(_, table)| {
            let mounts = table.entries().iter();
            let mut with_same_name =
                mounts.filter(|mount| mount.point.file_name() == target.file_name());
            with_same_name
                .any(|mount| location.is_some() && table.covered_location(mount) == location)
        });
        Ok(found.map(|(pid, _)| pid))
    });
    blocking_search.await.ok().flatten()
}
