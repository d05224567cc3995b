//! The body of an engine's request about one volume.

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

/// It leaves out the parser's message, which could quote a mount flag.
#[derive(Debug, thiserror::Error)]
#[error("the request is no JSON object with a Name")]
pub(super) struct Malformed;

impl Request {
    /// Each engine names another content type, so none is required.
    pub(super) fn parse(body: &[u8]) -> Result<Self, Malformed> {
        serde_json::from_slice(body).map_err(|_| Malformed)
    }
}
