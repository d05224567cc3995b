//! A Secret.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::meta::null_as_default;

/// A Secret. It implements neither `Debug` nor `Serialize`, so that it cannot be logged or saved by
/// accident.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Secret {
    /// The Secret's `type`, such as `Opaque`.
    #[serde(rename = "type")]
    pub kind: String,
    /// The values, encoded in base64.
    #[serde(deserialize_with = "null_as_default")]
    pub data: BTreeMap<String, String>,
}
