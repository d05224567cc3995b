//! Bind-mounts a container's `subPath`, so that its pod cannot escape the volume.
//!
//! A running container can replace any directory of the volume with a symlink. A runtime that was given
//! the path inside the volume would follow that symlink to any file on the node. So the path is opened
//! here without following symlinks, and the open file is mounted where the pod cannot write.
#![expect(
    clippy::disallowed_methods,
    reason = "these calls run on a blocking thread, or while the node is built"
)]

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use nodeplug::volume::is_mount_alive;
use nodeplug_util::disk::mount_point::{self, Content};
use nodeplug_util::{FileId, disk, lock};
use rustix::fs::{Mode, OFlags, fchmod, mkdirat, openat};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use super::paths;
use crate::pods::error::Error;
use crate::pods::pending::PendingRequest;
use crate::pods::shared::Shared;

/// A bind mount is at `VOLUME/CONTAINER/INDEX` in the pod's directory of subPaths.
const TARGET_DEPTH: usize = 3;
/// A hung volume must not keep its pod locked, because a republish may bring the credentials that it needs.
const OPEN_DEADLINE: Duration = Duration::from_secs(20);

/// Mounts `sub_path` of the volume at `volume_root` on `target`. The caller must hold the lock for the
/// pod's volumes.
pub(super) async fn mount(
    shared: &Shared,
    uid: &str,
    request: &PendingRequest,
    volume_root: &Path,
    sub_path: &str,
    target: &Path,
) -> Result<(), Error> {
    let relative = PathBuf::from(sub_path);
    if !relative
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
    {
        return Err(Error::invalid("it must be a relative path without \"..\""));
    }

    // Only this step reads the volume. It is cancellable, so that a hung volume can still be unmounted.
    let (root, existing) = (volume_root.to_owned(), target.to_owned());
    let opening = disk::run_within(OPEN_DEADLINE, volume_root, move || {
        let source = open_or_create(&root, &relative)?;
        let metadata = source.metadata()?;
        let is_mounted =
            FileId::at(&existing).is_ok_and(|id| id == FileId::from_metadata(&metadata));
        io::Result::Ok((!is_mounted).then_some((source, metadata.is_dir())))
    });
    let opened =
        request.run_until_cancelled(async { opening.await.flatten().map_err(Error::node) });
    let Some((source, is_dir)) = opened.await? else {
        return Ok(());
    };

    lock(&shared.pods_with_sub_paths).insert(uid.to_owned());
    let target = target.to_owned();
    let binding = disk::spawn(move || bind(&source, is_dir, &target))
        .await
        .flatten();
    binding.map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => Error::node(error).with_hint("the agent must run as root"),
        _ => Error::node(error),
    })
}

/// Opens a path inside a volume, and creates it as a directory if it is missing. A symlink that stays
/// inside the volume is followed.
fn open_or_create(volume_root: &Path, sub_path: &Path) -> io::Result<File> {
    let root = volume_root.canonicalize()?;
    let resolved = resolve_existing_part(&root.join(sub_path))?;
    let Ok(inside) = resolved.strip_prefix(&root) else {
        return Err(io::Error::other(
            "it leads out of the volume through a symlink; remove that symlink",
        ));
    };

    // The path had no symlink a moment ago, so any symlink now has just been swapped in.
    let mut current = disk::open_path(&root)?;
    let mode = Mode::from_raw_mode(current.metadata()?.mode());
    for name in inside {
        let open = |flags: OFlags| {
            openat(
                &current,
                name,
                flags | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
            )
        };
        let next = match open(OFlags::PATH) {
            Err(Errno::NOENT) => match mkdirat(&current, name, mode) {
                // Another pod has created it in the meantime.
                Err(Errno::EXIST) => open(OFlags::PATH)?,
                created => {
                    created?;
                    let dir = open(OFlags::DIRECTORY)?;
                    // `mkdir` applies the umask, and ignores the setgid bit.
                    fchmod(&dir, mode)?;
                    dir
                }
            },
            opened => opened?,
        };
        current = File::from(next);
        if current.metadata()?.is_symlink() {
            return Err(io::Error::other(
                "a part of it is a symlink that leads nowhere, or has just become a symlink",
            ));
        }
    }
    Ok(current)
}

