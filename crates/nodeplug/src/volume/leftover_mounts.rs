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
use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};

use super::error::Error;
use super::fs_ops;
use super::health::{Health, MountChecker};
use super::identity;
use super::in_use::belongs_to_any_volume;
use super::locking::VolumeGuard;
use super::machine::Origin;
use super::shared::Shared;

/// Returns an error if a mount or an open file still has the volume's files. Call this before the
/// volume is deleted, when the driver has removed its own mounts.
pub(super) async fn check_safe_to_delete(guard: &VolumeGuard) -> Result<(), Error> {
    let volume = guard.volume();
    let would_delete = matches!(volume.origin, Origin::Created { .. }) && !volume.is_on_node();
    let unchecked = volume.unchecked_identities.iter();
    let identities: BTreeSet<&String> = unchecked.chain(&volume.teardown_identity).collect();
    if !would_delete || identities.is_empty() {
        return Ok(());
    }

    let result = match describe_first_user(guard.shared(), identities).await {
        Ok(None) => Ok(()),
        Ok(Some(user)) => Err(Error::conflict(format!(
            "{user}; stop or unmount that first"
        ))),
        Err(error) => Err(error),
    };
    result.map_err(|error| {
        error.with_hint("to delete the volume anyway, run `nodeplug volume remove` with --force")
    })
}

/// Describes the first mount or open file that has, or may have, one of these identities.
async fn describe_first_user(
    shared: &Shared,
    identities: BTreeSet<&String>,
) -> Result<Option<String>, Error> {
    let reading = fs_ops::run_blocking("read", Path::new("/proc/self/mountinfo"), |_| {
        let other_tables = Vec::from_iter(MountTable::read_other_namespaces()?);
        Ok((MountTable::read_own()?, other_tables))
    });
    let (own_table, other_tables) = reading.await?;
    let mut search = Search {
        identities,
        own_table: &own_table,
        other_volumes: Vec::new(),
    };
    for mount in own_table.entries() {
        if belongs_to_any_volume(shared, &mount.point)
            && search.compare(mount, &mount.point).await == Files::Same
        {
            search.other_volumes.push(mount);
        }
    }

    let own = [(None, &own_table)].into_iter();
    let others = other_tables.iter().map(|(pid, table)| (Some(*pid), table));
    for (pid, table) in own.chain(others) {
        let root = pid.map_or("/".into(), |pid| Process::with_pid(pid).file_path("root"));
        if let Some((point, files)) = search.find_in(table, &root).await {
            return Ok(Some(describe_mount(point, pid, files)));
        }
    }

    let identities = search.identities.into_iter().cloned().collect();
    let finding = fs_ops::run_blocking("list the open files in", Path::new("/proc"), move |_| {
        find_file_on_detached_mount(&identities)
    });
    Ok(finding.await?.map(|pid| {
        format!(
            "the volume may still be in use: process {pid} has a file open on the same disk, in a \
             mount that was detached with `umount -l`"
        )
    }))
}

/// `pid` is a process in the mount's namespace, or `None` for the host's own namespace.
fn describe_mount(point: &Path, pid: Option<u32>, files: Files) -> String {
    let point = point.display();
    match (files, pid) {
        (Files::Same, None) => format!("the volume is still in use: it is also mounted at {point}"),
        (Files::Same, Some(pid)) => {
            format!("the volume is still in use: process {pid} has it mounted at {point}")
        }
        (_, pid) => format!(
            "the volume may still be in use: the host cannot examine the mount at {point}{}, \
             which is on the same disk",
            pid.map(|pid| format!(" of process {pid}"))
                .unwrap_or_default()
        ),
    }
}

