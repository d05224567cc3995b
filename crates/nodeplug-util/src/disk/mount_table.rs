//! Reads the kernel's mount tables from `/proc`. This does not access the mounted file systems, so
//! a dead or hung mount is listed like any other. [`crate::procfs`] explains why the `procfs` crate
//! is not used.
#![expect(
    clippy::disallowed_methods,
    reason = "the kernel serves these calls from memory"
)]

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use crate::procfs::Process;

/// One line of `/proc/PID/mountinfo`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MountEntry {
    /// The kernel's ID for the mount. It is reused after an unmount.
    pub id: u64,
    /// The ID of the parent mount, which contains this mount's mount point.
    pub parent_id: u64,
    /// The major and minor device numbers of the file system.
    pub device: (u32, u32),
    /// The directory within the file system that is mounted. It is `/` except for a bind mount.
    pub root: PathBuf,
    /// The mount point.
    pub point: PathBuf,
    /// The per-mount options, such as `ro,nosuid`.
    pub options: String,
    /// Whether the mount is private, so that no mount or unmount events propagate to it.
    pub is_private: bool,
    /// The type of the file system, such as `ext4` or `fuse.sshfs`.
    pub fs_type: String,
    /// The mount source, such as `/dev/sda1` or `server:/export`. It may contain a password.
    pub source: String,
    /// The superblock options, which all mounts of the file system share.
    pub fs_options: String,
}

/// The location of a file within its file system. Unlike a path, it is the same in every mount
/// namespace.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Location {
    /// The major and minor device numbers of the file system.
    pub device: (u32, u32),
    /// The path from the root of that file system.
    pub path: PathBuf,
}

impl MountEntry {
    /// Returns whether the per-mount options include `name`, such as `ro`.
    pub fn has_option(&self, name: &str) -> bool {
        self.options.split(',').any(|option| option == name)
    }

    /// Returns the directories that an overlay mount is built from, spelled as they were given to
    /// `mount`. The list is empty for any other type of mount.
    pub fn overlay_dirs(&self) -> Vec<PathBuf> {
        if self.fs_type != "overlay" {
            return Vec::new();
        }
        let options = self.fs_options.split(',');
        let values = options.filter_map(|option| Some(option.split_once('=')?.1));
        let dirs = values.flat_map(|value| value.split(':'));
        dirs.filter(|dir| dir.starts_with('/'))
            .map(|dir| unescape(dir.as_bytes()))
            .collect()
    }

    /// Returns the location of `path`, or `None` if `path` is not at or below this mount's mount
    /// point.
    pub fn locate(&self, path: &Path) -> Option<Location> {
        Some(Location {
            device: self.device,
            path: self.root.join(path.strip_prefix(&self.point).ok()?),
        })
    }
}

/// The mounts of one mount namespace.
#[derive(Debug, Default)]
pub struct MountTable {
    entries: Vec<MountEntry>,
    index_by_id: HashMap<u64, usize>,
}

impl FromIterator<MountEntry> for MountTable {
    fn from_iter<I: IntoIterator<Item = MountEntry>>(entries: I) -> Self {
        let entries: Vec<MountEntry> = entries.into_iter().collect();
        let indices = entries.iter().enumerate();
        let index_by_id = indices.map(|(index, mount)| (mount.id, index)).collect();
        Self {
            entries,
            index_by_id,
        }
    }
}

impl MountTable {
    /// Reads this process's mount table. With thousands of mounts, this takes milliseconds.
    ///
    /// # Errors
    ///
    /// Returns an error if `/proc` is not mounted.
    pub fn read_own() -> io::Result<Self> {
        Self::read_from_process(&Process::current())
    }

    /// Reads the mount table of a process.
    ///
    /// # Errors
    ///
    /// Returns an error if the process has exited.
    pub fn read_from_process(process: &Process) -> io::Result<Self> {
        read_entries(open_table(process)?).collect()
    }

    /// Reads the mount table of every other mount namespace that has a process visible in `/proc`.
    /// Each table is returned with the PID of one process in that namespace.
    ///
    /// # Errors
    ///
    /// Returns an error if `/proc` cannot be listed.
    pub fn read_other_namespaces() -> io::Result<impl Iterator<Item = (u32, Self)>> {
        let mut seen: HashSet<PathBuf> = Process::current().namespace("mnt").into_iter().collect();
        let tables = Process::all()?.filter_map(move |process| {
            // For another user's process, the namespace link is unreadable but the mount table is
            // readable.
            let namespace = process.namespace("mnt");
            if namespace.as_ref().is_some_and(|id| seen.contains(id)) {
                return None;
            }
            // The process may have exited. Do not mark its namespace as seen in that case, since
            // another process may still be in it.
            let table = Self::read_from_process(&process).ok()?;
            seen.extend(namespace);
            Some((process.pid()?, table))
        });
        Ok(tables)
    }

    /// Parses the content of a `mountinfo` file. Malformed lines are skipped.
    pub fn parse(mountinfo: &[u8]) -> Self {
        read_entries(mountinfo).flatten().collect()
    }

    /// Returns all the mounts. They are ordered oldest first, except that the mounts that were
    /// copied when the namespace was created are in mount tree order.
    pub fn entries(&self) -> &[MountEntry] {
        &self.entries
    }

    /// Returns the mount with this ID.
    pub fn get(&self, id: u64) -> Option<&MountEntry> {
        self.entries.get(*self.index_by_id.get(&id)?)
    }

