//! A DeviceClass, in any version of the DRA API.

use serde::{Deserialize, Serialize};

use super::Metadata;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct DeviceClass {
    pub(crate) metadata: Metadata,
    spec: Spec,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Spec {
    selectors: Vec<Selector>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Selector {
    cel: Cel,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Cel {
    expression: String,
}

impl DeviceClass {
    /// Returns the driver that the class selects, if a selector has the usual form
    /// `device.driver == "NAME"`.
    pub(crate) fn driver(&self) -> Option<&str> {
        self.spec.selectors.iter().find_map(|selector| {
            let (_, rest) = selector.cel.expression.split_once("device.driver")?;
            let quoted = rest.trim_start().strip_prefix("==")?.trim_start();
            quoted.strip_prefix(['"', '\''])?.split(['"', '\'']).next()
        })
    }
}
