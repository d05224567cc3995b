use std::collections::BTreeMap;

use nodeplug_wire::proto::dra::v1;
use nodeplug_wire::text::printable;

/// Names a ResourceClaim. The driver reads the claim itself.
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

    pub(super) fn to_wire(&self) -> v1::Claim {
        v1::Claim {
            namespace: self.namespace.clone(),
            uid: self.uid.clone(),
            name: self.name.clone(),
        }
    }

    pub(super) fn pick<'a, T>(
        &self,
        replies: &'a BTreeMap<String, T>,
        error: fn(&T) -> &String,
    ) -> Result<&'a T, ClaimError> {
        match replies.get(&self.uid) {
            Some(reply) if error(reply).is_empty() => Ok(reply),
            Some(reply) => Err(ClaimError(printable(error(reply)))),
            None => Err(ClaimError(
                "the driver's reply has no entry for this claim".into(),
            )),
        }
    }
}

/// The driver's reason for failing one claim.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ClaimError(String);

/// A device that a driver has prepared. Its strings are unchecked.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Device(v1::Device);

impl Device {
    pub(super) fn from_wire(device: &v1::Device) -> Self {
        Self(device.clone())
    }

    /// The claim's requests that it serves. None means all of them.
    pub fn request_names(&self) -> &[String] {
        &self.0.request_names
    }

    /// Its pool.
    pub fn pool_name(&self) -> &str {
        &self.0.pool_name
    }

    /// Its name in the pool.
    pub fn device_name(&self) -> &str {
        &self.0.device_name
    }

    /// The CDI devices to give the container.
    pub fn cdi_device_ids(&self) -> &[String] {
        &self.0.cdi_device_ids
    }

    /// Which share of it this is, if it is shared.
    pub fn share_id(&self) -> Option<&str> {
        self.0.share_id.as_deref()
    }
}
