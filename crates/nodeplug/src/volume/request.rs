//! The request types, and their validation.

use std::path::{Component, Path, PathBuf};

use super::error::Error;
use super::options::{DataSource, Options, ReclaimPolicy};
use super::secrets::{SecretRef, SecretUse};
use crate::csi;

/// A volume to create or to import. See [`Manager`](super::Manager) for an example.
#[derive(Debug, Clone)]
#[must_use]
pub struct Definition {
    pub(super) driver: String,
    pub(super) source: Source,
    pub(super) secrets_file: Option<PathBuf>,
    pub(super) creator: Option<String>,
    pub(super) options: Options,
    /// `None` unless the caller has chosen a policy, so that a copy can inherit its source's.
    pub(super) reclaim_policy: Option<ReclaimPolicy>,
    pub(super) copy_of: Option<DataSource>,
    pub(super) host_id: Option<String>,
}

#[derive(Debug, Clone)]
pub(super) enum Source {
    New(csi::NewVolume),
    Existing(csi::Volume),
}

impl Definition {
    /// Defines a volume that `driver` will create. Removing the volume deletes its data, unless its
    /// [`reclaim_policy`](Self::reclaim_policy) is `Retain`.
    pub fn create(driver: impl Into<String>, volume: csi::NewVolume) -> Self {
        Self::with_source(driver.into(), Source::New(volume))
    }

    /// Defines a volume that already exists in `driver`. Removing the volume leaves its data.
    pub fn import(driver: impl Into<String>, volume: csi::Volume) -> Self {
        Self::with_source(driver.into(), Source::Existing(volume))
    }

    fn with_source(driver: String, source: Source) -> Self {
        Self {
            driver,
            source,
            secrets_file: None,
            creator: None,
            options: Options::default(),
            reclaim_policy: None,
            copy_of: None,
            host_id: None,
        }
    }

    /// Sets the file that contains the driver's secrets: a map in YAML or JSON, or a Kubernetes
    /// Secret.
    ///
    /// Only the path is recorded. The file is read for each call that takes secrets, so it must
    /// exist until the volume is removed.
    pub fn secrets_file(mut self, file: impl Into<PathBuf>) -> Self {
        self.secrets_file = Some(file.into());
        self
    }

    /// Records who added the volume, for programs that share one manager. See
    /// [`Manager::remove_if_created_by`](super::Manager::remove_if_created_by). Adding the volume
    /// again without a creator clears the recorded creator.
    pub fn creator(mut self, name: impl Into<String>) -> Self {
        self.creator = Some(name.into());
        self
    }

    /// Names the Secret for one kind of call. It is read from the manager's
    /// [`SecretStore`](super::SecretStore), unless the volume has a secrets file.
    pub fn secret(mut self, used_for: SecretUse, secret: SecretRef) -> Self {
        self.options.secrets.insert(used_for, secret);
        self
    }

    /// Records the name of the class that the settings come from.
    pub fn class(mut self, name: impl Into<String>) -> Self {
        self.options.class = Some(name.into());
        self
    }

    /// Sets what happens to the data when the volume is removed. The default is `Delete`. Adding
    /// the volume again can change the policy to `Retain`, but never back to `Delete`.
    pub fn reclaim_policy(mut self, policy: ReclaimPolicy) -> Self {
        self.reclaim_policy = Some(policy);
        self
    }

    /// Makes this user the owner of the volume's top directory, each time the volume is mounted
    /// for writing.
    pub fn uid(mut self, uid: u32) -> Self {
        self.options.ownership.uid = Some(uid);
        self
    }

    /// Like [`uid`](Self::uid), for the directory's group.
    pub fn gid(mut self, gid: u32) -> Self {
        self.options.ownership.gid = Some(gid);
        self
    }

    /// Like [`uid`](Self::uid), for the directory's permission bits, such as `0o770`.
    pub fn mode(mut self, mode: u32) -> Self {
        self.options.ownership.mode = Some(mode);
        self
    }

    /// Makes the new volume start with a copy of the data in a snapshot or in another volume.
    ///
    /// The volume inherits each setting that this definition leaves open, including the driver if
    /// its name is empty. If the definition has another [`class`](Self::class) than the source, the
    /// volume inherits only the size, the file system type and the ownership.
    pub fn copy_of(mut self, source: DataSource) -> Self {
        self.copy_of = Some(source);
        self
    }

    /// Derives the name for `CreateVolume` from `host_id` and the volume's name, instead of adding
    /// random digits. A host that has lost its records then gets the same volume again.
    ///
    /// Two hosts with the same ID share their volumes, so use a different ID on each host. A
    /// [copy](Self::copy_of) always gets random digits, so that it cannot overwrite an earlier volume.
    pub fn host_id(mut self, host_id: impl Into<String>) -> Self {
        self.host_id = Some(host_id.into());
        self
    }

    /// Records a digest of the options that a user wrote for a [copy](Self::copy_of), for a caller
    /// that removes and recreates a volume whenever those options change, as Compose does.
    ///
    /// Adding a copy under the name of a retained volume normally fails, because nothing would be
    /// copied. If the source is the same and these options have changed, the volume is reused.
    pub fn user_options(mut self, options: &str) -> Self {
        self.options.request_digest = Some(super::layout::sha256(options));
        self
    }
}