/// Resolves the symlinks in the longest part of `path` that exists.
fn resolve_existing_part(path: &Path) -> io::Result<PathBuf> {
    for existing in path.ancestors() {
        match existing.canonicalize() {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            resolved => return Ok(resolved?.join(path.strip_prefix(existing).unwrap_or(path))),
        }
    }
    Err(ErrorKind::NotFound.into())
}

fn bind(source: &File, is_dir: bool, target: &Path) -> io::Result<()> {
    // The container's previous run may have had another file, or a mount that has since died.
    remove_target(target)?;
    let dir = if is_dir {
        Some(target)
    } else {
        target.parent()
    };
    DirBuilder::new()
        .recursive(true)
        .mode(0o750)
        .create(dir.unwrap_or(target))?;
    if !is_dir {
        OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o640)
            .open(target)?;
    }
    Ok(mount_bind(disk::proc_fd_path(source), target)?)
}

/// Unmounts and removes a target. The kernel refuses to remove a mount point, so this neither deletes
/// a volume's file nor waits for its server.
fn remove_target(target: &Path) -> io::Result<()> {
    loop {
        let removed = match fs::remove_dir(target) {
            Err(error) if error.kind() == ErrorKind::NotADirectory => fs::remove_file(target),
            removed => removed,
        };
        match removed {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                unmount(target, UnmountFlags::NOFOLLOW)?
            }
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            removed => return removed,
        }
    }
}

/// Unmounts every subPath of a pod. The caller must hold the lock for the pod's volumes.
pub(super) async fn unmount_all(shared: &Shared, uid: &str) -> Result<(), Error> {
    if !lock(&shared.pods_with_sub_paths).contains(uid) {
        return Ok(());
    }
    let pod_dir = paths::pod_dir(&shared.settings.root, uid);
    let removing = disk::spawn(move || {
        remove_tree(&paths::sub_paths_dir(&pod_dir), TARGET_DEPTH)?;
        // The directory remains if it has volumes, or files of the agent.
        let _ = fs::remove_dir(pod_dir);
        Ok(())
    });
    removing.await.map_err(Error::node).flatten()?;
    lock(&shared.pods_with_sub_paths).remove(uid);
    Ok(())
}

/// Unmounts the subPaths of one volume, whose directory has the name `dir_name`. The caller must hold
/// the lock for the pod's volumes.
pub(super) async fn unmount_volume(
    shared: &Shared,
    uid: &str,
    dir_name: &str,
) -> Result<(), Error> {
    if !lock(&shared.pods_with_sub_paths).contains(uid) {
        return Ok(());
    }
    let dir = paths::sub_paths_dir(&paths::pod_dir(&shared.settings.root, uid)).join(dir_name);
    let removing = disk::spawn(move || remove_tree(&dir, TARGET_DEPTH - 1));
    removing.await.map_err(Error::node).flatten()
}

/// Unmounts those subPaths of a volume that have lost their storage. They would keep the dead file
/// system in the kernel, and the driver could not mount it anew. No container can use them, so this
/// needs no lock.
pub(super) async fn unmount_dead(shared: &Shared, uid: &str, dir_name: &str) -> Result<(), Error> {
    if !lock(&shared.pods_with_sub_paths).contains(uid) {
        return Ok(());
    }
    let dir = paths::sub_paths_dir(&paths::pod_dir(&shared.settings.root, uid)).join(dir_name);
    let listing = disk::spawn(move || {
        Vec::from_iter(entries_of(&dir).flat_map(|container| entries_of(&container)))
    });
    for target in listing.await.map_err(Error::node)? {
        if is_dead_mount(&target).await? {
            let removing = disk::spawn(move || remove_tree(&target, 0));
            removing.await.map_err(Error::node).flatten()?;
        }
    }
    Ok(())
}

