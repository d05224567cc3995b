//! The objects of Dynamic Resource Allocation, in any version of their API.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::meta::{Metadata, ObjectReference, null_as_default};

/// A ResourceClaim.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ResourceClaim {
    /// The standard metadata.
    pub metadata: Metadata,
    spec: ClaimSpec,
    /// The claim's allocation and its consumers.
    pub status: ResourceClaimStatus,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
struct ClaimSpec {
    devices: DeviceRequests,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
struct DeviceRequests {
    #[serde(deserialize_with = "null_as_default")]
    requests: Vec<DeviceRequest>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DeviceRequest {
    /// v1beta1 has the class in the request itself, and later versions have it in `exactly`.
    device_class_name: String,
    exactly: Option<Box<DeviceRequest>>,
}

/// A ResourceClaim's `status`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ResourceClaimStatus {
    /// Set once the scheduler has allocated devices to the claim.
    pub allocation: Option<Allocation>,
    /// The pods that may use the claim.
    pub reserved_for: Vec<ObjectReference>,
}

/// A ResourceClaim's `status.allocation`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Allocation {
    /// The allocated devices.
    pub devices: AllocatedDevices,
}

/// A ResourceClaim's `status.allocation.devices`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct AllocatedDevices {
    /// One entry for each device.
    #[serde(deserialize_with = "null_as_default")]
    pub results: Vec<AllocatedDevice>,
}

/// A device that is allocated to a ResourceClaim.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct AllocatedDevice {
    /// The name of the device's driver.
    pub driver: String,
    /// The device's name in its pool.
    pub device: String,
}

/// A ResourceSlice, in which a driver publishes its devices.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ResourceSlice {
    /// The standard metadata.
    pub metadata: Metadata,
    /// The slice's driver.
    pub spec: ResourceSliceSpec,
}

/// A ResourceSlice's `spec`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ResourceSliceSpec {
    /// The name of the driver that publishes the slice.
    pub driver: String,
    /// The node that has the devices. It is empty if several nodes can use them.
    pub node_name: String,
}

impl ResourceClaim {
    /// Returns the drivers of the allocated devices, or `None` if the claim is not allocated.
    pub fn allocated_drivers(&self) -> Option<BTreeSet<&str>> {
        let devices = &self.status.allocation.as_ref()?.devices.results;
        Some(
            devices
                .iter()
                .map(|device| device.driver.as_str())
                .collect(),
        )
    }

    /// Returns the DeviceClasses that the claim requires. A request that lists alternatives in
    /// `firstAvailable` requires no particular class.
    pub fn required_device_classes(&self) -> BTreeSet<&str> {
        let mut classes = BTreeSet::new();
        for request in &self.spec.devices.requests {
            let request = request.exactly.as_deref().unwrap_or(request);
            if !request.device_class_name.is_empty() {
                classes.insert(request.device_class_name.as_str());
            }
        }
        classes
    }
}
