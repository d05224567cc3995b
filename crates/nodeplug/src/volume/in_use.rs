//! Keeps a volume on the node while a bind mount or a container still uses it.
//!
//! An unmount succeeds although the same files are mounted elsewhere. The driver would then
//! disconnect, detach or delete the disk under whoever has that other mount.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use nodeplug_wire::disk::{self, MountTable};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use super::error::Error;
use super::health::{Checker, Health};
use super::locking::VolumeGuard;
use super::machine::{Call, MountKind, Origin, Phase};
use super::mount_search::{Scope, Search, Subject};
use super::places::{self, Content};
use crate::runtime::{lock, may_log};

/// Every staging directory has this in its path.
const STAGING_DIRS: &str = "/plugins/kubernetes.io/";

/// Returns an error if unmounting the owner would take the volume away from something that uses it.
pub(super) async fn check_unmount(guard: &mut VolumeGuard, owner: &str) -> Result<(), Error> {
    let volume = guard.volume();
    let Some(mount) = volume.mounts.get(owner) else {
        return Ok(());
    };
    // A pod's target is not checked, since another pod's subPath would look like a user of it.
    let is_checked = guard.is_forced || guard.unused_owner.as_deref() == Some(owner);
    if is_checked || volume.origin == Origin::Pod || mount.kind != MountKind::MountPoint {
        return Ok(());
    }
    let others = volume.mounts.iter().filter(|(other, _)| *other != owner);
    let published_others = others
        .filter(|(_, other)| other.phase == Phase::Published)
        .count();
    let stays_staged = match &volume.staging {
        Some(staging) if published_others > 0 => {
            matches!(places::look(&staging.path).await, Ok(Content::MountPoint))
        }
        _ => false,
    };
    if volume.csi.access.is_block && published_others == 0 {
        check_device_is_free(&mount.target).await?;
    }
    let scope = match &mount.users {
        Some(users) if !users.is_empty() => Scope::CountedContainers,
        _ if stays_staged => Scope::OpenFiles,
        _ => Scope::AllNamespaces,
    };

    let target = mount.target.clone();
    let content = places::look(&target).await;
    if content.is_ok_and(|content| content.is_mounted()) {
        check(guard, &target, scope).await?;
        guard.unused_owner = Some(owner.to_owned());
    } else if scope == Scope::CountedContainers {
        return Err(Error::conflict(
            "an engine has containers on it, and they cannot be searched for, since its mount is \
             lost; stop them first. If they have ended, add --force",
        ));
    }
    Ok(())
}

/// Returns an error if the call would take the volume away from something that uses it.
pub(super) async fn check_call(guard: &mut VolumeGuard, call: &Call) -> Result<(), Error> {
    let volume = guard.volume();
    match (call, &volume.staging) {
        (Call::Unpublish(owner), _) => match volume.mounts.get(owner) {
            Some(mount) if mount.phase == Phase::Unpublishing => check_unmount(guard, owner).await,
            _ => Ok(()),
        },
        (Call::Unstage, Some(staging)) if guard.unused_owner.is_some() => {
            check(guard, &staging.path, Scope::OwnNamespace).await
        }
        (Call::Unstage, Some(staging)) => check(guard, &staging.path, Scope::AllNamespaces).await,
        _ => Ok(()),
    }
}

/// What cannot be found out does not block a teardown, and neither does a user of a dead mount.
async fn check(guard: &VolumeGuard, path: &Path, scope: Scope) -> Result<(), Error> {
    if guard.is_forced {
        return Ok(());
    }
    let volume = guard.volume();
    let targets = volume.mounts.values().map(|mount| &mount.resolved_target);
    let targets: Vec<PathBuf> = targets.cloned().collect();
    let staging = volume.staging.as_ref().map(|step| step.path.clone());
    let shared = Arc::clone(guard.shared());

    let searching = places::on_disk("search for other mounts of", path, move |path| {
        let subject = Subject {
            path: resolve(path)?,
            targets,
            staging: staging.and_then(|dir| disk::resolve_parents(&dir).ok()),
            unordered_mounts: &shared.unordered_mounts,
        };
        let is_of_a_volume = |point: &Path| {
            point.to_string_lossy().contains(STAGING_DIRS) || lock(&shared.table).has_target(point)
        };
        let search = Search::new(&MountTable::own()?, &subject, is_of_a_volume);
        let user = search.first_user(scope, MountTable::of_other_namespaces, find_open_file)?;
        Ok(user.map(|user| (user, search.mount_points)))
    });
    let (user, mount_points) = match searching.await {
        Ok(Some(found)) => found,
        Ok(None) => return Ok(()),
        Err(error) => {
            if may_log(&volume.name) {
                tracing::warn!(
                    volume = volume.name,
                    "{error}; the teardown goes on without that check"
                );
            }
            return Ok(());
        }
    };
    for point in mount_points {
        if let Ok(Health::Dead(_)) = Checker::default().check_path(&point).await {
            return Ok(());
        }
    }

    let advice = match volume.origin {
        Origin::Pod => "stop or unmount that first",
        _ => "stop or unmount that first. To take the volume away from it, unmount with --force",
    };
    Err(Error::conflict(format!(
        "the volume is still in use: {user}; {advice}"
    )))
}

