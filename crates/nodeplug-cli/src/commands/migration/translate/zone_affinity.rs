//! The GCE zones that a PersistentVolume's node affinity allows.

use std::collections::BTreeSet;

use serde_json::Value;

/// The zone labels. A node has the same value for all of them.
const ZONE_KEYS: [&str; 3] = [
    "topology.gke.io/zone",
    "topology.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/zone",
];

/// The zone expressions of each affinity term. A node must match all expressions of at least one
/// term.
pub(super) struct ZoneAffinity(Vec<Vec<Value>>);

impl ZoneAffinity {
    pub(super) fn from_volume(volume: &Value) -> Self {
        let terms = &volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"];
        let is_zone_expression =
            |expression: &&Value| ZONE_KEYS.iter().any(|&key| expression["key"] == key);
        let terms = items(terms).map(|term| {
            let expressions = items(&term["matchExpressions"]);
            expressions.filter(is_zone_expression).cloned().collect()
        });
        Self(terms.collect())
    }

    pub(super) fn allows(&self, zone: &str) -> bool {
        let matches = |expression: &Value| {
            let is_listed = items(&expression["values"]).any(|value| value == zone);
            match expression["operator"].as_str() {
                Some("In") => is_listed,
                Some("NotIn") => !is_listed,
                _ => true,
            }
        };
        self.0.is_empty() || self.0.iter().any(|term| term.iter().all(matches))
    }

    /// Returns the zone if the affinity allows exactly one.
    pub(super) fn only_zone(&self) -> Option<&str> {
        let mut zones = BTreeSet::new();
        for term in &self.0 {
            let in_expression = term
                .iter()
                .find(|requirement| requirement["operator"] == "In")?;
            zones.extend(items(&in_expression["values"]).filter_map(Value::as_str));
        }
        zones.retain(|zone| self.allows(zone));
        zones.pop_first().filter(|_| zones.is_empty())
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
