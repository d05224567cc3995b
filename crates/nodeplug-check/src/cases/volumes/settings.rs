//! The user's settings for the test volume.

use nodeplug::csi::{Access, NewVolume, Secrets, Volume};

/// Settings for the cases that create and mount a real volume. See [`Check::volumes`].
///
/// [`Check::volumes`]: crate::Check::volumes
///
/// ```
/// use nodeplug_check::Volumes;
///
/// let created = Volumes::new().parameter("server", "nfs.example.com").size(1 << 30);
/// let existing = Volumes::new().handle("disk-7").attribute("pool", "fast");
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Volumes {
    parameters: Vec<(String, String)>,
    size: Option<u64>,
    handle: Option<String>,
    pub(super) is_assumed_unused: bool,
    attributes: Vec<(String, String)>,
    fs_type: String,
    mount_flags: Vec<String>,
    pub(super) secrets: Secrets,
}

/// The size to request if the user sets none. A size is always requested, because every
/// PersistentVolumeClaim has one.
const DEFAULT_SIZE: u64 = 1 << 30;

impl Volumes {
    /// Returns the default settings: the driver creates a file system volume, and the check deletes
    /// it at the end.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a `CreateVolume` parameter, like those in a StorageClass.
    pub fn parameter(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.parameters.push((key.into(), value.into()));
        self
    }

    /// Sets the size to request, in bytes. The default is 1 GiB.
    pub fn size(mut self, bytes: u64) -> Self {
        self.size = Some(bytes);
        self
    }

    /// Uses the existing volume that has this handle (its CSI volume ID). The check writes one file
    /// to the volume and later removes that file. The volume is neither expanded nor deleted.
    ///
    /// If the driver attaches or stages volumes, also call [`assume_unused`](Self::assume_unused).
    /// Otherwise the check returns an error.
    pub fn handle(mut self, handle: impl Into<String>) -> Self {
        self.handle = Some(handle.into());
        self
    }

    /// Confirms that no pod or node is using the volume set with [`handle`](Self::handle). The
    /// check unstages and detaches the volume at the end, which would break any other user of it.
    pub fn assume_unused(mut self, is_unused: bool) -> Self {
        self.is_assumed_unused = is_unused;
        self
    }

    /// Adds a volume attribute for the volume set with [`handle`](Self::handle).
    pub fn attribute(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.attributes.push((key.into(), value.into()));
        self
    }

    /// Sets the file system type. By default the driver chooses.
    pub fn fs_type(mut self, name: impl Into<String>) -> Self {
        self.fs_type = name.into();
        self
    }

    /// Adds a mount option.
    pub fn mount_flag(mut self, flag: impl Into<String>) -> Self {
        self.mount_flags.push(flag.into());
        self
    }

    /// Sets the secrets for every call that accepts secrets. They never appear in the report.
    pub fn secrets(mut self, secrets: Secrets) -> Self {
        self.secrets = secrets;
        self
    }

    pub(super) fn requested_bytes(&self) -> u64 {
        self.size.unwrap_or(DEFAULT_SIZE)
    }

    fn access(&self) -> Access {
        let access = Access::file_system().fs_type(&self.fs_type);
        access.mount_flags(&self.mount_flags)
    }

    pub(super) fn new_volume(&self) -> NewVolume {
        let mut volume = NewVolume::new()
            .size(self.requested_bytes())
            .access(self.access());
        for (key, value) in &self.parameters {
            volume = volume.parameter(key, value);
        }
        volume
    }

    pub(super) fn existing_volume(&self) -> Option<Volume> {
        let mut volume = Volume::new(self.handle.as_ref()?, self.access());
        for (key, value) in &self.attributes {
            volume = volume.attribute(key, value);
        }
        Some(volume)
    }
}
