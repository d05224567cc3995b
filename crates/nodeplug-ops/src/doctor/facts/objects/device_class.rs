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
#[serde(default, rename_all = "camelCase")]
struct Spec {
    extended_resource_name: Option<String>,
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
    /// Whether DRA serves requests for this extended resource with the class's devices.
    pub(crate) fn serves_resource(&self, resource: &str) -> bool {
        self.spec.extended_resource_name.as_deref() == Some(resource)
            || resource.strip_prefix("deviceclass.resource.kubernetes.io/")
                == Some(&self.metadata.name)
    }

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
