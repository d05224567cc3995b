//! The reference to a ResourceClaim that is sent to a driver.

use nodeplug_wire::proto::dra::v1;

/// Identifies a ResourceClaim in a call. The driver reads the full ResourceClaim from the API
/// server.
///
/// See [`Driver`](super::Driver) for an example.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Claim {
    namespace: String,
    name: String,
    uid: String,
}

impl Claim {
    /// Creates a reference to the ResourceClaim with this namespace, name and UID.
    pub fn new(namespace: &str, name: &str, uid: &str) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
            uid: uid.into(),
        }
    }

    /// The ResourceClaim's UID, which is the key of its entry in a driver's response.
    pub(super) fn uid(&self) -> &str {
        &self.uid
    }

    pub(super) fn to_wire(&self) -> v1::Claim {
        v1::Claim {
            namespace: self.namespace.clone(),
            uid: self.uid.clone(),
            name: self.name.clone(),
        }
    }
}
