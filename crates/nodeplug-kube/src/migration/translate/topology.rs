//! Zones and regions, in a PV's labels and node affinity.
//!
//! An in-tree volume names them under Kubernetes' own keys, and a CSI volume under the keys of its
//! driver.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::error::{Result, TranslateError};
use super::fields::{Fields, StringMap};

/// Joins the zones of a volume that spans several, in a label.
pub(super) const ZONE_SEPARATOR: &str = "__";

/// Each term may get a copy of every zone.
const MAX_TERMS: usize = 1000;

/// The keys under which a zone and a region are named.
#[derive(Debug, Clone, Copy)]
pub(super) struct Keys {
    pub(super) zone: &'static str,
    pub(super) region: &'static str,
}

pub(super) const GA: Keys = Keys {
    zone: "topology.kubernetes.io/zone",
    region: "topology.kubernetes.io/region",
};

/// The deprecated keys, which older volumes still have.
pub(super) const BETA: Keys = Keys {
    zone: "failure-domain.beta.kubernetes.io/zone",
    region: "failure-domain.beta.kubernetes.io/region",
};

/// Gives the region of a zone, or `None` if the cloud has no zone of that form.
pub(super) type RegionRule = fn(&str) -> Option<String>;

/// One condition on a node's labels, in a PV or in a StorageClass.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Expression {
    pub(super) key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) values: Option<Vec<String>>,
    #[serde(flatten)]
    other_fields: Map<String, Value>,
}

impl Expression {
    /// An expression with no operator, as a StorageClass has them.
    pub(super) fn new(key: &str, values: Vec<String>) -> Self {
        Self {
            key: key.into(),
            values: Some(values),
            other_fields: Map::new(),
        }
    }
}

/// One term of a node affinity. A node must meet every expression of some term.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Term {
    #[serde(rename = "matchExpressions", skip_serializing_if = "Option::is_none")]
    expressions: Option<Vec<Expression>>,
    #[serde(flatten)]
    other_fields: Map<String, Value>,
}

impl Term {
    fn expressions(&self) -> impl Iterator<Item = &Expression> {
        self.expressions.iter().flatten()
    }

    fn has_key(&self, key: &str) -> bool {
        self.expressions().any(|expression| expression.key == key)
    }

    fn values<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        self.expressions()
            .filter(move |expression| expression.key == key)
            .flat_map(|expression| expression.values.iter().flatten())
            .map(String::as_str)
    }

    /// Adds the expression `key In values`.
    fn require(&mut self, key: &str, values: Vec<String>) {
        let mut expression = Expression::new(key, values);
        expression
            .other_fields
            .insert("operator".into(), "In".into());
        self.expressions.get_or_insert_default().push(expression);
    }
}

/// Where a PV can be used.
#[derive(Debug)]
pub(super) struct Topology {
    /// Only those under the keys of [`GA`] and [`BETA`].
    labels: StringMap,
    /// The terms of the required node affinity.
    terms: Vec<Term>,
}

impl Topology {
    pub(super) fn read(metadata: &Fields<'_>, spec: &Fields<'_>) -> Result<Self> {
        let affinity = spec.child("nodeAffinity")?.child("required")?;
        let terms: Vec<Term> = affinity.optional("nodeSelectorTerms")?.unwrap_or_default();
        if terms.len() > MAX_TERMS {
            return Err(affinity.error(
                "nodeSelectorTerms",
                format!("it has over {MAX_TERMS} terms"),
            ));
        }
        let all_labels = metadata.child("labels")?;
        let mut labels = StringMap::new();
        for key in [GA.zone, GA.region, BETA.zone, BETA.region] {
            if let Some(value) = all_labels.short_text(key)? {
                labels.insert(key.into(), value);
            }
        }
        Ok(Self { labels, terms })
    }

    /// Writes it into the PV that it was read from.
    pub(super) fn write(self, volume: &mut Value) {
        for (key, value) in self.labels {
            volume["metadata"]["labels"][key] = value.into();
        }
        if !self.terms.is_empty() {
            volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"] = json!(self.terms);
        }
    }

    /// The value of a label, which is empty if absent.
    pub(super) fn label(&self, key: &str) -> &str {
        self.labels.get(key).map_or("", String::as_str)
    }

    pub(super) fn set_label_if_absent(&mut self, key: &str, value: &str) {
        self.labels
            .entry(key.into())
            .or_insert_with(|| value.into());
    }

