//! A ResourceClaim as a driver is told of it, and why the driver failed it.

use nodeplug_wire::proto::dra::v1;
use nodeplug_wire::text::printable;

/// Names a ResourceClaim in a call. The driver reads the claim itself from the API server.
///
/// See [`Driver`](super::Driver) for an example.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Claim {
    namespace: String,
    name: String,
    uid: String,
}

impl Claim {
    /// The claim of this namespace, name and UID.
    pub fn new(namespace: &str, name: &str, uid: &str) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
            uid: uid.into(),
        }
    }

    /// The key of its entry in a driver's reply.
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

/// The driver failed one claim, or left it out of its reply. The message is safe to print.
///
/// See [`Driver`](super::Driver) for an example.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ClaimError(String);

impl ClaimError {
    pub(super) fn from_driver(message: &str) -> Self {
        Self(printable(message))
    }

    pub(super) fn no_entry() -> Self {
        Self("the driver's reply has no entry for this claim".into())
    }
}
