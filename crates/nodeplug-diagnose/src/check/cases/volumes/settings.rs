//! What the author says of the volume to try.

use nodeplug::csi::{Access, NewVolume, Secrets, Volume};

/// Asks for the cases that make and mount a real volume. See [`Check::volumes`].
///
/// [`Check::volumes`]: crate::check::Check::volumes
///
/// ```
/// use nodeplug_diagnose::check::Volumes;
///
/// let made = Volumes::new().parameter("server", "nfs.example.com").size(1 << 30);
/// let given = Volumes::new().handle("disk-7").attribute("pool", "fast");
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

/// Every PersistentVolumeClaim names a size.
const DEFAULT_SIZE: u64 = 1 << 30;

impl Volumes {
    /// Has the driver make a file system, and delete it in the end.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a parameter for `CreateVolume`, as a StorageClass has them.
    pub fn parameter(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.parameters.push((key.into(), value.into()));
        self
    }

    /// How many bytes to ask for. The default is 1 GiB.
    pub fn size(mut self, bytes: u64) -> Self {
        self.size = Some(bytes);
        self
    }

    /// Uses a volume that exists. One file is written to it and removed again, and the volume is
    /// neither expanded nor deleted.
    ///
    /// With a driver that attaches or stages volumes, this also needs
    /// [`assume_unused`](Self::assume_unused).
    pub fn handle(mut self, handle: impl Into<String>) -> Self {
        self.handle = Some(handle.into());
        self
    }

    /// Confirms that no pod and no node uses the volume that [`handle`](Self::handle) names. The
    /// check unstages and detaches it in the end, which would take it away from any other user.
    pub fn assume_unused(mut self, is_unused: bool) -> Self {
        self.is_assumed_unused = is_unused;
        self
    }

    /// Adds an attribute of the volume that [`handle`](Self::handle) names.
    pub fn attribute(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.attributes.push((key.into(), value.into()));
        self
    }

    /// The type of its file system. By default the driver chooses.
    pub fn fs_type(mut self, name: impl Into<String>) -> Self {
        self.fs_type = name.into();
        self
    }

    /// Adds an option for its mount.
    pub fn mount_flag(mut self, flag: impl Into<String>) -> Self {
        self.mount_flags.push(flag.into());
        self
    }

    /// The secrets for each call that takes any. They reach no report.
    pub fn secrets(mut self, secrets: Secrets) -> Self {
        self.secrets = secrets;
        self
    }

    pub(super) fn bytes(&self) -> u64 {
        self.size.unwrap_or(DEFAULT_SIZE)
    }

    fn access(&self) -> Access {
        let access = Access::file_system().fs_type(&self.fs_type);
        access.mount_flags(&self.mount_flags)
    }

    pub(super) fn new_volume(&self) -> NewVolume {
        let mut volume = NewVolume::new().size(self.bytes()).access(self.access());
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
