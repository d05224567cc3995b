//! Searches mount tables for mounts of a volume's files that somebody else has created.
//!
//! Three kinds of mount show the same files without being users of the volume: propagated copies of
//! the volume's own mounts, the mount from which the driver bind-mounts the volume (its source
//! mount), and another volume on the same network share.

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
    /// A container engine has reported that containers use the mount, so every mount that could
    /// belong to one of those containers counts as a user.
    ReportedContainers,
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
    /// The directories that are hidden by any mount of the subject's files. Another mount over one
    /// of these directories is a propagated copy.
    covered_dirs: HashSet<Location>,
    /// The directories that the subject's own mounts are mounted over.
    covered_by_subject: HashSet<Location>,
    /// Whether another mount of the same files is older than the subject, or belongs to another
    /// owner or volume. A container can then have the same files without using the subject.
    is_shared: bool,
    /// The mount point of a bind mount that somebody has created from the subject.
    bind_mount: Option<PathBuf>,
    /// Whether a mount of the same files was ignored because its age is unknown. It may be the
    /// driver's source mount, or a user's bind mount.
    pub(super) is_inconclusive: bool,
    /// The mount point of an overlay mount that is built from a directory in the subject.
    overlay: Option<PathBuf>,
}

impl Search {
    pub(super) fn new(
        table: &MountTable,
        subject: &Subject<'_>,
        belongs_to_any_volume: impl Fn(&Path) -> bool,
    ) -> Self {
        let (mounts, path) = (table.entries(), &subject.path);
        let is_subject = |mount: &MountEntry| mount.point.starts_with(path);
        let subject_mounts: Vec<&MountEntry> =
            mounts.iter().filter(|mount| is_subject(mount)).collect();
        let mut search = Self {
            mount_points: subject_mounts
                .iter()
                .map(|mount| mount.point.clone())
                .collect(),
            sources: subject_mounts
                .iter()
                .filter_map(|mount| mount.locate(&mount.point))
                .collect(),
            covered_dirs: HashSet::new(),
            covered_by_subject: subject_mounts
                .iter()
                .filter_map(|mount| table.covered_location(mount))
                .collect(),
            is_shared: false,
            bind_mount: None,
            is_inconclusive: false,
            overlay: mounts
                .iter()
                .filter(|mount| mount.overlay_dirs().iter().any(|dir| dir.starts_with(path)))
                .find(|mount| !is_subject(mount) && !belongs_to_any_volume(&mount.point))
                .map(|mount| mount.point.clone()),
        };
        if subject_mounts.is_empty() {
            search.sources.extend(
                table
                    .mount_containing(path)
                    .and_then(|mount| mount.locate(path)),
            );
        }

        let is_staging = |mount: &MountEntry| {
            subject
                .staging
                .iter()
                .any(|dir| mount.point.starts_with(dir))
        };
        let same_file_mounts: Vec<(usize, &MountEntry, Option<Location>)> = mounts
            .iter()
            .enumerate()
            .filter(|(_, mount)| search.shows_subject_files(mount))
            .map(|(index, mount)| (index, mount, table.covered_location(mount)))
            .collect();
        let dirs_covered_by =
            |predicate: &dyn Fn(&MountEntry) -> bool| -> HashSet<&Option<Location>> {
                let matching = same_file_mounts
                    .iter()
                    .filter(|(_, mount, _)| predicate(mount));
                matching.map(|(_, _, covered)| covered).collect()
            };
        let subject_dirs = dirs_covered_by(&|mount| is_subject(mount) || is_staging(mount));
        let owner_dirs = dirs_covered_by(&|mount| subject.targets.contains(&mount.point));
        let volume_dirs = dirs_covered_by(&|mount| belongs_to_any_volume(&mount.point));
        let has_other_volume = volume_dirs
            .iter()
            .any(|covered| !subject_dirs.contains(covered) && !owner_dirs.contains(covered));

        let first_subject_mount = mounts
            .iter()
            .enumerate()
            .find(|(_, mount)| is_subject(mount));
        // A mount that is older than a target can still be a bind mount of an earlier owner's
        // target. The search before the unstage finds that bind mount, but only while the staging
        // mount exists. If the staging mount is missing, an older mount therefore counts as a user
        // too.
        let has_lost_staging = subject.staging_was_mounted && !mounts.iter().any(is_staging);
        let first_subject_mount = first_subject_mount.filter(|_| !has_lost_staging);
        let has_unknown_age = |mount: &MountEntry| {
            let unordered = subject.unordered_mounts;
            first_subject_mount.is_some_and(|(_, first)| {
                unordered.contains(&first.id) && unordered.contains(&mount.id)
            })
        };
        let is_older =
            |index: usize| first_subject_mount.is_some_and(|(first_index, _)| index < first_index);
        for (index, mount, covered) in &same_file_mounts {
            search.covered_dirs.extend(covered.clone());
            if subject_dirs.contains(covered) {
                continue;
            }
            if has_other_volume || owner_dirs.contains(covered) {
                search.is_shared = true;
            } else if has_unknown_age(mount) {
                (search.is_shared, search.is_inconclusive) = (true, true);
            } else if is_older(*index) {
                search.is_shared = true;
            } else {
                search.bind_mount = Some(mount.point.clone());
            }
        }
        search
    }

    fn shows_subject_files(&self, mount: &MountEntry) -> bool {
        let mut sources = self.sources.iter();
        sources.any(|source| mount.device == source.device && mount.root.starts_with(&source.path))
    }