/// The kernel refuses to open a block device exclusively while a file system or a device mapper
/// has it, in whatever namespace.
#[expect(
    clippy::disallowed_methods,
    reason = "it runs on a thread for the disk"
)]
async fn check_device_is_free(target: &Path) -> Result<(), Error> {
    let opening = places::on_disk("open", target, |target| {
        let flags = OFlags::RDONLY | OFlags::EXCL | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(rustix::fs::open(target, flags, Mode::empty()).err())
    });
    if matches!(opening.await, Ok(Some(Errno::BUSY))) {
        return Err(Error::conflict(format!(
            "the volume is still in use: a file system or another device is built on {}; unmount or \
             remove that first. To take the volume away from it, unmount with --force",
            target.display()
        )));
    }
    Ok(())
}

/// Returns a process in the mount namespace of `member` that has a file open, or its working
/// directory, below `dir`. This reads only links in `/proc`, and so waits for no file system.
#[expect(
    clippy::disallowed_methods,
    reason = "it runs on a thread for the disk"
)]
fn find_open_file(member: u32, dir: &Path) -> Option<u32> {
    let namespace = namespace_of(member)?;
    let processes = fs::read_dir("/proc").ok()?.flatten();
    let mut pids = processes.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    pids.find(|&pid| {
        if namespace_of(pid).as_ref() != Some(&namespace) {
            return false;
        }
        let files = fs::read_dir(format!("/proc/{pid}/fd"))
            .into_iter()
            .flatten()
            .flatten();
        let mut links = files
            .map(|file| file.path())
            .chain([format!("/proc/{pid}/cwd").into()]);
        links.any(|link| link.read_link().is_ok_and(|file| file.starts_with(dir)))
    })
}

#[expect(
    clippy::disallowed_methods,
    reason = "it runs on a thread for the disk"
)]
fn namespace_of(pid: u32) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/ns/mnt")).ok()
}

/// The IDs of the mounts whose order in the host's table says nothing about their age. Call this at
/// the start, with the time by which the volumes on the node had been mounted. It blocks on `/proc`.
///
/// A mount namespace that is created later, as when the host's container restarts, gets copies of the
/// mounts in the order of their tree. A namespace is at least as old as each process in it.
pub(super) fn unordered_mounts(mounted_by: SystemTime) -> HashSet<u64> {
    let own = namespace_of(std::process::id());
    let shows_an_older_namespace = |pid: u32| {
        namespace_of(pid) == own && start_time_of(pid).is_some_and(|time| time < mounted_by)
    };
    if [1, std::os::unix::process::parent_id()]
        .into_iter()
        .any(shows_an_older_namespace)
    {
        return HashSet::new();
    }
    let table = MountTable::own().unwrap_or_default();
    table.entries().iter().map(|mount| mount.id).collect()
}

#[expect(clippy::disallowed_methods, reason = "its caller may block")]
fn start_time_of(pid: u32) -> Option<SystemTime> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // The 20th field after the name, in hundredths of a second since the boot.
    let ticks: u64 = stat
        .rsplit_once(')')?
        .1
        .split_whitespace()
        .nth(19)?
        .parse()
        .ok()?;
    let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?;
    SystemTime::now().checked_sub(uptime.saturating_sub(Duration::from_millis(10 * (ticks + 1))))
}

/// Some drivers link to a volume where they cannot mount it.
#[expect(
    clippy::disallowed_methods,
    reason = "it runs on a thread for the disk"
)]
fn resolve(path: &Path) -> io::Result<PathBuf> {
    if path.read_link().is_ok() {
        path.canonicalize()
    } else {
        disk::resolve_parents(path)
    }
}

/// Returns a mount namespace other than the host's, if one has a mount at `target` that the host's
/// own table lacks. The result is the ID of a process in it.
pub(super) async fn find_unpropagated_mount(target: &Path) -> Option<u32> {
    let searching = places::on_disk("search for mounts at", target, |target| {
        let target = disk::resolve_parents(target)?;
        let own_table = MountTable::own()?;
        let location = own_table
            .containing(&target)
            .and_then(|mount| mount.locate(&target));
        let mut tables = MountTable::of_other_namespaces()?;
        let found = tables.find(|(_, table)| {
            let mounts = table.entries().iter();
            let mut named_alike =
                mounts.filter(|mount| mount.point.file_name() == target.file_name());
            named_alike.any(|mount| location.is_some() && table.covered_by(mount) == location)
        });
        Ok(found.map(|(pid, _)| pid))
    });
    searching.await.ok().flatten()
}
