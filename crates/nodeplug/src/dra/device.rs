//! A device that a DRA driver has prepared for a claim.

use nodeplug_wire::proto::dra::v1;

/// A device that a driver has prepared, and how to give it to a container.
///
/// Its strings are the driver's, and unchecked. See [`Driver`](super::Driver) for an example.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Device(v1::Device);

impl Device {
    pub(super) fn from_wire(device: &v1::Device) -> Self {
        Self(device.clone())
    }

    /// The claim's requests that it serves. An empty list means all of them.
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
