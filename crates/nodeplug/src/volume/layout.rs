//! The paths of a volume's record and mounts. No volume name or owner can escape the root
//! directory.

use std::path::{Path, PathBuf};

use nodeplug_util::disk;
use sha2::{Digest, Sha256};

use super::error::Error;
use super::fs_ops;

/// The CSI spec's limit for the length of a name.
const MAX_NAME_LEN: usize = 128;
/// How many characters of an owner's name are kept in the name of its directory.
const MAX_OWNER_PREFIX_LEN: usize = 64;
/// How many characters of a volume's or a snapshot's name are used in the name for the driver.
///
/// The digits that follow them have to be within the first 24 characters, as they are in
/// Kubernetes' `pvc-UID`. Some drivers truncate names to that length, and return an existing volume
/// if the truncated names match.
const MAX_NAME_IN_REQUEST: usize = 11;
const SNAPSHOTS_DIR: &str = "snapshot-records";
const TARGET_LINKS_DIR: &str = "target-links";
/// The directories under the root that a host reads or cleans up. No target may overlap them.
const RESERVED_DIRS: [&str; 8] = [
    "volumes",
    SNAPSHOTS_DIR,
    TARGET_LINKS_DIR,
    "pod-records",
    "plugins_registry",
    "plugins/kubernetes.io",
    "device-plugins",
    "volumeplugins",
];

#[derive(Debug, Clone)]
pub(super) struct Layout {
    root: PathBuf,
    /// `resolved_root` and `resolved_default_targets` contain no symlinks.
    resolved_root: PathBuf,
    resolved_default_targets: PathBuf,
}

impl Layout {
    /// Resolves the symlinks in the root's path. This blocks on the disk.
    #[expect(clippy::disallowed_methods, reason = "documented as blocking")]
    pub(super) fn new(root: &Path) -> Self {
        // This fails only for an empty path, or if there is no working directory.
        let root = std::path::absolute(root).unwrap_or_else(|_| root.to_owned());
        let resolve = |dir: &Path| match disk::resolve_parents(&dir.join("file")) {
            Ok(file) => fs_ops::parent_or_self(&file).to_owned(),
            Err(_) => dir.to_owned(),
        };
        Self {
            resolved_root: resolve(&root),
            resolved_default_targets: resolve(&root.join("mounts")),
            root,
        }
    }

    pub(super) fn records_dir(&self) -> PathBuf {
        self.root.join("volumes")
    }

    pub(super) fn snapshot_records_dir(&self) -> PathBuf {
        self.root.join(SNAPSHOTS_DIR)
    }

    /// Returns the staging directory. It is the path that the kubelet uses, so a driver's container
    /// needs the same mounts under this host as it does under a kubelet.
    pub(super) fn staging_dir(&self, driver: &str, handle: &str) -> PathBuf {
        let drivers = self.root.join("plugins/kubernetes.io/csi");
        drivers
            .join(driver)
            .join(sha256(handle))
            .join("globalmount")
    }

    /// Returns the default target, for an owner that has not chosen one.
    pub(super) fn default_target(&self, volume: &str, owner: &str) -> PathBuf {
        self.volume_targets_dir(volume).join(owner_dir_name(owner))
    }

    pub(super) fn volume_targets_dir(&self, volume: &str) -> PathBuf {
        self.default_targets_dir().join(volume)
    }

    /// Returns the path of the symlink that points to a target that the owner has chosen, or `None`
    /// for a default target.
    pub(super) fn link_path(&self, target: &Path, volume: &str, owner: &str) -> Option<PathBuf> {
        let is_chosen_by_owner = fs_ops::parent_or_self(target) != self.volume_targets_dir(volume);
        is_chosen_by_owner.then(|| self.volume_links_dir(volume).join(owner_dir_name(owner)))
    }

    pub(super) fn volume_links_dir(&self, volume: &str) -> PathBuf {
        self.root.join(TARGET_LINKS_DIR).join(volume)
    }

    /// Resolves the symlinks among a target's parents, such as `/var/run`.
    pub(super) async fn resolve(&self, target: &Path) -> Result<PathBuf, Error> {
        match target.strip_prefix(self.default_targets_dir()) {
            Ok(rest) if rest.components().count() == 2 => {
                Ok(self.resolved_default_targets.join(rest))
            }
            _ => fs_ops::resolve_parents(target).await,
        }
    }

