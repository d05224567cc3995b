//! The requests and responses of the `dra` commands.

use nodeplug::dra;
use serde::{Deserialize, Serialize};

/// The ResourceClaims for one driver. The response is the request with each claim's result filled
/// in.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Claims {
    pub(crate) driver: String,
    pub(crate) claims: Vec<ClaimRow>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct ClaimRow {
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) uid: String,
    /// Empty, except in the response for a claim that was prepared.
    pub(crate) devices: Vec<PreparedDevice>,
    pub(crate) error: Option<String>,
}

/// A [`dra::Device`] as JSON.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PreparedDevice {
    request_names: Vec<String>,
    pub(crate) pool_name: String,
    pub(crate) device_name: String,
    pub(crate) cdi_device_ids: Vec<String>,
    share_id: Option<String>,
}

impl From<&dra::Device> for PreparedDevice {
    fn from(device: &dra::Device) -> Self {
        Self {
            request_names: device.request_names().into(),
            pool_name: device.pool_name().into(),
            device_name: device.device_name().into(),
            cdi_device_ids: device.cdi_device_ids().into(),
            share_id: device.share_id().map(Into::into),
        }
    }
}