/// Returns whether `path` has a mount that has lost its storage.
pub(super) async fn is_dead_mount(path: &Path) -> Result<bool, Error> {
    let content = mount_point::inspect(path).await.map_err(Error::node)?;
    Ok(
        content == Content::MountPoint
            && !is_mount_alive(path).await.map_err(Error::from_volume)?,
    )
}

fn entries_of(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

/// Removes the targets that are `depth` levels below `path`, and their parents up to `path`.
fn remove_tree(path: &Path, depth: usize) -> Result<(), Error> {
    let explain = |error: io::Error| {
        Error::node(format!(
            "cannot remove the subPath mount {}: {error}",
            path.display()
        ))
    };
    if depth > 0 {
        let entries = match fs::read_dir(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            entries => entries.map_err(explain)?,
        };
        Error::join(
            entries
                .map(|entry| remove_tree(&entry.map_err(explain)?.path(), depth - 1))
                .collect::<Vec<_>>(),
        )?;
    }
    remove_target(path).map_err(explain)
}

/// Returns the UIDs of the pods that have subPaths under `root`, including those that a kubelet has
/// mounted. This does blocking I/O.
pub(in crate::pods) fn find_pods(root: &Path) -> BTreeSet<String> {
    entries_of(&paths::pods_dir(root))
        .filter(|pod| paths::sub_paths_dir(pod).is_dir())
        .filter_map(|pod| Some(pod.file_name()?.to_str()?.to_owned()))
        .collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::sync::atomic::{AtomicBool, Ordering};

    use rustix::fs::{CWD, RenameFlags, renameat_with};
    use tempfile::TempDir;

    use super::*;

    fn open(root: &TempDir, sub_path: &str) -> io::Result<PathBuf> {
        let file = open_or_create(root.path(), Path::new(sub_path))?;
        fs::read_link(disk::proc_fd_path(&file))
    }

    #[test]
    fn missing_directories_get_the_mode_of_the_volumes_root() {
        let root = TempDir::new().unwrap();
        fs::set_permissions(&root, fs::Permissions::from_mode(0o3777)).unwrap();

        let created = open(&root, "a/./b/").unwrap();

        assert_eq!(created, root.path().join("a/b"));
        assert_eq!(fs::metadata(created).unwrap().mode() & 0o7777, 0o3777);
    }

    #[test]
    fn a_symlink_is_followed_only_inside_the_volume() {
        let (root, outside) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        fs::create_dir(root.path().join("real")).unwrap();
        symlink("real", root.path().join("inner")).unwrap();
        symlink(outside.path(), root.path().join("outer")).unwrap();
        symlink(outside.path().join("missing"), root.path().join("dangling")).unwrap();

        assert_eq!(
            open(&root, "inner/new").unwrap(),
            root.path().join("real/new")
        );
        for sub_path in ["outer", "outer/new", "dangling", "dangling/new"] {
            let error = open(&root, sub_path).unwrap_err();
            assert!(error.to_string().contains("symlink"), "{error}");
        }
        assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
    }

    #[test]
    fn a_symlink_that_is_swapped_in_never_leads_outside() {
        let (root, outside) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        let (dir, link) = (root.path().join("a"), root.path().join("link"));
        fs::create_dir(&dir).unwrap();
        symlink(outside.path(), &link).unwrap();
        let is_done = AtomicBool::new(false);

        let opened: Vec<PathBuf> = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    renameat_with(CWD, &dir, CWD, &link, RenameFlags::EXCHANGE).unwrap();
                }
            });
            let opened = std::iter::repeat_with(|| open(&root, "a/b"))
                .flatten()
                .take(2000)
                .collect();
            is_done.store(true, Ordering::Relaxed);
            opened
        });

        assert!(opened.iter().all(|path| path.starts_with(&root)));
        assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
    }
}
