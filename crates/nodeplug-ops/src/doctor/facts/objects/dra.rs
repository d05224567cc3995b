//! The objects of Dynamic Resource Allocation, in any version of their API.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::Value;

use super::meta::Metadata;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ResourceClaim {
    spec: Value,
    status: Value,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct DeviceClass {
    pub(crate) metadata: Metadata,
    spec: Value,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ResourceSlice {
    pub(crate) spec: SliceSpec,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct SliceSpec {
    pub(crate) driver: String,
}

impl ResourceClaim {
    /// Returns the drivers of the allocated devices, or `None` if the claim is not allocated.
    pub(crate) fn allocated_drivers(&self) -> Option<BTreeSet<&str>> {
        let allocation = self.status.get("allocation")?;
        let results = items(&allocation["devices"]["results"]);
        Some(
            results
                .filter_map(|result| result["driver"].as_str())
                .collect(),
        )
    }

    /// Returns the DeviceClasses that the claim requires. A request with alternatives requires no
    /// particular class.
    pub(crate) fn classes(&self) -> BTreeSet<&str> {
        let mut classes = BTreeSet::new();
        for request in items(&self.spec["devices"]["requests"]) {
            // v1beta1 has these fields in the request itself.
            let request = request.get("exactly").unwrap_or(request);
            classes.extend(request["deviceClassName"].as_str());
        }
        classes
    }
}

impl DeviceClass {
    /// Returns the driver that the class selects, if a selector has the usual form
    /// `device.driver == "NAME"`.
    pub(crate) fn driver(&self) -> Option<&str> {
        items(&self.spec["selectors"]).find_map(|selector| {
            let (_, rest) = selector["cel"]["expression"]
                .as_str()?
                .split_once("device.driver")?;
            let quoted = rest.trim_start().strip_prefix("==")?.trim_start();
            quoted.strip_prefix(['"', '\''])?.split(['"', '\'']).next()
        })
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