    /// Which of Kubernetes' keys this PV uses.
    ///
    /// Upstream goes by the zone key alone, prefers the affinity to the labels, and in each prefers
    /// GA to beta.
    pub(super) fn keys_in_use(&self) -> Keys {
        for keys in [GA, BETA] {
            if self.terms.iter().any(|term| term.has_key(keys.zone)) {
                return keys;
            }
        }
        for keys in [GA, BETA] {
            if self.labels.contains_key(keys.zone) {
                return keys;
            }
        }
        GA
    }

    /// What the affinity has under `key`, sorted and without repeats.
    pub(super) fn values(&self, key: &str) -> Vec<String> {
        sorted_unique(self.terms.iter().flat_map(|term| term.values(key)))
    }

    /// Renames a key throughout the affinity.
    pub(super) fn rename(&mut self, from: &str, to: &str) {
        for term in &mut self.terms {
            for expression in term.expressions.iter_mut().flatten() {
                if expression.key == from {
                    expression.key = to.into();
                }
            }
        }
    }

    /// Makes the affinity name under `driver_key` what it has under `key`. If it has nothing
    /// there, the values come from the label `key`, through `split_label`. The label stays.
    pub(super) fn key_to_csi(
        &mut self,
        key: &str,
        driver_key: &str,
        split_label: fn(&str) -> Vec<&str>,
    ) {
        if !self.values(key).is_empty() {
            self.rename(key, driver_key);
            return;
        }
        let parts = split_label(self.label(key)).into_iter().map(str::trim);
        let values = sorted_unique(parts.filter(|value| !value.is_empty()));
        if values.is_empty() {
            return;
        }
        if self.terms.is_empty() {
            self.terms.push(Term::default());
        }
        for term in &mut self.terms {
            term.require(driver_key, values.clone());
        }
    }

    /// Translates the topology for a driver that has a key for zones and none for regions.
    pub(super) fn zones_to_csi(&mut self, driver_key: &str) {
        let keys = self.keys_in_use();
        self.key_to_csi(keys.zone, driver_key, |label| {
            label.split(ZONE_SEPARATOR).collect()
        });
        // Upstream keeps the region in the affinity, and brings a beta key up to date.
        if !self.values(keys.region).is_empty() {
            self.rename(keys.region, GA.region);
        }
    }

    /// The way back from [`Self::zones_to_csi`]. It also gives the PV the labels that an in-tree
    /// plugin would have set. Regions are left alone if the plugin has no `region_rule`.
    pub(super) fn zones_to_in_tree(
        &mut self,
        driver_key: &str,
        region_rule: Option<RegionRule>,
    ) -> Result<()> {
        let keys = self.keys_in_use();
        self.rename(driver_key, keys.zone);
        if let Some(rule) = region_rule {
            self.add_regions(keys, rule)?;
        }
        let zones = self.values(keys.zone);
        if !zones.is_empty() {
            self.set_label_if_absent(keys.zone, &zones.join(ZONE_SEPARATOR));
        }
        Ok(())
    }

    /// Gives each term that names no region the one that its zones lie in.
    fn add_regions(&mut self, keys: Keys, rule: RegionRule) -> Result<()> {
        for term in &mut self.terms {
            if !term.has_key(keys.region) {
                let region = common_region(term.values(keys.zone), rule, "spec.nodeAffinity")?;
                term.require(keys.region, vec![region]);
            }
        }
        // Terms may lie in different regions, and upstream then sets no label.
        if let [region] = self.values(keys.region).as_slice() {
            self.set_label_if_absent(keys.region, region);
        }
        Ok(())
    }
}

/// The one region that all `zones` lie in. Errors name `field`, which the zones come from.
pub(super) fn common_region<'a>(
    zones: impl Iterator<Item = &'a str>,
    rule: RegionRule,
    field: &str,
) -> Result<String> {
    let mut regions = BTreeSet::new();
    for zone in zones {
        let Some(region) = rule(zone) else {
            let reason = format!("{zone:?} is not the name of a zone");
            return Err(TranslateError::new(field, reason));
        };
        regions.insert(region);
    }
    if regions.len() > 1 {
        let reason = format!("the zones lie in several regions: {regions:?}");
        return Err(TranslateError::new(field, reason));
    }
    regions
        .pop_first()
        .ok_or_else(|| TranslateError::new(field, "a term names no zone, so its region is unknown"))
}

fn sorted_unique<'a>(values: impl Iterator<Item = &'a str>) -> Vec<String> {
    let values: BTreeSet<_> = values.collect();
    values.into_iter().map(String::from).collect()
}
