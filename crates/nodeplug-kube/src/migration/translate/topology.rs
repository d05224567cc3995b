//! Translates the zones and regions in a PV's labels and node affinity.
//!
//! An in-tree volume uses Kubernetes' own topology keys, and a CSI volume uses the keys of its
//! driver. *Upstream* is Kubernetes' csi-translation-lib.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::error::{Result, TranslateError};
use super::fields::{Fields, StringMap};

/// Separates the zones in the label of a volume that spans several zones.
pub(super) const ZONE_SEPARATOR: &str = "__";

/// The limit on the terms of a node affinity. Translation may copy every zone into each term, so
/// this bounds the size of the output.
const MAX_TERMS: usize = 1000;

/// The topology keys for a zone and a region.
#[derive(Debug, Clone, Copy)]
pub(super) struct TopologyKeys {
    pub(super) zone: &'static str,
    pub(super) region: &'static str,
}

/// The current, generally available (GA) keys.
pub(super) const GA_KEYS: TopologyKeys = TopologyKeys {
    zone: "topology.kubernetes.io/zone",
    region: "topology.kubernetes.io/region",
};

/// The deprecated keys, which older volumes still have.
pub(super) const BETA_KEYS: TopologyKeys = TopologyKeys {
    zone: "failure-domain.beta.kubernetes.io/zone",
    region: "failure-domain.beta.kubernetes.io/region",
};

/// Returns the region of a zone, or `None` if the zone name is not valid for the cloud.
pub(super) type ZoneToRegion = fn(&str) -> Option<String>;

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
    /// Creates an expression without an operator, which is the form that a StorageClass uses.
    pub(super) fn new(key: &str, values: Vec<String>) -> Self {
        Self {
            key: key.into(),
            values: Some(values),
            other_fields: Map::new(),
        }
    }
}

/// One term of a node affinity. A node must match all expressions of at least one term.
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
    fn add_in_expression(&mut self, key: &str, values: Vec<String>) {
        let mut expression = Expression::new(key, values);
        expression
            .other_fields
            .insert("operator".into(), "In".into());
        self.expressions.get_or_insert_default().push(expression);
    }
}