    /// Returns the mount that contains `path`, which must not contain symlinks. If several mounts
    /// are stacked on one mount point, this returns the topmost.
    pub fn mount_containing(&self, path: &Path) -> Option<&MountEntry> {
        let ancestors = self
            .entries
            .iter()
            .filter(|mount| path.starts_with(&mount.point));
        ancestors.max_by_key(|mount| mount.point.components().count())
    }

    /// Returns the location of the directory that `mount` is mounted over. All propagated copies of
    /// a mount cover the same location, even if their mount points have different paths.
    pub fn covered_location(&self, mount: &MountEntry) -> Option<Location> {
        self.get(mount.parent_id)?.locate(&mount.point)
    }
}

/// Resolves the symlinks in the existing parent directories of an absolute path. The last component
/// is not accessed, since it may be a dead mount. This does blocking I/O.
///
/// # Errors
///
/// Returns the operating system's error. A missing parent is not an error.
pub fn resolve_parents(path: &Path) -> io::Result<PathBuf> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Ok(path.to_owned());
    };
    match fs::canonicalize(parent) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Ok(resolve_parents(parent)?.join(name))
        }
        resolved => Ok(resolved?.join(name)),
    }
}

/// Returns whether the mount table has a mount at `path`. Use this when `stat` fails, as it does on
/// a mount whose disk or server has failed. This does blocking I/O on the parent directory.
///
/// # Errors
///
/// Returns an error if the parent cannot be resolved, or if the mount table cannot be read.
pub fn is_in_mount_table(path: &Path) -> io::Result<bool> {
    let path = resolve_parents(path)?;
    Ok(MountTable::read_own()?
        .entries
        .iter()
        .any(|mount| mount.point == path))
}

pub(super) fn open_table(process: &Process) -> io::Result<impl BufRead + use<>> {
    File::open(process.file_path("mountinfo")).map(BufReader::new)
}

/// Parses the table lazily, so that a caller can stop reading when it finds the mount that it
/// needs.
pub(super) fn read_entries(table: impl BufRead) -> impl Iterator<Item = io::Result<MountEntry>> {
    let lines = table.split(b'\n');
    lines.filter_map(|line| line.map(|line| parse_line(&line)).transpose())
}

fn parse_line(line: &[u8]) -> Option<MountEntry> {
    let mut fields = line.split(|&byte| byte == b' ');
    let id = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
    let parent_id = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
    let (major, minor) = str::from_utf8(fields.next()?).ok()?.split_once(':')?;
    let (root, point) = (unescape(fields.next()?), unescape(fields.next()?));
    let options = String::from_utf8_lossy(fields.next()?).into_owned();
    // A lone hyphen ends the optional fields, which describe the propagation.
    let is_private = fields.by_ref().take_while(|field| *field != b"-").count() == 0;
    let mut rest = fields;
    let mut next_field = || String::from_utf8_lossy(rest.next().unwrap_or_default()).into_owned();
    let (fs_type, source, fs_options) = (next_field(), next_field(), next_field());
    // NFS reports `/` as the root of every mount, and includes the exported directory in the
    // source.
    let root = match source.find(":/") {
        Some(colon) if fs_type.starts_with("nfs") => unescape(&source.as_bytes()[colon + 1..]),
        _ => root,
    };
    Some(MountEntry {
        id,
        parent_id,
        device: (major.parse().ok()?, minor.parse().ok()?),
        root,
        point,
        options,
        is_private,
        fs_type,
        source,
        fs_options,
    })
}

/// Decodes a path field. The kernel escapes a space, tab, newline or backslash as a backslash and
/// three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    while let Some((&first, rest)) = field.split_first() {
        if first == b'\\'
            && let Some(Ok(digits)) = rest.get(..3).map(str::from_utf8)
            && let Ok(byte) = u8::from_str_radix(digits, 8)
        {
            bytes.push(byte);
            field = &rest[3..];
        } else {
            bytes.push(first);
            field = rest;
        }
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_parsed_and_unescaped_exactly_once() {
        let line = br"7 1 8:2 /sub /a\040b\134040 ro,noatime shared:1 master:2 - xfs /dev/sdb rw";

        let expected = MountEntry {
            id: 7,
            parent_id: 1,
            device: (8, 2),
            root: "/sub".into(),
            point: r"/a b\040".into(),
            options: "ro,noatime".into(),
            is_private: false,
            fs_options: "rw".into(),
            fs_type: "xfs".into(),
            source: "/dev/sdb".into(),
        };
        assert_eq!(MountTable::parse(line).entries(), [expected]);
    }

    #[test]
    fn the_root_of_an_nfs_mount_is_taken_from_its_source() {
        let table = MountTable::parse(b"7 1 0:50 / /a rw - nfs4 [fd00::1]:/export/a rw");

        assert_eq!(table.entries()[0].root, Path::new("/export/a"));
    }

    #[test]
    fn a_path_belongs_to_the_topmost_mount_at_the_deepest_mount_point() {
        let table = b"1 0 8:1 / / rw\n2 1 8:2 / /data rw\n3 2 8:3 / /data rw\n4 1 8:4 / /dat rw\n";

        let table = MountTable::parse(table);

        assert_eq!(table.mount_containing(Path::new("/data/a")).unwrap().id, 3);
    }
}
