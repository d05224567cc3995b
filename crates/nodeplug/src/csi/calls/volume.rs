//! An existing volume of a driver.

use std::collections::BTreeMap;
use std::fmt;

use nodeplug_wire::proto::csi as proto;

use super::access::Access;

/// The description of a volume that CSI calls need: its handle, its attributes and how it is
/// accessed. See [`Client`](super::Client) for an example.
#[derive(Clone, PartialEq, Eq)]
#[must_use]
pub struct Volume {
    pub(crate) handle: String,
    pub(crate) attributes: BTreeMap<String, String>,
    pub(crate) access: Access,
    pub(crate) capacity: Option<u64>,
}

impl Volume {
    /// Describes an existing volume. `handle` is the driver's ID for the volume.
    pub fn new(handle: impl Into<String>, access: Access) -> Self {
        Self {
            handle: handle.into(),
            attributes: BTreeMap::new(),
            access,
            capacity: None,
        }
    }

    pub(super) fn from_reply(volume: proto::Volume, access: Access) -> Self {
        Self {
            handle: volume.volume_id,
            attributes: volume.volume_context,
            access,
            capacity: known_size(volume.capacity_bytes),
        }
    }

    /// Sets the size in bytes, which is otherwise unknown.
    pub fn with_capacity(mut self, bytes: u64) -> Self {
        self.capacity = Some(bytes);
        self
    }

    /// Adds an attribute. The attributes are named `volume_context` in CSI, and `volumeAttributes`
    /// in a PersistentVolume.
    pub fn attribute(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.attributes.insert(key.into(), value.into());
        self
    }

    /// Returns the driver's ID for the volume.
    pub fn handle(&self) -> &str {
        &self.handle
    }

    /// Returns the volume context. Store it with the handle, because the driver needs it in later
    /// calls.
    pub fn attributes(&self) -> &BTreeMap<String, String> {
        &self.attributes
    }

    /// Returns the size in bytes, if the driver reported it.
    pub fn capacity(&self) -> Option<u64> {
        self.capacity
    }
}

/// Omits the attributes, because they may contain tokens.
impl fmt::Debug for Volume {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Volume")
            .field("handle", &self.handle)
            .field("access", &self.access)
            .finish_non_exhaustive()
    }
}

/// Converts a CSI size, which is signed and uses zero for "unknown".
pub(super) fn known_size(bytes: i64) -> Option<u64> {
    u64::try_from(bytes).ok().filter(|&bytes| bytes > 0)
}
