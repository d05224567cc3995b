//! What a caller asks for.

use std::collections::BTreeMap;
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
    /// One that this driver is to make. Removing it deletes its data.
    pub fn create(driver: impl Into<String>, volume: csi::NewVolume) -> Self {
        Self::of(driver.into(), Source::New(volume))
    }

    /// One that this driver has already. Removing it only forgets it.
    pub fn import(driver: impl Into<String>, volume: csi::Volume) -> Self {
        Self::of(driver.into(), Source::Existing(volume))
    }

    fn of(driver: String, source: Source) -> Self {
        Self {
            driver,
            source,
            secrets_file: None,
            creator: None,
        }
    }

    /// The file that has the driver's secrets: a map in YAML or JSON, or a Kubernetes Secret.
    ///
    /// Only its path is recorded. It is read for each call that takes secrets, so it has to stay
    /// until the volume is removed.
    pub fn secrets_file(mut self, file: impl Into<PathBuf>) -> Self {
        self.secrets_file = Some(file.into());
        self
    }

    /// Records who has added it, where several programs share one manager. See
    /// [`Manager::remove_if_created_by`](super::Manager::remove_if_created_by). Adding the volume again with no
    /// creator erases the name.
    pub fn creator(mut self, name: impl Into<String>) -> Self {
        self.creator = Some(name.into());
        self
    }
}

/// Who is to have a volume, and where. See [`Manager`](super::Manager) for an example.
#[derive(Debug, Clone)]
#[must_use]
pub struct MountRequest {
    pub(super) owner: String,
    pub(super) target: Option<PathBuf>,
    pub(super) is_read_only: bool,
    pub(super) user: Option<User>,
}

/// One of several that share an owner's mount, as the containers of an engine do.
#[derive(Debug, Clone)]
pub struct User {
    /// What the engine calls it.
    pub id: String,
    /// Whether it has to unmount as often as it has mounted.
    pub counts_each: bool,
}

impl MountRequest {
    /// For `owner`, a name of your choice, at a target under the root.
    pub fn new(owner: impl Into<String>) -> Self {
        Self {
            owner: owner.into(),
            target: None,
            is_read_only: false,
            user: None,
        }
    }

    /// At this absolute path. Nothing but an empty directory may be there, since some drivers
    /// delete all that is in a target when they unpublish it.
    pub fn target(mut self, path: impl Into<PathBuf>) -> Self {
        self.target = Some(path.into());
        self
    }

    /// Whether the owner can only read it.
    pub fn read_only(mut self, is_read_only: bool) -> Self {
        self.is_read_only = is_read_only;
        self
    }

    /// The mount then lasts until its last user has unmounted.
    #[doc(hidden)]
    pub fn for_user(mut self, user: User) -> Self {
        self.user = Some(user);
        self
    }
}

/// All that the calls for one pod's volume need. It has no `Debug`, since it may have tokens.
#[doc(hidden)]
pub struct Publication {
    /// The same for each pod that has this handle of this driver.
    pub name: String,
    pub owner: String,
    pub driver: String,
    pub volume: csi::Volume,
    pub target: PathBuf,
    pub is_read_only: bool,
    /// Where to stage it, if the driver stages. An inline volume is never staged.
    pub staging: Option<PathBuf>,
    /// What the driver's controller has said of the attachment.
    pub publish_context: BTreeMap<String, String>,
    /// What `NodePublishVolume` gets beside the volume's attributes.
    pub pod_context: BTreeMap<String, String>,
    pub stage_secrets: csi::Secrets,
    pub publish_secrets: csi::Secrets,
    /// The content of `vol_data.json` beside the target. A block volume gets no such file.
    pub description: BTreeMap<String, String>,
}

/// For an owner, a user and a handle. The record has each of them.
const MAX_TEXT: usize = 1024;

pub(super) fn check_text(what: &str, text: &str) -> Result<(), Error> {
    if text.is_empty() || text.len() > MAX_TEXT {
        return Err(Error::invalid(format!(
            "the {what} must have 1 to {MAX_TEXT} bytes"
        )));
    }
    Ok(())
}

/// Gives the path in one spelling, so that two can be compared.
pub(super) fn checked_path(what: &str, path: &Path) -> Result<PathBuf, Error> {
    let goes_up = path.components().any(|part| part == Component::ParentDir);
    if !path.is_absolute() || goes_up || path.to_str().is_none() || path.file_name().is_none() {
        return Err(Error::invalid(format!(
            "the {what} {path:?} must be an absolute path in UTF-8, with no .. in it"
        )));
    }
    Ok(path.components().collect())
}
