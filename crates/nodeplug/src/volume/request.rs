//! The request types, and their validation.

use std::path::{Component, Path, PathBuf};

use super::error::Error;
use crate::csi;

/// A volume to create or to import. See [`Manager`](super::Manager) for an example.
#[derive(Debug, Clone)]
#[must_use]
pub struct Definition {
    pub(super) driver: String,
    pub(super) source: Source,
    pub(super) secrets_file: Option<PathBuf>,
    pub(super) creator: Option<String>,
}

#[derive(Debug, Clone)]
pub(super) enum Source {
    New(csi::NewVolume),
    Existing(csi::Volume),
}

impl Definition {
    /// Defines a volume that `driver` will create. Removing the volume deletes its data.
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
