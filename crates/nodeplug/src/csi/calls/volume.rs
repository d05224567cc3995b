//! A volume that a driver has.

use std::collections::BTreeMap;
use std::fmt;

use super::access::Access;

/// What every call needs to know of a volume. See [`Client`](super::Client) for an example.
#[derive(Clone, PartialEq, Eq)]
#[must_use]
pub struct Volume {
    pub(crate) handle: String,
    pub(crate) attributes: BTreeMap<String, String>,
    pub(crate) access: Access,
    pub(crate) capacity: Option<u64>,
}

impl Volume {
    /// A volume that exists already. `handle` is the driver's ID for it.
    pub fn new(handle: impl Into<String>, access: Access) -> Self {
        Self {
            handle: handle.into(),
            attributes: BTreeMap::new(),
            access,
            capacity: None,
        }
    }

    /// Adds to what CSI calls its context, and a PersistentVolume its `volumeAttributes`.
    pub fn attribute(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.attributes.insert(key.into(), value.into());
        self
    }

    /// The driver's ID for it.
    pub fn handle(&self) -> &str {
        &self.handle
    }

    /// Its context. Keep that with the handle, since the driver needs it in later calls.
    pub fn attributes(&self) -> &BTreeMap<String, String> {
        &self.attributes
    }

    /// Its size in bytes, if the driver has said.
    pub fn capacity(&self) -> Option<u64> {
        self.capacity
    }
}

/// The attributes are left out, since they may hold tokens.
impl fmt::Debug for Volume {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Volume")
            .field("handle", &self.handle)
            .field("access", &self.access)
            .finish_non_exhaustive()
    }
}

/// CSI has signed sizes, in which zero stands for none.
pub(super) fn known_size(bytes: i64) -> Option<u64> {
    u64::try_from(bytes).ok().filter(|&bytes| bytes > 0)
}
