//! Classifies a mount as local or remote without accessing its file system. A remote mount is one
//! that depends on a server, which includes FUSE mounts.
#![expect(
    clippy::disallowed_methods,
    reason = "the kernel serves these calls from memory"
)]

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, StatxFlags};

use super::mount_table::{open_table, read_entries};
use crate::lock::lock;
use crate::procfs::Process;

/// The file system types that can `stat` a cached file from memory. All other types are treated as
/// remote.
const LOCAL_TYPES: [&str; 13] = [
    "bcachefs", "btrfs", "devtmpfs", "erofs", "ext2", "ext3", "ext4", "f2fs", "overlay", "rootfs",
    "tmpfs", "xfs", "zfs",
];
/// `STATX_MNT_ID_UNIQUE`, which is available since Linux 6.8.
const UNIQUE_MOUNT_ID: StatxFlags = StatxFlags::from_bits_retain(0x4000);
/// How long a mount's classification is cached. Entries must expire, because before Linux 6.8
/// the kernel can reuse both the ID and the device number of a mount after it is unmounted.
const CACHE_TTL: Duration = Duration::from_secs(10);

static CACHE: LazyLock<Mutex<HashMap<Mount, CacheEntry>>> = LazyLock::new(Mutex::default);

/// The identity of a mount.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Mount {
    /// The ID in the mount table.
    id: u64,
    unique_id: u64,
    device: (u32, u32),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    Local,
    Remote,
    /// The mount is not in the mount table, `/proc` is not mounted, or the mount is `/proc` itself.
    Unknown,
}

struct CacheEntry {
    kind: Kind,
    cached_at: Instant,
}

impl Mount {
    pub(super) fn containing(file: &File) -> Option<Self> {
        // Use `statx` with `DONT_SYNC`, since `fstat` and `fstatfs` would contact the server.
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let stat = rustix::fs::statx(file, "", flags, StatxFlags::MNT_ID).ok()?;
        let unique = rustix::fs::statx(file, "", flags, UNIQUE_MOUNT_ID).ok()?;
        Some(Self {
            id: stat.stx_mnt_id,
            unique_id: unique.stx_mnt_id,
            device: (stat.stx_dev_major, stat.stx_dev_minor),
        })
    }

    pub(super) fn is_local(self) -> bool {
        self.kind() == Kind::Local
    }

    pub(super) fn is_remote(self) -> bool {
        self.kind() == Kind::Remote
    }

    fn kind(self) -> Kind {
        let mut cache = lock(&CACHE);
        if let Some(entry) = cache.get(&self)
            && entry.cached_at.elapsed() < CACHE_TTL
        {
            return entry.kind;
        }

        let table = open_table(&Process::current());
        let Ok(kind) = table.and_then(|table| classify_mount(table, self.id)) else {
            return Kind::Unknown;
        };
        cache.retain(|_, entry| entry.cached_at.elapsed() < CACHE_TTL);
        let since = Instant::now();
        cache.insert(
            self,
            CacheEntry {
                kind,
                cached_at: since,
            },
        );
        kind
    }
}

/// Classifies the mount with this ID, and stops reading at its line. The kernel is slow to produce
/// a table with thousands of mounts, and the mounts looked up here usually come before the node's
/// volumes in the table.
fn classify_mount(mountinfo: impl BufRead, id: u64) -> io::Result<Kind> {
    for entry in read_entries(mountinfo) {
        let entry = entry?;
        if entry.id == id {
            return Ok(match entry.fs_type.as_str() {
                name if is_local_fs_type(name) => Kind::Local,
                // Links in `/proc` point into other processes' root directories, so a path under
                // `/proc` can resolve to any mount.
                "proc" | "" => Kind::Unknown,
                _ => Kind::Remote,
            });
        }
    }
    Ok(Kind::Unknown)
}

/// Returns whether a file system type stores its files on this machine, and so does not depend on a
/// server.
pub fn is_local_fs_type(fs_type: &str) -> bool {
    LOCAL_TYPES.contains(&fs_type)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &[u8] = b"21 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n\
                           2 21 0:40 / /mnt/\xff rw - fuse.sshfs ext4 rw\n";

    #[test]
    fn only_a_mount_of_a_known_local_type_is_local() {
        assert_eq!(classify_mount(TABLE, 21).unwrap(), Kind::Local);
        assert_eq!(classify_mount(TABLE, 2).unwrap(), Kind::Remote);
        assert_eq!(classify_mount(TABLE, 1).unwrap(), Kind::Unknown);
    }

    #[test]
    fn reading_the_table_stops_at_the_requested_mount() {
        let mut unread = TABLE;

        classify_mount(&mut unread, 21).unwrap();

        assert!(unread.starts_with(b"2 21 "));
    }
}
