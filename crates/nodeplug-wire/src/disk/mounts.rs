//! Tells a local file system from one that waits for a server, without a call to either.
#![expect(
    clippy::disallowed_methods,
    reason = "the kernel answers these from memory"
)]

use std::collections::HashMap;
use std::fs::File;
use std::io::BufReader;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, StatxFlags};

use super::mount_table::{MountEntry, OWN_TABLE, read_entries};
use crate::lock::lock;

/// The types that describe a cached file from memory. Any other is taken to have a server.
const LOCAL_TYPES: [&str; 13] = [
    "bcachefs", "btrfs", "devtmpfs", "erofs", "ext2", "ext3", "ext4", "f2fs", "overlay", "rootfs",
    "tmpfs", "xfs", "zfs",
];
/// The numbers of a mount are used again after it has gone, so what is known of them expires.
const LIFETIME: Duration = Duration::from_secs(10);

static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);

/// One mount.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Mount {
    id: u64,
    device: (u32, u32),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    Local,
    Served,
    /// The mount table lacks it, `/proc` is not mounted, or it is `/proc`.
    Unknown,
}

/// The kinds of the mounts that were listed by the last read of the mount table.
#[derive(Default)]
struct Cache {
    kinds: HashMap<Mount, Kind>,
    /// When `kinds` was last empty.
    since: Option<Instant>,
}

impl Mount {
    pub(super) fn of(file: &File) -> Option<Self> {
        // `fstat` and `fstatfs` would ask the server.
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let stat = rustix::fs::statx(file, "", flags, StatxFlags::MNT_ID).ok()?;
        Some(Self {
            id: stat.stx_mnt_id,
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
        let read_table = || {
            let table = File::open(OWN_TABLE).map(BufReader::new).into_iter();
            table.flat_map(read_entries).map_while(Result::ok)
        };
        lock(&CACHE).kind_of(self, read_table)
    }
}

impl Cache {
    /// The kernel is slow to write out a table of thousands of mounts. A first lookup is usually
    /// for a mount that is older than the node's volumes, so it stops at that mount. A second one
    /// reads to the end, or checking every volume would read the table once for each.
    fn kind_of<Table>(&mut self, mount: Mount, read_table: impl FnOnce() -> Table) -> Kind
    where
        Table: Iterator<Item = MountEntry>,
    {
        if self.since.is_none_or(|since| since.elapsed() >= LIFETIME) {
            self.kinds = HashMap::new();
            self.since = Some(Instant::now());
        }
        if let Some(&kind) = self.kinds.get(&mount) {
            return kind;
        }

        let is_first_lookup = self.kinds.is_empty();
        for entry in read_table() {
            let (id, device, kind) = (entry.id, entry.device, kind_of_type(&entry.fs_type));
            self.kinds.insert(Mount { id, device }, kind);
            if id == mount.id {
                // In btrfs, a file's device differs from the one in the table.
                self.kinds.insert(mount, kind);
                if is_first_lookup {
                    break;
                }
            }
        }
        // A read that has failed, as for lack of file descriptors, is tried again at the next lookup.
        self.kinds.get(&mount).copied().unwrap_or(Kind::Unknown)
    }
}

/// Whether a type of file system keeps its files on this machine, and so has no server.
pub fn is_local_type(fs_type: &str) -> bool {
    LOCAL_TYPES.contains(&fs_type)
}

fn kind_of_type(fs_type: &str) -> Kind {
    match fs_type {
        _ if is_local_type(fs_type) => Kind::Local,
        // Its links lead into other processes' roots, and so into any mount.
        "proc" | "" => Kind::Unknown,
        _ => Kind::Served,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &[u8] = b"21 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n\
                           2 21 0:40 / /mnt/\xff rw - fuse.sshfs ext4 rw\n\
                           3 21 0:41 / /run rw - tmpfs tmpfs rw\n";

    fn kind(cache: &mut Cache, id: u64, device: (u32, u32), table: &mut &[u8]) -> Kind {
        cache.kind_of(Mount { id, device }, || read_entries(table).flatten())
    }

    #[test]
    fn a_mount_is_local_only_if_its_type_is_known_to_be() {
        let kind_of = |id| kind(&mut Cache::default(), id, (0, 0), &mut &*TABLE);

        assert_eq!(kind_of(21), Kind::Local);
        assert_eq!(kind_of(2), Kind::Served);
        assert_eq!(kind_of(1), Kind::Unknown);
    }

    #[test]
    fn a_first_lookup_reads_the_table_only_as_far_as_its_mount() {
        let mut unread = TABLE;

        kind(&mut Cache::default(), 21, (8, 1), &mut unread);

        assert!(unread.starts_with(b"2 21 "));
    }

    #[test]
    fn a_second_lookup_answers_all_later_ones() {
        let mut cache = Cache::default();
        kind(&mut cache, 21, (8, 1), &mut &*TABLE);
        kind(&mut cache, 2, (0, 40), &mut &*TABLE);

        assert_eq!(kind(&mut cache, 3, (0, 41), &mut &[][..]), Kind::Local);
    }
}