/// How to remove a volume. See [`Manager::remove_with`](super::Manager::remove_with).
///
/// ```
/// // Drop the host's record, and leave the data on the storage system.
/// let request = nodeplug::volume::RemoveRequest::new().keep_data();
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct RemoveRequest {
    pub(super) is_forced: bool,
    pub(super) creator: Option<String>,
    pub(super) owner_to_unmount: Option<String>,
    pub(super) data: DataAction,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum DataAction {
    #[default]
    FollowPolicy,
    Keep,
    Delete,
}

impl RemoveRequest {
    /// Requests a removal that follows the volume's reclaim policy.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets whether to override the checks, as [`force_remove`](super::Manager::force_remove) does.
    pub fn force(mut self, is_forced: bool) -> Self {
        self.is_forced = is_forced;
        self
    }

    /// Removes the volume only if it has this [`creator`](Definition::creator).
    pub fn if_created_by(mut self, creator: impl Into<String>) -> Self {
        self.creator = Some(creator.into());
        self
    }

    /// First unmounts this owner's mount, even if it still has [users](User), provided that no
    /// process has the volume mounted. This is for an owner whose users may crash without
    /// unmounting.
    pub fn unmount_if_idle(mut self, owner: impl Into<String>) -> Self {
        self.owner_to_unmount = Some(owner.into());
        self
    }

    /// Drops only the record, whatever the reclaim policy is.
    pub fn keep_data(mut self) -> Self {
        self.data = DataAction::Keep;
        self
    }

    /// Deletes the data even if the reclaim policy is `Retain`.
    pub fn delete_data(mut self) -> Self {
        self.data = DataAction::Delete;
        self
    }
}

/// What the removal of a volume has done.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Removal {
    /// The driver has deleted the volume and its data.
    Deleted,
    /// The volume has become [retained](super::State::Retained).
    Retained,
    /// Only the record has been deleted.
    Forgotten,
}

/// The owner and the target of a mount. See [`Manager`](super::Manager) for an example.
#[derive(Debug, Clone)]
#[must_use]
pub struct MountRequest {
    pub(super) owner: String,
    pub(super) target: Option<PathBuf>,
    pub(super) is_read_only: bool,
    pub(super) user: Option<User>,
}

/// One of several users that share an owner's mount. For example, a container engine is an owner,
/// and each of its containers is a user.
///
/// ```
/// use nodeplug::volume::{MountRequest, User};
///
/// let request = MountRequest::new("engine").for_user(User::counted("container-1"));
/// ```
#[derive(Debug, Clone)]
pub struct User {
    pub(super) id: String,
    pub(super) is_counted: bool,
}

impl User {
    /// Returns a user that has to unmount as many times as it has mounted.
    pub fn counted(id: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            is_counted: true,
        }
    }

    /// Returns a user that has to unmount only once, however many times it has mounted.
    pub fn uncounted(id: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            is_counted: false,
        }
    }
}

impl MountRequest {
    /// Requests a mount for `owner`, which is a name of your choice. By default, the volume is
    /// mounted at a path under the host's root directory.
    pub fn new(owner: impl Into<String>) -> Self {
        Self {
            owner: owner.into(),
            target: None,
            is_read_only: false,
            user: None,
        }
    }

    /// Mounts the volume at this absolute path. The path must not exist or must be an empty
    /// directory, because some drivers delete everything in a target when they unpublish it.
    pub fn target(mut self, path: impl Into<PathBuf>) -> Self {
        self.target = Some(path.into());
        self
    }

    /// Sets whether the mount is read-only.
    pub fn read_only(mut self, is_read_only: bool) -> Self {
        self.is_read_only = is_read_only;
        self
    }

    /// Adds a user to the mount. The mount then lasts until its last user has been removed with
    /// [`unmount_for_user`](super::Manager::unmount_for_user). A reboot removes every user.
    pub fn for_user(mut self, user: User) -> Self {
        self.user = Some(user);
        self
    }
}

/// The maximum length of an owner, a creator, a user ID or a handle. All of them are stored in the
/// volume's record.
const MAX_TEXT_BYTES: usize = 1024;

pub(super) fn check_text_length(what: &str, text: &str) -> Result<(), Error> {
    if text.is_empty() || text.len() > MAX_TEXT_BYTES {
        return Err(Error::invalid(format!(
            "the {what} must be 1 to {MAX_TEXT_BYTES} bytes long"
        )));
    }
    Ok(())
}

/// Validates a path, and normalizes it so that two paths can be compared.
pub(super) fn validate_and_normalize_path(what: &str, path: &Path) -> Result<PathBuf, Error> {
    let has_parent_dir = path.components().any(|part| part == Component::ParentDir);
    if !path.is_absolute()
        || has_parent_dir
        || path.to_str().is_none()
        || path.file_name().is_none()
    {
        return Err(Error::invalid(format!(
            "the {what} {path:?} must be an absolute path in UTF-8, with no .. in it"
        )));
    }
    Ok(path.components().collect())
}
