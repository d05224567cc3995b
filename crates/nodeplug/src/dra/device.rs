//! A device that a DRA driver has prepared for a ResourceClaim.

use nodeplug_wire::proto::dra::v1;

/// A device that a driver has prepared, with the Container Device Interface (CDI) IDs that expose
/// it to a container.
///
/// The strings come from the driver and are not validated. See [`Driver`](super::Driver) for an
/// example.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Device(v1::Device);

impl Device {
    pub(super) fn from_wire(device: &v1::Device) -> Self {
        Self(device.clone())
    }

    /// Creates a device from the values that a driver has returned earlier, for a program that stores
    /// them.
    pub fn new(
        request_names: Vec<String>,
        pool_name: String,
        device_name: String,
        cdi_device_ids: Vec<String>,
        share_id: Option<String>,
    ) -> Self {
        Self(v1::Device {
            request_names,
            pool_name,
            device_name,
            cdi_device_ids,
            share_id,
        })
    }

    /// The names of the ResourceClaim's requests that this device satisfies. An empty list means
    /// all of them.
    pub fn request_names(&self) -> &[String] {
        &self.0.request_names
    }

    /// The name of the device's pool.
    pub fn pool_name(&self) -> &str {
        &self.0.pool_name
    }

    /// The device's name within its pool.
    pub fn device_name(&self) -> &str {
        &self.0.device_name
    }

    /// The IDs of the CDI devices to pass to the container runtime.
    pub fn cdi_device_ids(&self) -> &[String] {
        &self.0.cdi_device_ids
    }

    /// The ID of this share of the device, if the device is shared.
    pub fn share_id(&self) -> Option<&str> {
        self.0.share_id.as_deref()
    }
}
