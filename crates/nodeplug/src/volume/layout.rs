//! Where a volume's record and its mounts are. No name or owner can lead outside the root.

use std::path::{Path, PathBuf};

use nodeplug_wire::disk;
use sha2::{Digest, Sha256};

use super::error::Error;
use super::places;

/// What CSI allows for a name.
const MAX_NAME: usize = 128;
/// How much of an owner's name is kept in that of its directory.
const MAX_PLAIN_OWNER: usize = 64;
const TARGET_LINKS: &str = "target-links";
/// The directories in the root that a host reads or clears.
const RESERVED: [&str; 7] = [
    "volumes",
    TARGET_LINKS,
    "pod-records",
    "plugins_registry",
    "plugins/kubernetes.io",
    "device-plugins",
    "volumeplugins",
];

#[derive(Debug, Clone)]
pub(super) struct Layout {
    root: PathBuf,
    /// These two have no symlink in them.
    resolved_root: PathBuf,
    resolved_own_targets: PathBuf,
}

impl Layout {
    /// This blocks on the disk.
    pub(super) fn new(root: &Path) -> Self {
        // This fails only for an empty path, or with no working directory.
        let root = std::path::absolute(root).unwrap_or_else(|_| root.to_owned());
        let resolve = |dir: &Path| match disk::resolve_parents(&dir.join("file")) {
            Ok(file) => places::parent_of(&file).to_owned(),
            Err(_) => dir.to_owned(),
        };
        Self {
            resolved_root: resolve(&root),
            resolved_own_targets: resolve(&root.join("mounts")),
            root,
        }
    }

    pub(super) fn records(&self) -> PathBuf {
        self.root.join("volumes")
    }

    /// The kubelet's path, so that a driver's container needs no other mount than in a pod.
    pub(super) fn staging(&self, driver: &str, handle: &str) -> PathBuf {
        let drivers = self.root.join("plugins/kubernetes.io/csi");
        drivers
            .join(driver)
            .join(sha256(handle))
            .join("globalmount")
    }

    /// The target of an owner who has chosen none.
    pub(super) fn target(&self, volume: &str, owner: &str) -> PathBuf {
        self.targets_of(volume).join(directory_of(owner))
    }

    pub(super) fn targets_of(&self, volume: &str) -> PathBuf {
        self.own_targets().join(volume)
    }

    /// The symlink to a target that the owner has chosen. `None` for a target in the usual place.
    pub(super) fn link_to(&self, target: &Path, volume: &str, owner: &str) -> Option<PathBuf> {
        let is_chosen = places::parent_of(target) != self.targets_of(volume);
        is_chosen.then(|| self.links_of(volume).join(directory_of(owner)))
    }

    pub(super) fn links_of(&self, volume: &str) -> PathBuf {
        self.root.join(TARGET_LINKS).join(volume)
    }

    /// Resolves the symlinks among a target's parents, such as `/var/run`.
    pub(super) async fn resolve(&self, target: &Path) -> Result<PathBuf, Error> {
        match target.strip_prefix(self.own_targets()) {
            Ok(rest) if rest.components().count() == 2 => Ok(self.resolved_own_targets.join(rest)),
            _ => places::resolve_parents(target).await,
        }
    }

    /// The host's own directory that a target would lie in, or would hide.
    pub(super) fn reserved_dir_around(&self, target: &Path) -> Option<PathBuf> {
        let in_both_roots = |name| [self.root.join(name), self.resolved_root.join(name)];
        let mut dirs = RESERVED.iter().flat_map(in_both_roots);
        dirs.find(|dir| target.starts_with(dir) || dir.starts_with(target))
    }

    pub(super) fn own_targets(&self) -> PathBuf {
        self.root.join("mounts")
    }
}

/// Docker's rule, under which a name is also a file's name.
pub(super) fn is_valid_name(name: &str) -> bool {
    name.len() <= MAX_NAME
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(is_plain)
}

fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_.-".contains(c)
}

/// No plain name has a `+`, so two owners never get one directory.
fn directory_of(owner: &str) -> String {
    if is_valid_name(owner) && owner.len() <= MAX_PLAIN_OWNER {
        return owner.to_owned();
    }
    let start = owner.chars().take(MAX_PLAIN_OWNER);
    let start = start.map(|c| if c.is_ascii_alphanumeric() { c } else { '_' });
    format!("{}+{}", String::from_iter(start), &sha256(owner)[..16])
}

/// In hexadecimal.
pub(super) fn sha256(text: &str) -> String {
    format!("{:x}", Sha256::digest(text))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_owner_gets_a_directory_of_its_own_inside_the_volumes() {
        let long = "é".repeat(500);
        let owners = [
            "web", "..", ".", "../../x", "/etc", "a/b", "a_b", "a\0b", &long,
        ];
        let layout = Layout::new("/r".as_ref());

        let targets = BTreeSet::from(owners.map(|owner| layout.target("v", owner)));

        assert_eq!(targets.len(), owners.len());
        for target in targets {
            assert_eq!(target.parent(), Some("/r/mounts/v".as_ref()));
            assert!(target.file_name().is_some_and(|name| name.len() < 100));
        }
    }

    #[test]
    fn a_name_that_is_no_plain_file_name_is_invalid() {
        for name in ["", ".", "..", "a/b", "-a", "a b", &"a".repeat(129)] {
            assert!(!is_valid_name(name), "{name}");
        }
        assert!(is_valid_name("My_data-1.0"));
    }
}
