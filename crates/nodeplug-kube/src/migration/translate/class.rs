//! A StorageClass while it is translated. The keys of its parameters match in any case.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::fields::{Fields, Strings};
use super::topology::{BETA, Expression, GA};
use super::{Result, TranslateError, Translated};

pub(super) const CSI_FS_TYPE: &str = "csi.storage.k8s.io/fstype";

#[derive(Debug, Serialize, Deserialize)]
struct Term {
    #[serde(
        rename = "matchLabelExpressions",
        skip_serializing_if = "Option::is_none"
    )]
    expressions: Option<Vec<Expression>>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

pub(super) struct Class {
    object: Value,
    pub(super) parameters: Strings,
    topologies: Vec<Term>,
    pub(super) warnings: Vec<String>,
}

impl Class {
    pub(super) fn read(object: &Value) -> Result<Self> {
        let class = Fields::new(object, "")?;
        let topologies = class.optional("allowedTopologies")?.unwrap_or_default();
        Ok(Self {
            object: object.clone(),
            parameters: class.strings("parameters")?,
            topologies,
            warnings: Vec::new(),
        })
    }

    pub(super) fn take(&mut self, key: &str) -> Option<String> {
        self.parameters
            .extract_if(.., |name, _| name.eq_ignore_ascii_case(key))
            .last()
            .map(|(_, value)| value)
    }

    pub(super) fn rename(&mut self, from: &str, to: &str) {
        if let Some(value) = self.take(from) {
            self.parameters.insert(to.into(), value);
        }
    }

    pub(super) fn expressions(&mut self) -> impl Iterator<Item = &mut Expression> {
        self.topologies
            .iter_mut()
            .flat_map(|term| term.expressions.iter_mut().flatten())
    }

    pub(super) fn rename_zone_keys(&mut self, driver_key: &str) {
        for expression in self
            .expressions()
            .filter(|expression| [GA.zone, BETA.zone].contains(&expression.key.as_str()))
        {
            expression.key = driver_key.into();
        }
    }

    /// Turns the parameter `zone` or `zones` into an allowed topology, or else renames the keys of those there.
    pub(super) fn move_zones(&mut self, driver_key: &str) -> Result<()> {
        let (zone, zones) = (self.take("zone"), self.take("zones"));
        if zone.is_some() && zones.is_some() {
            self.warnings.push(
                "both zone and zones are set; this uses zones, and Kubernetes picks one at random"
                    .into(),
            );
        }
        let values = zones
            .map(|zones| zones.split(',').map(Into::into).collect())
            .or(zone.map(|zone| vec![zone]));
        if values.is_none() {
            self.rename_zone_keys(driver_key);
        } else if self.topologies.is_empty() {
            let expression = Expression {
                key: driver_key.into(),
                values,
                rest: Map::new(),
            };
            self.topologies.push(Term {
                expressions: Some(vec![expression]),
                rest: Map::new(),
            });
        } else {
            return Err(TranslateError::new(
                "allowedTopologies",
                "the parameter zone or zones is set too; keep only one",
            ));
        }
        Ok(())
    }

    pub(super) fn finish(mut self, driver: &str) -> Translated {
        self.object["provisioner"] = driver.into();
        if !self.parameters.is_empty() || !self.object["parameters"].is_null() {
            self.object["parameters"] = json!(self.parameters);
        }
        if !self.topologies.is_empty() {
            self.object["allowedTopologies"] = json!(self.topologies);
        }
        Translated {
            object: self.object,
            warnings: self.warnings,
        }
    }
}
