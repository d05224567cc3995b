//! The mount points that this process sees.
#![expect(
    clippy::disallowed_methods,
    reason = "the kernel answers this from memory"
)]

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// The index of the mount point among the fields of a line in `mountinfo`.
const MOUNT_POINT_FIELD: usize = 4;

pub(super) struct MountTable(BTreeSet<PathBuf>);

impl MountTable {
    /// A table that cannot be read counts as empty. A walk notices most mounts by itself.
    pub(super) fn read() -> Self {
        let text = fs::read("/proc/self/mountinfo").unwrap_or_default();
        Self::parse(&String::from_utf8_lossy(&text))
    }

    fn parse(mountinfo: &str) -> Self {
        let points = mountinfo
            .lines()
            .filter_map(|line| line.split(' ').nth(MOUNT_POINT_FIELD))
            .map(unescape)
            .collect();
        Self(points)
    }

    /// The mount points at any depth below `dir`, without `dir` itself.
    pub(super) fn below(&self, dir: &Path) -> Vec<PathBuf> {
        self.0
            .iter()
            .filter(|point| point.starts_with(dir) && *point != dir)
            .cloned()
            .collect()
    }
}

/// The kernel writes these four characters in octal. The backslash comes last, so that one which
/// has been restored cannot start another escape.
fn unescape(field: &str) -> PathBuf {
    field
        .replace("\\040", " ")
        .replace("\\011", "\t")
        .replace("\\012", "\n")
        .replace("\\134", "\\")
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_directory_nor_its_siblings_are_below_it() {
        let table = MountTable::parse("1 0 8:1 / /a rw\n2 1 8:2 / /a/b/c rw\n3 0 8:3 / /ab rw\n");
        assert_eq!(table.below(Path::new("/a")), [Path::new("/a/b/c")]);
    }

    #[test]
    fn escapes_are_undone_once() {
        assert_eq!(unescape(r"/a\040b\134040"), Path::new(r"/a b\040"));
    }
}
