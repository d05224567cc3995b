//! Blocks the deletion of a volume while a bind mount, a container or an open file has outlived
//! the volume's own mounts.
//!
//! The search in [`in_use`](super::in_use) starts from the volume's own mount. It therefore finds
//! nothing if that mount was lost, and `--force` skips it. For those cases the record keeps the
//! identity of the mount, and this module searches for that identity.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use nodeplug_util::disk::{MountEntry, MountTable, mount_point};
use nodeplug_util::procfs::Process;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use super::error::Error;
use super::fs_ops;
use super::health::{Health, MountChecker};
use super::identity;
use super::in_use::belongs_to_any_volume;
use super::locking::VolumeGuard;
use super::machine::Origin;

/// Returns an error if any mount namespace still has a mount of the volume's files. Call this
/// before the volume is deleted, when the driver has removed its own mounts.
pub(super) async fn check_safe_to_delete(guard: &VolumeGuard) -> Result<(), Error> {
    let volume = guard.volume();
    let would_delete = matches!(volume.origin, Origin::Created { .. }) && !volume.is_on_node();
    let unchecked = volume.unchecked_identities.iter();
    let identities: BTreeSet<&String> = unchecked.chain(&volume.teardown_identity).collect();
    if !would_delete || identities.is_empty() {
        return Ok(());
    }

    let reading = fs_ops::run_blocking("read the mount tables in", Path::new("/proc"), |_| {
        let other_tables = Vec::from_iter(MountTable::read_other_namespaces()?);
        Ok((MountTable::read_own()?, other_tables))
    });
    let (own_table, other_tables) = reading.await.map_err(|error| {
        error.with_hint("to delete the volume anyway, run `nodeplug volume remove` with --force")
    })?;
    let mut search = Search {
        identities,
        own_table: &own_table,
        other_volumes: Vec::new(),
    };
    for mount in own_table.entries() {
        if belongs_to_any_volume(guard.shared(), &mount.point)
            && search.has_volumes_files(mount, &mount.point).await
        {
            search.other_volumes.push(mount);
        }
    }

    let mut user = None;
    if let Some(point) = search.find_in(&own_table, Path::new("/")).await {
        user = Some(format!("it is also mounted at {}", point.display()));
    }
    for (pid, table) in &other_tables {
        let root = Process::with_pid(*pid).file_path("root");
        if user.is_none()
            && let Some(point) = search.find_in(table, &root).await
        {
            user = Some(format!(
                "process {pid} has it mounted at {}",
                point.display()
            ));
        }
    }
    if user.is_none() {
        let tables = other_tables.iter().map(|(_, table)| table);
        let mounts = tables.chain([&own_table]).flat_map(MountTable::entries);
        let mount_ids = mounts.map(|mount| mount.id).collect();
        let identities = search.identities.into_iter().cloned().collect();
        let finding =
            fs_ops::run_blocking("list the open files in", Path::new("/proc"), move |_| {
                find_file_on_detached_mount(&identities, &mount_ids)
            });
        if let Ok(Some(pid)) = finding.await {
            user = Some(format!(
                "process {pid} has a file open in a mount that was detached with `umount -l`"
            ));
        }
    }
    user.map_or(Ok(()), |user| {
        Err(Error::conflict(format!(
            "the volume is still in use: {user}; stop or unmount that first. To delete the volume \
             anyway, run `nodeplug volume remove` with --force"
        )))
    })
}

/// Returns a process that has a file open on the volume's local file system, through a mount that
/// is in no mount table. A lazy unmount leaves such a mount. The kernel no longer says which
/// directory it shows, so it is assumed to show the volume.
#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
fn find_file_on_detached_mount(
    identities: &BTreeSet<String>,
    attached_mount_ids: &HashSet<u64>,
) -> io::Result<Option<u32>> {
    let is_on_detached_mount = |link: PathBuf| {
        // `STATX_DONT_SYNC` keeps the call from waiting for an NFS or FUSE server.
        let file = statx(CWD, link, AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID);
        file.is_ok_and(|file| {
            let device = (file.stx_dev_major, file.stx_dev_minor);
            mount_point::mount_id(&file).is_some_and(|id| !attached_mount_ids.contains(&id))
                && (identities.iter()).any(|identity| identity::is_inode_on(identity, device))
        })
    };
    let user = Process::all()?.find(|process| process.open_file_links().any(is_on_detached_mount));
    Ok(user.and_then(|process| process.pid()))
}

struct Search<'a> {
    /// The identities of the volume's former mounts.
    identities: BTreeSet<&'a String>,
    own_table: &'a MountTable,
    /// The targets and staging mounts of other volumes that have the same identity as this one. A
    /// FUSE driver may give all its mounts the same source.
    other_volumes: Vec<&'a MountEntry>,
}

impl Search<'_> {
    /// Returns the mount point of a working mount of the volume's files in `table`. `root` is the
    /// path at which the host can reach the root directory of that table's namespace.
    async fn find_in<'t>(&self, table: &'t MountTable, root: &Path) -> Option<&'t Path> {
        for mount in table.entries() {
            let path = root.join(mount.point.strip_prefix("/").unwrap_or(&mount.point));
            if !self.other_volumes.iter().any(|other| shows(other, mount))
                && self.has_volumes_files(mount, &path).await
                && !matches!(
                    MountChecker::default().check_path(&path).await,
                    Ok(Health::Dead(_))
                )
            {
                return Some(&mount.point);
            }
        }
        None
    }

    /// Returns whether `mount`, which the host can reach at `path`, shows the volume or one of its
    /// subdirectories.
    async fn has_volumes_files(&self, mount: &MountEntry, path: &Path) -> bool {
        let mut sources =
            (mount.root.ancestors()).filter_map(|dir| identity::by_source(mount, dir));
        if sources.any(|source| self.identities.contains(&source)) {
            return true;
        }

        // Other file systems are not accessed, so that a hung one does not delay the removal.
        if !(self.identities.iter()).any(|identity| identity::may_be_inode_on(identity, mount)) {
            return false;
        }
        let mut is_ruled_out = false;
        for dir in [path.to_owned()].into_iter().chain(self.own_paths(mount)) {
            if let Ok(file) = fs_ops::stat_without_server(&dir).await
                && let Some(found) = identity::by_inode(&dir, &file).await
            {
                if self.identities.contains(&found) {
                    return true;
                }
                is_ruled_out = true;
            }
        }
        // A host that may not access a container's root directory has to assume the worst.
        !is_ruled_out
    }

    /// Returns the host's own paths for the directory that `mount` shows, and for the parents of
    /// that directory. The list is empty unless the host has a mount that contains the directory.
    fn own_paths(&self, mount: &MountEntry) -> Vec<PathBuf> {
        let own_mounts = self.own_table.entries().iter();
        let widest = own_mounts
            .filter(|own| shows(own, mount))
            .min_by_key(|own| own.root.components().count());
        let paths = mount.root.ancestors().filter_map(|dir| {
            let widest = widest?;
            Some(widest.point.join(dir.strip_prefix(&widest.root).ok()?))
        });
        paths.collect()
    }
}

/// Returns whether `outer` shows all the files that `inner` shows.
fn shows(outer: &MountEntry, inner: &MountEntry) -> bool {
    outer.device == inner.device && inner.root.starts_with(&outer.root)
}
