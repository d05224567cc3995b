//! Keeps a volume on the node while a bind mount or a container still uses it.
//!
//! An unmount succeeds although the same files are mounted elsewhere. The driver would then
//! disconnect, detach or delete the disk under whoever has that other mount.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nodeplug_wire::disk::{self, Location, MountEntry, MountTable};

use super::error::Error;
use super::health::{Checker, Health};
use super::locking::VolumeGuard;
use super::machine::{Call, MountKind, Origin, Phase};
use super::places;
use crate::runtime::lock;

/// Every staging directory has this in its path.
const STAGING_DIRS: &str = "/plugins/kubernetes.io/";

/// Where to search for other mounts of a volume's files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Scope {
    /// As the kubelet does. An agent stops a pod's containers before it unmounts the pod.
    OwnNamespace,
    /// In containers too, unless their mounts may as well come from another mount of the same share.
    AllNamespaces,
    /// The engines have told us of containers, so any mount that may be theirs counts.
    CountedContainers,
}

/// Returns an error if unmounting the owner would take the volume away from something that uses it.
///
/// While another owner has the volume, it stays on the node and other mounts of it keep working.
/// Only an engine's count would then go wrong.
pub(super) async fn check_unmount(guard: &mut VolumeGuard, owner: &str) -> Result<(), Error> {
    let volume = guard.volume();
    let Some(mount) = volume.mounts.get(owner) else {
        return Ok(());
    };
    let mut others = volume.mounts.iter().filter(|(other, _)| *other != owner);
    let scope = if mount.users.as_ref().is_some_and(|users| !users.is_empty()) {
        Scope::CountedContainers
    } else if others.any(|(_, other)| other.phase == Phase::Published) {
        return Ok(());
    } else {
        Scope::AllNamespaces
    };
    if volume.origin == Origin::Pod || mount.kind != MountKind::MountPoint || guard.is_known_unused
    {
        return Ok(());
    }

    let target = mount.target.clone();
    if places::look(&target)
        .await
        .is_ok_and(|content| content.is_mounted())
    {
        check(guard, &target, scope).await?;
        guard.is_known_unused = true;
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
        (Call::Unstage, Some(staging)) if volume.origin == Origin::Pod || guard.is_known_unused => {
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
    let mut own_paths: Vec<PathBuf> = targets.cloned().collect();
    let staging = volume.staging.as_ref().map(|step| step.path.clone());
    let shared = Arc::clone(guard.shared());

    let searching = places::on_disk("search for other mounts of", path, move |path| {
        own_paths.extend(staging.and_then(|dir| disk::resolve_parents(&dir).ok()));
        let is_of_a_volume = |point: &Path| {
            point.to_string_lossy().contains(STAGING_DIRS) || lock(&shared.table).has_target(point)
        };
        let own_table = MountTable::own()?;
        let search = Search::new(&own_table, &resolve(path)?, &own_paths, is_of_a_volume);
        search.first_user(scope, MountTable::of_other_namespaces)
    });
    let Ok(Some(user)) = searching.await else {
        return Ok(());
    };
    if let Ok(Health::Dead(_)) = Checker::default().check_path(path).await {
        return Ok(());
    }

    let advice = match volume.origin {
        Origin::Pod => "unmount that first",
        _ => "stop or unmount that first. To take the volume away from it, unmount with --force",
    };
    Err(Error::conflict(format!("it is in use: {user}; {advice}")))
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

/// The mounts in the host's own namespace that show the same files as one path of a volume.
struct Search {
    /// Those files.
    sources: Vec<Location>,
    /// The directories that all these mounts cover. A mount over one of them is a propagated copy.
    covered: Vec<Location>,
    /// Whether one of them is older than the volume's, or is another volume's. Then the files are a
    /// share that others can have without this volume.
    is_shared: bool,
    /// The mount point of one that somebody has made from the volume's.
    bind_mount: Option<PathBuf>,
}

impl Search {
    fn new(
        table: &MountTable,
        path: &Path,
        own_paths: &[PathBuf],
        is_of_a_volume: impl Fn(&Path) -> bool,
    ) -> Self {
        // Some drivers mount at a directory inside the staging directory.
        let mounts = table.entries();
        let inside = mounts.iter().filter(|mount| mount.point.starts_with(path));
        let mut sources: Vec<Location> = inside
            .filter_map(|mount| mount.locate(&mount.point))
            .collect();
        if sources.is_empty() {
            sources.extend(table.containing(path).and_then(|mount| mount.locate(path)));
        }
        let age = mounts
            .iter()
            .position(|mount| mount.point.starts_with(path));

        let mut search = Self {
            sources,
            covered: Vec::new(),
            is_shared: false,
            bind_mount: None,
        };
        let same_files: Vec<(usize, &MountEntry, Option<Location>)> = mounts
            .iter()
            .enumerate()
            .filter(|(_, mount)| search.shows_the_files(mount))
            .map(|(index, mount)| (index, mount, table.covered_by(mount)))
            .collect();
        let is_copy_of = |covered: &Option<Location>, is_original: &dyn Fn(&Path) -> bool| {
            let mut originals = same_files
                .iter()
                .filter(|(_, mount, _)| is_original(&mount.point));
            originals.any(|(_, _, original)| original == covered)
        };
        let is_own = |point: &Path| own_paths.iter().any(|own| point.starts_with(own));

        for (index, mount, covered) in &same_files {
            search.covered.extend(covered.clone());
            if is_copy_of(covered, &is_own) {
                continue;
            }
            if age.is_some_and(|age| *index < age) || is_copy_of(covered, &is_of_a_volume) {
                search.is_shared = true;
            } else {
                search.bind_mount = Some(mount.point.clone());
            }
        }
        search
    }

    fn shows_the_files(&self, mount: &MountEntry) -> bool {
        let mut sources = self.sources.iter();
        sources.any(|source| mount.device == source.device && mount.root.starts_with(&source.path))
    }

    /// Describes the first mount that uses the volume.
    fn first_user<Tables: Iterator<Item = (u32, MountTable)>>(
        &self,
        scope: Scope,
        other_namespaces: impl FnOnce() -> io::Result<Tables>,
    ) -> io::Result<Option<String>> {
        if let Some(point) = &self.bind_mount {
            return Ok(Some(format!("it is also mounted at {}", point.display())));
        }
        if scope == Scope::OwnNamespace || (scope == Scope::AllNamespaces && self.is_shared) {
            return Ok(None);
        }
        Ok(other_namespaces()?.find_map(|(pid, table)| {
            let point = self.user_in(&table, scope)?.point.display();
            Some(format!("process {pid} has it mounted at {point}"))
        }))
    }

    fn user_in<'a>(&self, table: &'a MountTable, scope: Scope) -> Option<&'a MountEntry> {
        let is_copy = |mount: &MountEntry| {
            table
                .covered_by(mount)
                .is_some_and(|covered| self.covered.contains(&covered))
        };
        let mounts = table.entries().iter();
        let mut same_files: Vec<&MountEntry> =
            mounts.filter(|mount| self.shows_the_files(mount)).collect();
        // In the driver's container, a mount that is older than the copies is the driver's source.
        if scope == Scope::AllNamespaces
            && let Some(first_copy) = same_files.iter().position(|mount| is_copy(mount))
        {
            same_files.drain(..first_copy);
        }
        same_files.into_iter().find(|mount| !is_copy(mount))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOT: &str = "1 0 8:1 / / rw\n";
    const VOLUME: &str = "5 1 0:50 /share /r/staging rw\n6 1 0:50 /share /r/target rw\n";
    const CONTAINER: &str = "20 0 0:90 / / rw\n21 20 0:50 /share/sub /data rw\n";

    fn user(own: &[&str], other: &str, scope: Scope) -> Option<String> {
        let table = MountTable::parse(own.concat().as_bytes());
        let own_paths = ["/r/staging", "/r/target"].map(PathBuf::from);
        let is_of_a_volume = |point: &Path| point.starts_with("/r");
        let others = || Ok([(7, MountTable::parse(other.as_bytes()))].into_iter());
        let search = Search::new(&table, Path::new("/r/target"), &own_paths, is_of_a_volume);
        search.first_user(scope, others).unwrap()
    }

    #[test]
    fn a_bind_mount_of_a_subdirectory_uses_the_volume() {
        let own = [ROOT, VOLUME, "7 1 0:50 /share/sub /mnt rw\n"];

        assert_eq!(
            user(&own, "", Scope::OwnNamespace).unwrap(),
            "it is also mounted at /mnt"
        );
    }

    #[test]
    fn a_container_uses_the_volume() {
        let found = user(&[ROOT, VOLUME], CONTAINER, Scope::AllNamespaces);

        assert_eq!(found.unwrap(), "process 7 has it mounted at /data");
    }

    #[test]
    fn propagated_copies_and_the_drivers_own_source_are_no_users() {
        let second_path = "2 1 8:1 /r /elsewhere rw\n";
        let own = [
            ROOT,
            second_path,
            VOLUME,
            "7 2 0:50 /share /elsewhere/target rw\n",
        ];
        let driver = "20 0 0:90 / / rw\n21 20 8:1 /r /host rw\n22 20 0:50 /share /tmp/a rw\n\
                      23 21 0:50 /share /host/target rw\n";

        assert_eq!(user(&own, driver, Scope::AllNamespaces), None);
    }

    #[test]
    fn a_container_on_a_share_that_others_mount_too_counts_only_if_an_engine_has_reported_one() {
        let older = [ROOT, "2 1 0:50 /share /mnt rw\n", VOLUME];
        let other_volume = [ROOT, VOLUME, "7 1 0:50 /share /r/other rw\n"];

        for own in [older, other_volume] {
            assert_eq!(user(&own, CONTAINER, Scope::AllNamespaces), None);
            assert!(user(&own, CONTAINER, Scope::CountedContainers).is_some());
        }
    }
}
