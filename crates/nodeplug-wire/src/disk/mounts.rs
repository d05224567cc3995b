//! Tells a local file system from one that waits for a server, without a call to either.
#![expect(
    clippy::disallowed_methods,
    reason = "the kernel answers these from memory"
)]

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, StatxFlags};

use super::mount_table::{OWN_TABLE, read_entries};
use crate::lock::lock;

/// The types that describe a cached file from memory. Any other is taken to have a server.
const LOCAL_TYPES: [&str; 13] = [
    "bcachefs", "btrfs", "devtmpfs", "erofs", "ext2", "ext3", "ext4", "f2fs", "overlay", "rootfs",
    "tmpfs", "xfs", "zfs",
];
/// `STATX_MNT_ID_UNIQUE`, from Linux 6.8.
const UNIQUE_MOUNT_ID: StatxFlags = StatxFlags::from_bits_retain(0x4000);
/// Before Linux 6.8, all the numbers of a mount are used again after an unmount. So what is known of
/// them expires.
const LIFETIME: Duration = Duration::from_secs(10);

static KNOWN: LazyLock<Mutex<HashMap<Mount, Known>>> = LazyLock::new(Mutex::default);

/// One mount.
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
    Served,
    /// The mount table lacks it, `/proc` is not mounted, or it is `/proc`.
    Unknown,
}

struct Known {
    kind: Kind,
    since: Instant,
}

impl Mount {
    pub(super) fn of(file: &File) -> Option<Self> {
        // `fstat` and `fstatfs` would ask the server.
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

    pub(super) fn has_server(self) -> bool {
        self.kind() == Kind::Served
    }

    fn kind(self) -> Kind {
        let mut known = lock(&KNOWN);
        if let Some(entry) = known.get(&self)
            && entry.since.elapsed() < LIFETIME
        {
            return entry.kind;
        }

        let table = File::open(OWN_TABLE).map(BufReader::new);
        let Ok(kind) = table.and_then(|table| kind_in(table, self.id)) else {
            return Kind::Unknown;
        };
        known.retain(|_, entry| entry.since.elapsed() < LIFETIME);
        let since = Instant::now();
        known.insert(self, Known { kind, since });
        kind
    }
}

/// This reads no further than the mount's line. The kernel is slow to write out a table of thousands of
/// mounts, and those that we ask about are usually older than the node's volumes.
fn kind_in(mountinfo: impl BufRead, id: u64) -> io::Result<Kind> {
    for entry in read_entries(mountinfo) {
        let entry = entry?;
        if entry.id == id {
            return Ok(match entry.fs_type.as_str() {
                name if is_local_type(name) => Kind::Local,
                // Its links lead into other processes' roots, and so into any mount.
                "proc" | "" => Kind::Unknown,
                _ => Kind::Served,
            });
        }
    }
    Ok(Kind::Unknown)
}

/// Whether a type of file system keeps its files on this machine, and so has no server.
pub fn is_local_type(fs_type: &str) -> bool {
    LOCAL_TYPES.contains(&fs_type)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &[u8] = b"21 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n\
                           2 21 0:40 / /mnt/\xff rw - fuse.sshfs ext4 rw\n";

    #[test]
    fn a_mount_is_local_only_if_its_type_is_known_to_be() {
        assert_eq!(kind_in(TABLE, 21).unwrap(), Kind::Local);
        assert_eq!(kind_in(TABLE, 2).unwrap(), Kind::Served);
        assert_eq!(kind_in(TABLE, 1).unwrap(), Kind::Unknown);
    }

    #[test]
    fn the_table_is_read_only_as_far_as_the_mount() {
        let mut unread = TABLE;

        kind_in(&mut unread, 21).unwrap();

        assert!(unread.starts_with(b"2 21 "));
    }
}