/// The labels and node affinity that determine where a PV can be used.
#[derive(Debug)]
pub(super) struct Topology {
    /// The PV's labels, limited to the keys in [`GA_KEYS`] and [`BETA_KEYS`].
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
                format!("it has more than {MAX_TERMS} terms"),
            ));
        }
        let all_labels = metadata.child("labels")?;
        let mut labels = StringMap::new();
        for key in [
            GA_KEYS.zone,
            GA_KEYS.region,
            BETA_KEYS.zone,
            BETA_KEYS.region,
        ] {
            if let Some(value) = all_labels.bounded_string(key)? {
                labels.insert(key.into(), value);
            }
        }
        Ok(Self { labels, terms })
    }

    /// Writes the topology back into the PV that it was read from.
    pub(super) fn write_to(self, volume: &mut Value) {
        for (key, value) in self.labels {
            volume["metadata"]["labels"][key] = value.into();
        }
        if !self.terms.is_empty() {
            volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"] = json!(self.terms);
        }
    }

    /// Returns the value of a label, or an empty string if it is not set.
    pub(super) fn label(&self, key: &str) -> &str {
        self.labels.get(key).map_or("", String::as_str)
    }

    pub(super) fn set_label_if_absent(&mut self, key: &str, value: &str) {
        self.labels
            .entry(key.into())
            .or_insert_with(|| value.into());
    }

    /// Returns the set of Kubernetes topology keys that this PV uses.
    ///
    /// Upstream looks only at the zone key. It checks the affinity first and then the labels. In
    /// both places it prefers the GA key to the beta key.
    pub(super) fn keys_in_use(&self) -> TopologyKeys {
        for keys in [GA_KEYS, BETA_KEYS] {
            if self.terms.iter().any(|term| term.has_key(keys.zone)) {
                return keys;
            }
        }
        for keys in [GA_KEYS, BETA_KEYS] {
            if self.labels.contains_key(keys.zone) {
                return keys;
            }
        }
        GA_KEYS
    }

    /// Returns the affinity's values for `key`, sorted and deduplicated.
    pub(super) fn affinity_values(&self, key: &str) -> Vec<String> {
        sorted_unique(self.terms.iter().flat_map(|term| term.values(key)))
    }

    /// Renames a key throughout the affinity.
    pub(super) fn rename_key(&mut self, from: &str, to: &str) {
        for term in &mut self.terms {
            for expression in term.expressions.iter_mut().flatten() {
                if expression.key == from {
                    expression.key = to.into();
                }
            }
        }
    }

    /// Renames `key` to `driver_key` in the affinity. If the affinity has no values for `key`, they
    /// are taken from the label `key` and split with `split_label`. The label is kept.
    pub(super) fn key_to_csi(
        &mut self,
        key: &str,
        driver_key: &str,
        split_label: fn(&str) -> Vec<&str>,
    ) {
        if !self.affinity_values(key).is_empty() {
            self.rename_key(key, driver_key);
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
            term.add_in_expression(driver_key, values.clone());
        }
    }

    /// Translates the topology for a driver that has a key for zones and none for regions.
    pub(super) fn zones_to_csi(&mut self, driver_key: &str) {
        let keys = self.keys_in_use();
        self.key_to_csi(keys.zone, driver_key, |label| {
            label.split(ZONE_SEPARATOR).collect()
        });
        // Upstream keeps the region in the affinity, and renames a beta key to the GA key.
        if !self.affinity_values(keys.region).is_empty() {
            self.rename_key(keys.region, GA_KEYS.region);
        }
    }

    /// The inverse of [`Self::zones_to_csi`]. It also sets the labels that an in-tree plugin would
    /// have set. Regions are left unchanged if `zone_to_region` is `None`.
    pub(super) fn zones_to_in_tree(
        &mut self,
        driver_key: &str,
        zone_to_region: Option<ZoneToRegion>,
    ) -> Result<()> {
        let keys = self.keys_in_use();
        self.rename_key(driver_key, keys.zone);
        if let Some(zone_to_region) = zone_to_region {
            self.add_regions(keys, zone_to_region)?;
        }
        let zones = self.affinity_values(keys.zone);
        if !zones.is_empty() {
            self.set_label_if_absent(keys.zone, &zones.join(ZONE_SEPARATOR));
        }
        Ok(())
    }

    /// For each term that does not specify a region, adds the region that the term's zones are in.
    fn add_regions(&mut self, keys: TopologyKeys, zone_to_region: ZoneToRegion) -> Result<()> {
        for term in &mut self.terms {
            if !term.has_key(keys.region) {
                let region =
                    common_region(term.values(keys.zone), zone_to_region, "spec.nodeAffinity")?;
                term.add_in_expression(keys.region, vec![region]);
            }
        }
        // If the terms are in different regions, upstream sets no label.
        if let [region] = self.affinity_values(keys.region).as_slice() {
            self.set_label_if_absent(keys.region, region);
        }
        Ok(())
    }
}

/// Returns the region that all `zones` are in. `field` is where the zones come from, for use in
/// errors.
pub(super) fn common_region<'a>(
    zones: impl Iterator<Item = &'a str>,
    zone_to_region: ZoneToRegion,
    field: &str,
) -> Result<String> {
    let mut regions = BTreeSet::new();
    for zone in zones {
        let Some(region) = zone_to_region(zone) else {
            let reason = format!("{zone:?} is not the name of a zone");
            return Err(TranslateError::new(field, reason));
        };
        regions.insert(region);
    }
    if regions.len() > 1 {
        let reason = format!("the zones are in several regions: {regions:?}");
        return Err(TranslateError::new(field, reason));
    }
    regions
        .pop_first()
        .ok_or_else(|| TranslateError::new(field, "a term has no zone, so its region is unknown"))
}

fn sorted_unique<'a>(values: impl Iterator<Item = &'a str>) -> Vec<String> {
    let values: BTreeSet<_> = values.collect();
    values.into_iter().map(String::from).collect()
}