    /// Describes the first mount that uses the volume. `find_open_file` takes a process ID and a
    /// path, and returns a process in the same namespace that has a file open below that path.
    pub(super) fn describe_first_user<Tables: Iterator<Item = (u32, MountTable)>>(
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
        if let Some(point) = &self.overlay {
            let point = point.display();
            return Ok(Some(format!("the overlay mount at {point} is built on it")));
        }
        if scope == Scope::OwnNamespace {
            return Ok(None);
        }
        Ok(other_namespaces()?.find_map(|(pid, table)| {
            if (scope == Scope::ReportedContainers
                || (scope == Scope::AllNamespaces && !self.is_shared))
                && let Some(mount) = self.find_user_mount(&table, scope)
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

    /// Returns the copies of the subject in `table` that have private mount propagation. A
    /// container that mounts a parent directory gets one of these copies. Most containers never
    /// access it, and the kernel allows the original to be unmounted even if they do.
    fn private_copies_in<'a>(
        &'a self,
        table: &'a MountTable,
    ) -> impl Iterator<Item = &'a MountEntry> {
        table.entries().iter().filter(|mount| {
            mount.is_private
                && self.shows_subject_files(mount)
                && table
                    .covered_location(mount)
                    .is_some_and(|covered| self.covered_by_subject.contains(&covered))
        })
    }

    fn find_user_mount<'a>(&self, table: &'a MountTable, scope: Scope) -> Option<&'a MountEntry> {
        let is_copy = |mount: &MountEntry| {
            table
                .covered_location(mount)
                .is_some_and(|covered| self.covered_dirs.contains(&covered))
        };
        let mounts = table.entries().iter();
        let mut same_file_mounts: Vec<&MountEntry> = mounts
            .filter(|mount| self.shows_subject_files(mount))
            .collect();
        // In the driver's container, a mount that is older than the propagated copies is the
        // driver's source mount.
        if scope == Scope::AllNamespaces
            && let Some(first_copy) = same_file_mounts.iter().position(|mount| is_copy(mount))
        {
            same_file_mounts.drain(..first_copy);
        }
        same_file_mounts.into_iter().find(|mount| !is_copy(mount))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOT: &str = "1 0 8:1 / / rw\n";
    const VOLUME: &str = "5 1 0:50 /share /r/staging rw\n6 1 0:50 /share /r/target rw\n";
    const CONTAINER: &str = "20 0 0:90 / / rw\n21 20 0:50 /share/sub /data rw\n";

    fn find_user(host_table: &[&str], other_table: &str, scope: Scope) -> Option<String> {
        let table = MountTable::parse(host_table.concat().as_bytes());
        let subject = Subject {
            path: "/r/target".into(),
            targets: vec!["/r/target".into()],
            staging: Some("/r/staging".into()),
            staging_was_mounted: true,
            unordered_mounts: &HashSet::new(),
        };
        let belongs_to_any_volume = |point: &Path| point.starts_with("/r");
        let others = || Ok([(7, MountTable::parse(other_table.as_bytes()))].into_iter());
        let search = Search::new(&table, &subject, belongs_to_any_volume);
        search
            .describe_first_user(scope, others, |_, _| None)
            .unwrap()
    }

    #[test]
    fn a_bind_mount_of_a_subdirectory_uses_the_volume() {
        let host_table = [ROOT, VOLUME, "7 1 0:50 /share/sub /mnt rw\n"];

        assert_eq!(
            find_user(&host_table, "", Scope::OwnNamespace).unwrap(),
            "it is also mounted at /mnt"
        );
    }

    #[test]
    fn an_overlay_with_a_layer_in_the_volume_uses_the_volume() {
        let overlay = "7 1 0:60 / /mnt rw - overlay none rw,lowerdir=/a:/r/target/b,xino=off\n";

        let found = find_user(&[ROOT, VOLUME, overlay], "", Scope::OpenFiles);

        assert_eq!(found.unwrap(), "the overlay mount at /mnt is built on it");
    }

    #[test]
    fn a_container_uses_the_volume() {
        let found = find_user(&[ROOT, VOLUME], CONTAINER, Scope::AllNamespaces);

        assert_eq!(found.unwrap(), "process 7 has it mounted at /data");
    }

    #[test]
    fn propagated_copies_and_the_drivers_own_source_are_not_users() {
        let second_path = "2 1 8:1 /r /elsewhere rw\n";
        let host_table = [
            ROOT,
            second_path,
            VOLUME,
            "7 2 0:50 /share /elsewhere/target rw\n",
        ];
        let driver_table = "20 0 0:90 / / rw\n21 20 8:1 /r /host rw\n22 20 0:50 /share /tmp/a rw\n\
                      23 21 0:50 /share /host/target rw\n";

        assert_eq!(
            find_user(&host_table, driver_table, Scope::AllNamespaces),
            None
        );
    }

    #[test]
    fn a_container_is_found_when_the_staging_mount_has_a_propagated_copy_inside_the_root() {
        let host_table = [
            ROOT,
            "2 1 8:1 /r /r/again rw\n",
            VOLUME,
            "7 2 0:50 /share /r/again/staging rw\n",
        ];

        assert!(find_user(&host_table, CONTAINER, Scope::AllNamespaces).is_some());
    }

    #[test]
    fn if_the_share_has_other_mounts_a_container_is_a_user_only_if_an_engine_reported_it() {
        let older = [ROOT, "2 1 0:50 /share /mnt rw\n", VOLUME];
        let other_volume = [ROOT, VOLUME, "7 1 0:50 /share /r/other rw\n"];

        for host_table in [older, other_volume] {
            assert_eq!(
                find_user(&host_table, CONTAINER, Scope::AllNamespaces),
                None
            );
            assert!(find_user(&host_table, CONTAINER, Scope::ReportedContainers).is_some());
        }
    }
}
