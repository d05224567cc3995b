//! Searches mount tables for mounts of a volume's files that somebody else has created.
//!
//! Three kinds of mount show the same files without being users of the volume: propagated copies of
//! the volume's own mounts, the driver's source mount, and another volume on the same share.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use nodeplug_util::disk::{Location, MountEntry, MountTable};

/// Where to search for other mounts of a volume's files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    /// Only the host's namespace, because the current request has already searched the others.
    OwnNamespace,
    /// Search only for open files. The volume stays staged, so every bind mount keeps working. Only
    /// a container that mounts a parent of the target loses its mount, when the target directory is
    /// removed.
    OpenFiles,
    /// The host's namespace and those of containers. A container's mount is ignored if it could
    /// also have come from another mount of the same share.
    AllNamespaces,
    /// A container engine has reported containers, so every mount that could belong to one of them
    /// counts as a user.
    CountedContainers,
}

/// The mount that is about to be removed, and the other paths of its volume. No path contains a
/// symlink.
pub(super) struct Subject<'a> {
    pub(super) path: PathBuf,
    pub(super) targets: Vec<PathBuf>,
    pub(super) staging: Option<PathBuf>,
    /// Whether the driver has mounted something at the staging path.
    pub(super) staging_was_mounted: bool,
    /// The IDs of the mounts whose position in the host's mount table does not reflect their age.
    pub(super) unordered_mounts: &'a HashSet<u64>,
}

/// The mounts in the host's own namespace that show the same files as the `Subject`, which is the
/// mount that is about to be removed.
pub(super) struct Search {
    /// The subject's own mounts. Some drivers mount inside the staging directory.
    pub(super) mount_points: Vec<PathBuf>,
    /// The files that the subject's mounts show.
    sources: Vec<Location>,
    /// The directories that all these mounts are mounted over. Another mount over one of these
    /// directories is a propagated copy.
    covered: HashSet<Location>,
    /// The directories that the subject's own mounts are mounted over.
    covered_by_subject: HashSet<Location>,
    /// Whether one of the mounts is older than the subject, or belongs to another owner or volume.
    /// A container can then have the same files without using the subject.
    is_shared: bool,
    /// The mount point of a bind mount that somebody has created from the subject.
    bind_mount: Option<PathBuf>,
}

impl Search {
    pub(super) fn new(
        table: &MountTable,
        subject: &Subject<'_>,
        belongs_to_volume: impl Fn(&Path) -> bool,
    ) -> Self {
        let (mounts, path) = (table.entries(), &subject.path);
        let is_subject = |mount: &MountEntry| mount.point.starts_with(path);
        let own: Vec<&MountEntry> = mounts.iter().filter(|mount| is_subject(mount)).collect();
        let mut search = Self {
            mount_points: own.iter().map(|mount| mount.point.clone()).collect(),
            sources: own
                .iter()
                .filter_map(|mount| mount.locate(&mount.point))
                .collect(),
            covered: HashSet::new(),
            covered_by_subject: own
                .iter()
                .filter_map(|mount| table.covered_by(mount))
                .collect(),
            is_shared: false,
            bind_mount: None,
        };
        if own.is_empty() {
            search
                .sources
                .extend(table.containing(path).and_then(|mount| mount.locate(path)));
        }

        let is_staging = |mount: &MountEntry| {
            subject
                .staging
                .iter()
                .any(|dir| mount.point.starts_with(dir))
        };
        let same_files: Vec<(usize, &MountEntry, Option<Location>)> = mounts
            .iter()
            .enumerate()
            .filter(|(_, mount)| search.shows_the_files(mount))
            .map(|(index, mount)| (index, mount, table.covered_by(mount)))
            .collect();
        let covered_by_any =
            |is_wanted: &dyn Fn(&MountEntry) -> bool| -> HashSet<&Option<Location>> {
                let wanted = same_files.iter().filter(|(_, mount, _)| is_wanted(mount));
                wanted.map(|(_, _, covered)| covered).collect()
            };
        let of_subject = covered_by_any(&|mount| is_subject(mount) || is_staging(mount));
        let of_owners = covered_by_any(&|mount| subject.targets.contains(&mount.point));
        let of_volumes = covered_by_any(&|mount| belongs_to_volume(&mount.point));
        let has_other_volume = of_volumes
            .iter()
            .any(|covered| !of_subject.contains(covered) && !of_owners.contains(covered));

        let first = mounts
            .iter()
            .enumerate()
            .find(|(_, mount)| is_subject(mount));
        // A mount that is older than a target can still be a bind mount of an earlier owner's
        // target. The search before the unstage finds those, but only while the staging is mounted.
        // If the staging mount is missing, an older mount therefore counts as a user too.
        let has_lost_staging = subject.staging_was_mounted && !mounts.iter().any(is_staging);
        let first = first.filter(|_| !has_lost_staging);
        let may_be_older = |index: usize, mount: &MountEntry| {
            first.is_some_and(|(first_index, first)| {
                let unordered = subject.unordered_mounts;
                index < first_index
                    || (unordered.contains(&first.id) && unordered.contains(&mount.id))
            })
        };
        for (index, mount, covered) in &same_files {
            search.covered.extend(covered.clone());
            if of_subject.contains(covered) {
                continue;
            }
            if has_other_volume || of_owners.contains(covered) || may_be_older(*index, mount) {
                search.is_shared = true;
            } else {
                search.bind_mount = Some(mount.point.clone());
            }
        }
        search
    }

    fn shows_the_files(&self, mount: &MountEntry) -> bool {
        let mut sources = self.sources.iter();
        sources.any(|source| mount.device == source.device && mount.root.starts_with(&source.path))
    }

