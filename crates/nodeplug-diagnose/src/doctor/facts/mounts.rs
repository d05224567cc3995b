//! The mounts that a process sees, and what another process calls one of its paths.

use std::path::{Path, PathBuf};

use nodeplug_wire::disk::{self, Location};

use super::process::Process;

#[derive(Debug)]
pub(crate) struct MountTable(disk::MountTable);

impl MountTable {
    /// A table that cannot be read counts as empty. A walk notices most mounts by itself.
    pub(crate) fn of(process: &Process) -> Self {
        Self::parse(&process.read("mountinfo"))
    }

    fn parse(mountinfo: &str) -> Self {
        Self(disk::MountTable::parse(mountinfo.as_bytes()))
    }

    pub(crate) fn points(&self) -> impl Iterator<Item = &Path> {
        self.0.entries().iter().map(|mount| mount.point.as_path())
    }

    /// Whether `path` is in the root file system, as it is in a container with no volume there.
    pub(crate) fn is_in_root_mount(&self, path: &Path) -> bool {
        self.0
            .containing(path)
            .is_some_and(|mount| mount.point == Path::new("/"))
    }

    /// The path by which a process with the `other` table reaches `path`, which has no symlinks.
    pub(crate) fn translate(&self, path: &Path, other: &Self) -> Option<PathBuf> {
        let location = self.locate(path)?;
        let leads_there = |candidate: &Path| other.locate(candidate).as_ref() == Some(&location);
        if leads_there(path) {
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
        // Another mount may cover one. Of the rest, the long ones are a container runtime's.
        candidates.retain(|candidate| leads_there(candidate));
        candidates
            .into_iter()
            .min_by_key(|candidate| candidate.components().count())
    }

    fn locate(&self, path: &Path) -> Option<Location> {
        self.0.containing(path)?.locate(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTAINER: &str = "1 0 0:9 / / rw\n2 1 8:2 /kubelet/registry /registration rw\n";

    fn on_node(node: &str, path: &str) -> Option<PathBuf> {
        MountTable::parse(CONTAINER).translate(Path::new(path), &MountTable::parse(node))
    }

    #[test]
    fn a_containers_volume_is_found_on_its_disk() {
        let node = "1 0 8:1 / / rw\n2 1 8:2 / /data rw\n";
        let expected = "/data/kubelet/registry/a";
        assert_eq!(on_node(node, "/registration/a"), Some(expected.into()));
    }

    #[test]
    fn a_path_that_another_mount_covers_is_no_way_there() {
        let node = "1 0 8:2 / / rw\n2 1 8:3 / /kubelet rw\n";
        assert_eq!(on_node(node, "/registration/a"), None);
    }

    #[test]
    fn a_path_with_no_volume_is_in_the_root_mount() {
        let table = MountTable::parse(CONTAINER);
        assert!(table.is_in_root_mount(Path::new("/registrations")));
        assert!(!table.is_in_root_mount(Path::new("/registration")));
    }
}