/// Returns a process that has a file open on the volume's local file system, through a mount that
/// is in no mount table. A lazy unmount leaves such a mount. The kernel no longer says which
/// directory it shows, so it is assumed to show the volume, unless the file still has its path.
#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
fn find_file_on_detached_mount(identities: &BTreeSet<String>) -> io::Result<Option<u32>> {
    let mount_id_on_same_disk = |link: &Path| {
        // `STATX_DONT_SYNC` keeps the call from waiting for an NFS or FUSE server.
        let file = statx(CWD, link, AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID).ok()?;
        let device = (file.stx_dev_major, file.stx_dev_minor);
        let is_same_disk = identities
            .iter()
            .any(|id| identity::is_inode_on(id, device));
        mount_point::mount_id(&file).filter(|_| is_same_disk)
    };
    let mut attached = attached_mount_ids()?;
    for process in Process::all()? {
        // A process's mount table omits the mount that contains its chroot directory.
        let root = process.file_path("root");
        let chroot_mount_id = mount_id_on_same_disk(&root).filter(|_| still_has_its_path(&root));
        let links = process.open_file_links().chain(process.mapped_file_links());
        for link in links.chain([root]) {
            let id = mount_id_on_same_disk(&link);
            if id == chroot_mount_id || id.is_none_or(|id| attached.contains(&id)) {
                continue;
            }
            // The file was opened in a mount namespace that has ended, or that the host cannot see.
            if still_has_its_path(&link) {
                continue;
            }
            // A container may have started or exited since the mount tables were read.
            attached = attached_mount_ids()?;
            if mount_id_on_same_disk(&link).is_some_and(|id| !attached.contains(&id)) {
                return Ok(process.pid());
            }
        }
    }
    Ok(None)
}

/// Returns whether the path that a link in `/proc` shows leads to the linked file. After a lazy
/// unmount, the link shows a path that starts at the detached mount, and so leads elsewhere.
#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
fn still_has_its_path(link: &Path) -> bool {
    let file_id = |path: &Path| {
        let wanted = StatxFlags::INO | StatxFlags::NLINK | StatxFlags::TYPE;
        let file = statx(CWD, path, AtFlags::STATX_DONT_SYNC, wanted).ok()?;
        let has_one_name =
            file.stx_nlink == 1 || FileType::from_raw_mode(file.stx_mode.into()).is_dir();
        has_one_name.then_some((file.stx_dev_major, file.stx_dev_minor, file.stx_ino))
    };
    // A symlink or a hard link could lead into the volume by coincidence.
    link.read_link().is_ok_and(|path| {
        file_id(&path).is_some_and(|id| Some(id) == file_id(link))
            && path.canonicalize().is_ok_and(|real| real == path)
    })
}

/// Returns the IDs of the mounts in all mount namespaces.
fn attached_mount_ids() -> io::Result<HashSet<u64>> {
    let other_tables = MountTable::read_other_namespaces()?.map(|(_, table)| table);
    let mut ids = HashSet::new();
    for table in other_tables.chain([MountTable::read_own()?]) {
        ids.extend(table.entries().iter().map(|mount| mount.id));
    }
    Ok(ids)
}

/// How the files of a mount relate to those of the volume.
#[derive(Clone, Copy, PartialEq)]
enum Files {
    /// The mount shows the volume or one of its subdirectories.
    Same,
    Different,
    /// The mount is on the volume's disk, but the host has no access to it.
    Unknown,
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
    /// Returns a working mount in `table` that has, or may have, the volume's files. `root` is the
    /// path at which the host can reach the root directory of that table's namespace.
    async fn find_in<'t>(&self, table: &'t MountTable, root: &Path) -> Option<(&'t Path, Files)> {
        for mount in table.entries() {
            let path = root.join(mount.point.strip_prefix("/").unwrap_or(&mount.point));
            if self.other_volumes.iter().any(|other| shows(other, mount)) {
                continue;
            }
            let files = self.compare(mount, &path).await;
            if files != Files::Different
                && !matches!(
                    MountChecker::default().check_path(&path).await,
                    Ok(Health::Dead(_))
                )
            {
                return Some((&mount.point, files));
            }
        }
        None
    }

    /// Compares the files of `mount`, which the host can reach at `path`, with the volume's.
    async fn compare(&self, mount: &MountEntry, path: &Path) -> Files {
        let mut sources =
            (mount.root.ancestors()).filter_map(|dir| identity::by_source(mount, dir));
        if sources.any(|source| self.identities.contains(&source)) {
            return Files::Same;
        }

        // Other file systems are not accessed, so that a hung one does not delay the removal.
        if !(self.identities.iter()).any(|identity| identity::may_be_inode_on(identity, mount)) {
            return Files::Different;
        }
        let mut files = Files::Unknown;
        for dir in [path.to_owned()].into_iter().chain(self.own_paths(mount)) {
            if let Ok(file) = fs_ops::stat_without_server(&dir).await
                && let Some(found) = identity::by_inode(&dir, &file).await
            {
                if self.identities.contains(&found) {
                    return Files::Same;
                }
                files = Files::Different;
            }
        }
        files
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