    /// Describes the first mount that uses the volume. `find_open_file` takes a process ID and a
    /// path, and returns a process in the same namespace that has a file open below that path.
    pub(super) fn first_user<Tables: Iterator<Item = (u32, MountTable)>>(
        &self,
        scope: Scope,
        other_namespaces: impl FnOnce() -> io::Result<Tables>,
        find_open_file: impl Fn(u32, &Path) -> Option<u32>,
    ) -> io::Result<Option<String>> {
        if let Some(point) = self
            .bind_mount
            .as_ref()
            .filter(|_| scope != Scope::OpenFiles)
        {
            return Ok(Some(format!("it is also mounted at {}", point.display())));
        }
        if scope == Scope::OwnNamespace {
            return Ok(None);
        }
        Ok(other_namespaces()?.find_map(|(pid, table)| {
            if (scope == Scope::CountedContainers
                || (scope == Scope::AllNamespaces && !self.is_shared))
                && let Some(mount) = self.user_in(&table, scope)
            {
                return Some(format!(
                    "process {pid} has it mounted at {}",
                    mount.point.display()
                ));
            }
            self.private_copies_in(&table).find_map(|copy| {
                let pid = find_open_file(pid, &copy.point)?;
                Some(format!(
                    "process {pid} has a file open in {}",
                    copy.point.display()
                ))
            })
        }))
    }

    /// Returns the private copies of the subject in `table`. A container that mounts a parent
    /// directory gets such a copy. Most containers never access it, and the kernel allows the
    /// original to be unmounted even if they do.
    fn private_copies_in<'a>(
        &'a self,
        table: &'a MountTable,
    ) -> impl Iterator<Item = &'a MountEntry> {
        table.entries().iter().filter(|mount| {
            mount.is_private
                && self.shows_the_files(mount)
                && table
                    .covered_by(mount)
                    .is_some_and(|covered| self.covered_by_subject.contains(&covered))
        })
    }

    fn user_in<'a>(&self, table: &'a MountTable, scope: Scope) -> Option<&'a MountEntry> {
        let is_copy = |mount: &MountEntry| {
            table
                .covered_by(mount)
                .is_some_and(|covered| self.covered.contains(&covered))
        };
        let mounts = table.entries().iter();
        let mut same_files: Vec<&MountEntry> =
            mounts.filter(|mount| self.shows_the_files(mount)).collect();
        // In the driver's container, a mount that is older than the copies is the driver's source.
        if scope == Scope::AllNamespaces
            && let Some(first_copy) = same_files.iter().position(|mount| is_copy(mount))
        {
            same_files.drain(..first_copy);
        }
        same_files.into_iter().find(|mount| !is_copy(mount))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOT: &str = "1 0 8:1 / / rw\n";
    const VOLUME: &str = "5 1 0:50 /share /r/staging rw\n6 1 0:50 /share /r/target rw\n";
    const CONTAINER: &str = "20 0 0:90 / / rw\n21 20 0:50 /share/sub /data rw\n";

    fn user(own: &[&str], other: &str, scope: Scope) -> Option<String> {
        let table = MountTable::parse(own.concat().as_bytes());
        let subject = Subject {
            path: "/r/target".into(),
            targets: vec!["/r/target".into()],
            staging: Some("/r/staging".into()),
            staging_was_mounted: true,
            unordered_mounts: &HashSet::new(),
        };
        let belongs_to_volume = |point: &Path| point.starts_with("/r");
        let others = || Ok([(7, MountTable::parse(other.as_bytes()))].into_iter());
        let search = Search::new(&table, &subject, belongs_to_volume);
        search.first_user(scope, others, |_, _| None).unwrap()
    }

    #[test]
    fn a_bind_mount_of_a_subdirectory_uses_the_volume() {
        let own = [ROOT, VOLUME, "7 1 0:50 /share/sub /mnt rw\n"];

        assert_eq!(
            user(&own, "", Scope::OwnNamespace).unwrap(),
            "it is also mounted at /mnt"
        );
    }

    #[test]
    fn a_container_uses_the_volume() {
        let found = user(&[ROOT, VOLUME], CONTAINER, Scope::AllNamespaces);

        assert_eq!(found.unwrap(), "process 7 has it mounted at /data");
    }

    #[test]
    fn propagated_copies_and_the_drivers_own_source_are_not_users() {
        let second_path = "2 1 8:1 /r /elsewhere rw\n";
        let own = [
            ROOT,
            second_path,
            VOLUME,
            "7 2 0:50 /share /elsewhere/target rw\n",
        ];
        let driver = "20 0 0:90 / / rw\n21 20 8:1 /r /host rw\n22 20 0:50 /share /tmp/a rw\n\
                      23 21 0:50 /share /host/target rw\n";

        assert_eq!(user(&own, driver, Scope::AllNamespaces), None);
    }

    #[test]
    fn a_staging_copy_under_a_second_path_to_the_root_does_not_hide_a_user() {
        let own = [
            ROOT,
            "2 1 8:1 /r /r/again rw\n",
            VOLUME,
            "7 2 0:50 /share /r/again/staging rw\n",
        ];

        assert!(user(&own, CONTAINER, Scope::AllNamespaces).is_some());
    }

    #[test]
    fn a_container_on_a_share_that_others_mount_too_counts_only_if_an_engine_has_reported_one() {
        let older = [ROOT, "2 1 0:50 /share /mnt rw\n", VOLUME];
        let other_volume = [ROOT, VOLUME, "7 1 0:50 /share /r/other rw\n"];

        for own in [older, other_volume] {
            assert_eq!(user(&own, CONTAINER, Scope::AllNamespaces), None);
            assert!(user(&own, CONTAINER, Scope::CountedContainers).is_some());
        }
    }
}