    /// Returns the reserved directory that would contain the target, or that the target would hide.
    pub(super) fn overlapping_reserved_dir(&self, target: &Path) -> Option<PathBuf> {
        let in_both_roots = |name| [self.root.join(name), self.resolved_root.join(name)];
        let mut dirs = RESERVED_DIRS.iter().flat_map(in_both_roots);
        dirs.find(|dir| target.starts_with(dir) || dir.starts_with(target))
    }

    pub(super) fn is_in_kubelet_layout(&self, path: &Path) -> bool {
        let in_both_roots = |name| [self.root.join(name), self.resolved_root.join(name)];
        ["pods", "plugins/kubernetes.io"]
            .into_iter()
            .flat_map(in_both_roots)
            .any(|dir| path.starts_with(dir))
    }

    pub(super) fn default_targets_dir(&self) -> PathBuf {
        self.root.join("mounts")
    }
}

/// Returns whether `name` follows Docker's rule for volume names. Every such name is also a valid
/// file name.
pub(super) fn is_valid_name(name: &str) -> bool {
    name.len() <= MAX_NAME_LEN
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(is_name_char)
}

/// Returns an error unless `name` is valid. `subject` is "volume" or "snapshot".
pub(super) fn check_name(subject: &str, name: &str) -> Result<(), Error> {
    if is_valid_name(name) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "a {subject} name consists of up to {MAX_NAME_LEN} letters, digits and _.-, and starts with \
         a letter or a digit"
    )))
}

/// Returns the name for `CreateVolume` or `CreateSnapshot`. It ends in 12 digits, which are random
/// unless there is a `host_id`. Without those digits, the driver could return another host's volume
/// of the same name, and this host would later delete it.
///
/// Never change how the digits are derived from a `host_id`: hosts would no longer find their data.
pub(super) fn request_name(name: &str, host_id: Option<&str>) -> String {
    let digits = match host_id {
        Some(host_id) => sha256(&format!("{host_id}/{name}"))[..12].to_owned(),
        None => format!("{:012x}", fastrand::u64(..1 << 48)),
    };
    format!("{}-{digits}", &name[..name.len().min(MAX_NAME_IN_REQUEST)])
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_.-".contains(c)
}

/// Returns the name of an owner's directory. An owner that is too long or is not a valid name is
/// shortened to a prefix, a `+` and a hash. A valid name never contains a `+`, so two owners never
/// share a directory.
fn owner_dir_name(owner: &str) -> String {
    if is_valid_name(owner) && owner.len() <= MAX_OWNER_PREFIX_LEN {
        return owner.to_owned();
    }
    let prefix = owner.chars().take(MAX_OWNER_PREFIX_LEN);
    let prefix = prefix.map(|c| if c.is_ascii_alphanumeric() { c } else { '_' });
    format!("{}+{}", String::from_iter(prefix), &sha256(owner)[..16])
}

/// Returns the SHA-256 hash of `text` in hexadecimal.
pub(super) fn sha256(text: &str) -> String {
    format!("{:x}", Sha256::digest(text))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_owner_gets_its_own_directory_inside_the_volume_directory() {
        let long = "é".repeat(500);
        let owners = [
            "web", "..", ".", "../../x", "/etc", "a/b", "a_b", "a\0b", &long,
        ];
        let layout = Layout::new("/r".as_ref());

        let targets = BTreeSet::from(owners.map(|owner| layout.default_target("v", owner)));

        assert_eq!(targets.len(), owners.len());
        for target in targets {
            assert_eq!(target.parent(), Some("/r/mounts/v".as_ref()));
            assert!(target.file_name().is_some_and(|name| name.len() < 100));
        }
    }

    #[test]
    fn the_name_that_a_host_id_yields_never_changes() {
        assert_eq!(
            request_name("wiki_database", Some("home")),
            "wiki_databa-455f973ed15f"
        );
    }

    #[test]
    fn a_name_that_is_not_a_plain_file_name_is_invalid() {
        for name in ["", ".", "..", "a/b", "-a", "a b", &"a".repeat(129)] {
            assert!(!is_valid_name(name), "{name}");
        }
        assert!(is_valid_name("My_data-1.0"));
    }
}
