//! Zones and regions, in a PV's labels and node affinity.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::fields::{Fields, Strings};
use super::{Result, TranslateError};

/// Joins the zones of a volume that spans several, in a label.
pub(super) const ZONE_SEPARATOR: &str = "__";

#[derive(Debug, Clone, Copy)]
pub(super) struct Family {
    pub(super) zone: &'static str,
    pub(super) region: &'static str,
}

pub(super) const GA: Family = Family {
    zone: "topology.kubernetes.io/zone",
    region: "topology.kubernetes.io/region",
};
pub(super) const BETA: Family = Family {
    zone: "failure-domain.beta.kubernetes.io/zone",
    region: "failure-domain.beta.kubernetes.io/region",
};

/// Gives the region of one zone.
pub(super) type RegionRule = fn(&str) -> Option<String>;

/// One condition on a node's labels, in a PV or in a StorageClass.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Expression {
    pub(super) key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) values: Option<Vec<String>>,
    #[serde(flatten)]
    pub(super) rest: Map<String, Value>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Term {
    #[serde(rename = "matchExpressions", skip_serializing_if = "Option::is_none")]
    expressions: Option<Vec<Expression>>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Term {
    fn under<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a Expression> {
        self.expressions
            .iter()
            .flatten()
            .filter(move |expression| expression.key == key)
    }

    fn values<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        self.under(key)
            .flat_map(|expression| expression.values.iter().flatten())
            .map(String::as_str)
    }

    fn require(&mut self, key: &str, values: Vec<String>) {
        let rest = Map::from_iter([("operator".into(), "In".into())]);
        self.expressions.get_or_insert_default().push(Expression {
            key: key.into(),
            values: Some(values),
            rest,
        });
    }
}

#[derive(Debug)]
pub(super) struct Topology {
    labels: Strings,
    terms: Vec<Term>,
}

impl Topology {
    pub(super) fn read(metadata: &Fields<'_>, spec: &Fields<'_>) -> Result<Self> {
        let terms = spec
            .child("nodeAffinity")?
            .child("required")?
            .optional("nodeSelectorTerms")?;
        let labels = metadata.child("labels")?;
        let mut known = Strings::new();
        for key in [GA.zone, GA.region, BETA.zone, BETA.region] {
            known.extend(labels.optional(key)?.map(|value| (key.into(), value)));
        }
        Ok(Self {
            labels: known,
            terms: terms.unwrap_or_default(),
        })
    }

    pub(super) fn write(self, volume: &mut Value) {
        for (key, value) in self.labels {
            volume["metadata"]["labels"][key] = value.into();
        }
        if !self.terms.is_empty() {
            volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"] = json!(self.terms);
        }
    }

    pub(super) fn label(&self, key: &str) -> &str {
        self.labels.get(key).map_or("", String::as_str)
    }

    pub(super) fn family(&self) -> Family {
        let in_affinity = |family: &Family| {
            self.terms
                .iter()
                .any(|term| term.under(family.zone).next().is_some())
        };
        let in_labels = |family: &Family| self.labels.contains_key(family.zone);
        [GA, BETA]
            .into_iter()
            .find(in_affinity)
            .or_else(|| [GA, BETA].into_iter().find(in_labels))
            .unwrap_or(GA)
    }

    /// Sorted, and without repeats.
    pub(super) fn values(&self, key: &str) -> Vec<String> {
        BTreeSet::from_iter(self.terms.iter().flat_map(|term| term.values(key)))
            .into_iter()
            .map(Into::into)
            .collect()
    }

    pub(super) fn rename(&mut self, from: &str, to: &str) {
        let expressions = self
            .terms
            .iter_mut()
            .flat_map(|term| term.expressions.iter_mut().flatten());
        expressions
            .filter(|expression| expression.key == from)
            .for_each(|expression| expression.key = to.into());
    }

    pub(super) fn label_unless_set(&mut self, key: &str, value: Option<String>) {
        if let Some(value) = value {
            self.labels.entry(key.into()).or_insert(value);
        }
    }

    /// Puts what the affinity, or else the label, has under `key` into the affinity under `driver_key`.
    pub(super) fn move_to(
        &mut self,
        key: &str,
        driver_key: &str,
        split_label: fn(&str) -> Vec<&str>,
    ) {
        if !self.values(key).is_empty() {
            return self.rename(key, driver_key);
        }
        let values: BTreeSet<_> = split_label(self.label(key))
            .into_iter()
            .map(str::trim)
            .filter(|value| !value.is_empty())
            .collect();
        let values: Vec<String> = values.into_iter().map(Into::into).collect();
        if !values.is_empty() {
            self.terms
                .resize_with(self.terms.len().max(1), Term::default);
            self.terms
                .iter_mut()
                .for_each(|term| term.require(driver_key, values.clone()));
        }
    }

    pub(super) fn zones_to_csi(&mut self, driver_key: &str) {
        let family = self.family();
        self.move_to(family.zone, driver_key, |label| {
            label.split(ZONE_SEPARATOR).collect()
        });
        if !self.values(family.region).is_empty() {
            self.rename(family.region, GA.region);
        }
    }

    pub(super) fn zones_to_in_tree(
        &mut self,
        driver_key: &str,
        rule: Option<RegionRule>,
    ) -> Result<()> {
        let family = self.family();
        self.rename(driver_key, family.zone);
        if let Some(rule) = rule {
            for term in self
                .terms
                .iter_mut()
                .filter(|term| term.under(family.region).next().is_none())
            {
                let region = common_region(term.values(family.zone), rule)
                    .map_err(|reason| TranslateError::new("spec.nodeAffinity", reason))?;
                term.require(family.region, vec![region]);
            }
            let mut regions = self.values(family.region);
            self.label_unless_set(family.region, regions.pop().filter(|_| regions.is_empty()));
        }
        let zones = self.values(family.zone);
        self.label_unless_set(
            family.zone,
            (!zones.is_empty()).then(|| zones.join(ZONE_SEPARATOR)),
        );
        Ok(())
    }
}

pub(super) fn common_region<'a>(
    zones: impl Iterator<Item = &'a str>,
    rule: RegionRule,
) -> std::result::Result<String, String> {
    let regions =
        zones.map(|zone| rule(zone).ok_or_else(|| format!("{zone:?} is not the name of a zone")));
    let mut regions = regions.collect::<std::result::Result<BTreeSet<_>, _>>()?;
    if regions.len() > 1 {
        return Err(format!("the zones lie in several regions: {regions:?}"));
    }
    regions
        .pop_first()
        .ok_or_else(|| "a term names no zone, so its region is unknown".into())
}
