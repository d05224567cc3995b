//! The body of a container engine's request about one volume.

use std::collections::BTreeMap;

use serde::Deserialize;

#[derive(Deserialize)]
pub(super) struct Request {
    #[serde(rename = "Name")]
    pub(super) name: String,
    #[serde(rename = "ID", default)]
    pub(super) id: String,
    #[serde(rename = "Opts")]
    pub(super) options: Option<BTreeMap<String, String>>,
}

/// The error for a malformed request. It omits the parser's message, which could quote a mount
/// flag, and mount flags may contain passwords.
#[derive(Debug, thiserror::Error)]
#[error("the request is not a JSON object with a Name")]
pub(super) struct MalformedRequest;

impl Request {
    /// Parses the body as JSON. The content type is not checked, because each engine sends a
    /// different one.
    pub(super) fn parse(body: &[u8]) -> Result<Self, MalformedRequest> {
        serde_json::from_slice(body).map_err(|_| MalformedRequest)
    }
}
