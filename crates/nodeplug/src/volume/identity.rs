//! Builds the *identity* of a mount: a string that distinguishes the mounted files from any others.
//! It is the same in every mount namespace, so it stays valid when the host restarts.
//!
//! A local mount is identified by its root inode. A mount with a server (such as NFS or FUSE) is
//! identified by its source instead. Its device number is unreliable: the kernel reuses such
//! numbers, and the number changes when a driver mounts the volume again.

use std::path::Path;
use std::time::Duration;

use nodeplug_util::disk::{self, MountEntry};
use rustix::fs::Statx;

use super::layout::sha256;

const INODE_PREFIX: &str = "inode";
const EXT4_ROOT_INODE: u64 = 2;
const STATFS_DEADLINE: Duration = Duration::from_secs(2);

/// Returns the identity of the directory at `path`, whose attributes are in `file`.
pub(super) async fn by_inode(path: &Path, file: &Statx) -> Option<String> {
    let (major, minor, birth_time) = (file.stx_dev_major, file.stx_dev_minor, file.stx_btime);
    let mut identity = format!(
        "{INODE_PREFIX} {major}:{minor} {} {}.{:09}",
        file.stx_ino, birth_time.tv_sec, birth_time.tv_nsec
    );
    // The root of every ext4 file system has the same inode number and a birth time in whole
    // seconds, and another disk may get the same device number. So add the file system ID, which is
    // derived from the UUID.
    if major != 0 && file.stx_ino == EXT4_ROOT_INODE {
        let owned = path.to_owned();
        let statfs = disk::run_on_file(STATFS_DEADLINE, file, move || rustix::fs::statvfs(&owned));
        identity += &format!(" {:x}", statfs.await.ok()?.ok()?.f_fsid);
    }
    Some(identity)
}

/// Returns the identity that a mount of `dir` would have, or `None` if `mount` has no server. `dir`
/// is the root of `mount` within its file system, or a parent of that root.
pub(super) fn by_source(mount: &MountEntry, dir: &Path) -> Option<String> {
    if disk::is_local_fs_type(&mount.fs_type) {
        return None;
    }
    // The source of an NFS mount includes the directory.
    let source = match mount.source.split_once(":/") {
        Some((server, _)) if mount.fs_type.starts_with("nfs") && dir != mount.root => {
            format!("{server}:{}", dir.display())
        }
        _ => mount.source.clone(),
    };
    // Hash the source, because it may contain a password.
    let source = sha256(&format!("{source} {dir:?}"));
    Some(format!("source {} {source}", mount.fs_type))
}

/// Returns whether `identity` came from [`by_inode`].
pub(super) fn is_inode(identity: &str) -> bool {
    identity.starts_with(INODE_PREFIX)
}

/// Returns whether `identity` is that of an inode on this device.
pub(super) fn is_inode_on(identity: &str, (major, minor): (u32, u32)) -> bool {
    identity.starts_with(&format!("{INODE_PREFIX} {major}:{minor} "))
}

/// Returns whether `identity` may be that of an inode on the file system of `mount`.
pub(super) fn may_be_inode_on(identity: &str, mount: &MountEntry) -> bool {
    // Each Btrfs subvolume has a device number of its own, which the mount table does not show.
    is_inode_on(identity, mount.device) || (is_inode(identity) && mount.fs_type == "btrfs")
}

#[cfg(test)]
mod tests {
    use nodeplug_util::disk::MountTable;

    use super::*;

    #[test]
    fn a_mount_of_a_subdirectory_yields_the_identity_of_its_parent() {
        for table in [
            "1 0 0:50 / /a rw - nfs4 nas:/data rw\n2 0 0:50 / /b rw - nfs4 nas:/data/sub rw",
            "1 0 0:50 / /a rw - fuse.s3 bucket rw\n2 0 0:50 /sub /b rw - fuse.s3 bucket rw",
        ] {
            let table = MountTable::parse(table.as_bytes());
            let [whole, part] = table.entries() else {
                panic!("{table:?}");
            };
            let identity = by_source(whole, &whole.root).unwrap();

            assert_ne!(by_source(part, &part.root).unwrap(), identity);
            assert_eq!(by_source(part, &whole.root).unwrap(), identity);
        }
    }
}
