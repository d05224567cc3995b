//! The node affinity of a pod or of a PersistentVolume.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::meta::{Labels, null_as_default};

/// A Kubernetes `NodeSelector`. It matches a node that meets every requirement of at least one
/// term.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSelector {
    #[serde(deserialize_with = "null_as_default")]
    node_selector_terms: Vec<Term>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Term {
    match_expressions: Vec<Requirement>,
    /// Kubernetes supports only one field here, which is the node's name.
    match_fields: Vec<Requirement>,
}

/// A condition on one label of a node, or on its name.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Requirement {
    key: String,
    operator: String,
    values: Vec<String>,
}

impl NodeSelector {
    /// Returns `None` if the selector matches the node. Otherwise returns the first unmet
    /// requirement of the term that has the fewest unmet requirements.
    pub fn unmet_by(&self, name: &str, labels: &Labels) -> Option<&Requirement> {
        let unmet = self.terms().map(|term| term.unmet_by(Some(name), labels));
        unmet.min_by_key(Vec::len)?.first().copied()
    }

    /// Checks a node's labels as the kubelet does before a mount. Like the kubelet, this ignores
    /// `matchFields`. The error describes what the selector requires.
    pub(crate) fn check_labels(&self, labels: &Labels) -> Result<(), String> {
        let unmet = self.terms().map(|term| term.unmet_by(None, labels));
        match unmet.min_by_key(Vec::len).as_deref() {
            Some([]) => Ok(()),
            Some([requirement, ..]) => Err(format!("it requires {requirement}")),
            None => Err("its terms are empty, and so select no node".to_owned()),
        }
    }

    /// Returns the non-empty terms. A term without requirements matches no node.
    fn terms(&self) -> impl Iterator<Item = &Term> {
        let terms = self.node_selector_terms.iter();
        terms.filter(|term| term.match_expressions.len() + term.match_fields.len() > 0)
    }

    /// Returns the node that the DaemonSet controller has pinned a pod to, if any.
    pub fn only_node(&self) -> Option<&str> {
        let name = self.node_selector_terms.first()?.match_fields.first()?;
        match &name.values[..] {
            [node] if name.operator == "In" => Some(node),
            _ => None,
        }
    }
}

impl Term {
    /// Returns the requirements that the node does not meet. If `name` is `None`, `matchFields` is
    /// ignored.
    fn unmet_by(&self, name: Option<&str>, labels: &Labels) -> Vec<&Requirement> {
        let mut unmet = Vec::new();
        for requirement in &self.match_expressions {
            if !requirement.is_met_by(labels.get(&requirement.key).map(String::as_str)) {
                unmet.push(requirement);
            }
        }
        for requirement in &self.match_fields {
            if name.is_some() && !requirement.is_met_by(name) {
                unmet.push(requirement);
            }
        }
        unmet
    }
}

impl Requirement {
    /// Returns the label key or the field name that the requirement tests.
    pub fn key(&self) -> &str {
        &self.key
    }

    fn is_met_by(&self, value: Option<&str>) -> bool {
        let is_listed = value.is_some_and(|value| self.values.iter().any(|listed| listed == value));
        let number = |text: Option<&str>| text?.parse::<i64>().ok();
        match (
            self.operator.as_str(),
            number(value),
            number(self.values.first().map(String::as_str)),
        ) {
            ("In", ..) => is_listed,
            ("NotIn", ..) => !is_listed,
            ("Exists", ..) => value.is_some(),
            ("DoesNotExist", ..) => value.is_none(),
            ("Gt", Some(value), Some(bound)) => value > bound,
            ("Lt", Some(value), Some(bound)) => value < bound,
            _ => false,
        }
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.key, self.operator)?;
        if !self.values.is_empty() {
            write!(f, " ({})", self.values.join(", "))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Returns the requirement of these terms that the node `n`, labelled `size=5`, does not meet.
    fn unmet(terms: Value) -> Option<String> {
        let labels = Labels::from([("size".into(), "5".into())]);
        let selector = selector(terms);
        selector.unmet_by("n", &labels).map(Requirement::to_string)
    }

    fn selector(terms: Value) -> NodeSelector {
        NodeSelector::deserialize(json!({"nodeSelectorTerms": terms})).unwrap()
    }

    fn requirement(key: &str, operator: &str, value: &str) -> Value {
        json!({"key": key, "operator": operator, "values": [value]})
    }

    #[test]
    fn each_operator_matches_and_rejects() {
        for (operator, holds, fails) in [
            ("In", ("size", "5"), ("size", "6")),
            ("NotIn", ("other", "5"), ("size", "5")),
            ("Exists", ("size", ""), ("other", "")),
            ("DoesNotExist", ("other", ""), ("size", "")),
            ("Gt", ("size", "4"), ("size", "5")),
            ("Lt", ("size", "6"), ("other", "6")),
        ] {
            let term =
                |(key, value)| json!([{"matchExpressions": [requirement(key, operator, value)]}]);
            assert_eq!(unmet(term(holds)), None, "{operator}");
            assert!(unmet(term(fails)).is_some(), "{operator}");
        }
    }

    #[test]
    fn the_check_before_a_mount_ignores_match_fields() {
        let term = json!({"matchFields": [requirement("metadata.name", "In", "other")]});
        assert_eq!(selector(json!([term])).check_labels(&Labels::new()), Ok(()));
    }

    #[test]
    fn an_empty_term_fails_the_check_before_a_mount() {
        assert!(selector(json!([{}])).check_labels(&Labels::new()).is_err());
    }

    #[test]
    fn the_unmet_requirement_is_from_the_closest_term() {
        let far =
            json!({"matchExpressions": [requirement("a", "In", "1"), requirement("b", "In", "1")]});
        let near = json!({"matchFields": [requirement("metadata.name", "In", "m")]});
        assert_eq!(unmet(json!([far, near])).unwrap(), "metadata.name In (m)");
    }
}
