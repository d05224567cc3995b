//! Reads a process's mount table, and translates paths between mount namespaces.

use std::path::{Path, PathBuf};

use nodeplug_util::disk::{self, Location};
use nodeplug_util::procfs::Process;

#[derive(Debug)]
pub(crate) struct MountTable(disk::MountTable);

impl MountTable {
    /// Reads the process's mount table. An unreadable table counts as empty, because a directory
    /// walk detects most mounts on its own.
    pub(crate) fn read(process: &Process) -> Self {
        Self(disk::MountTable::read_from_process(process).unwrap_or_default())
    }

    pub(crate) fn mount_points(&self) -> impl Iterator<Item = &Path> {
        self.0.entries().iter().map(|mount| mount.point.as_path())
    }

    /// Whether `path` is on the root mount. In a container, this means that no volume is mounted
    /// there.
    pub(crate) fn is_in_root_mount(&self, path: &Path) -> bool {
        self.0
            .mount_containing(path)
            .is_some_and(|mount| mount.point == Path::new("/"))
    }

    /// Translates `path` from this mount namespace to the one that `other` describes. Returns
    /// `None` if the file is not visible there. `path` must not contain symlinks.
    pub(crate) fn translate(&self, path: &Path, other: &Self) -> Option<PathBuf> {
        let location = self.locate(path)?;
        let is_same_location =
            |candidate: &Path| other.locate(candidate).as_ref() == Some(&location);
        if is_same_location(path) {
            return Some(path.to_owned());
        }

        let mut candidates = Vec::new();
        for mount in other.0.entries() {
            if mount.device == location.device
                && let Ok(rest) = location.path.strip_prefix(&mount.root)
            {
                candidates.push(mount.point.iter().chain(rest).collect::<PathBuf>());
            }
        }
        // Drop the candidates that another mount hides. Of the rest, prefer the shortest, because
        // the long paths belong to the container runtime.
        candidates.retain(|candidate| is_same_location(candidate));
        candidates
            .into_iter()
            .min_by_key(|candidate| candidate.components().count())
    }

    fn locate(&self, path: &Path) -> Option<Location> {
        self.0.mount_containing(path)?.locate(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTAINER_MOUNTINFO: &str =
        "1 0 0:9 / / rw\n2 1 8:2 /kubelet/registry /registration rw\n";

    fn parse(mountinfo: &str) -> MountTable {
        MountTable(disk::MountTable::parse(mountinfo.as_bytes()))
    }

    fn translate_to_node(node_mountinfo: &str, path: &str) -> Option<PathBuf> {
        parse(CONTAINER_MOUNTINFO).translate(Path::new(path), &parse(node_mountinfo))
    }

    #[test]
    fn a_container_path_is_translated_to_the_path_on_the_node() {
        let node = "1 0 8:1 / / rw\n2 1 8:2 / /data rw\n";
        let expected = "/data/kubelet/registry/a";
        assert_eq!(
            translate_to_node(node, "/registration/a"),
            Some(expected.into())
        );
    }

    #[test]
    fn a_path_hidden_by_another_mount_has_no_translation() {
        let node = "1 0 8:2 / / rw\n2 1 8:3 / /kubelet rw\n";
        assert_eq!(translate_to_node(node, "/registration/a"), None);
    }

    #[test]
    fn a_path_with_no_volume_is_in_the_root_mount() {
        let table = parse(CONTAINER_MOUNTINFO);
        assert!(table.is_in_root_mount(Path::new("/registrations")));
        assert!(!table.is_in_root_mount(Path::new("/registration")));
    }
}
