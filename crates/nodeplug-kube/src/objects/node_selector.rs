//! Selectors: the node affinity of a pod or of a PersistentVolume, and label selectors.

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

/// A Kubernetes `LabelSelector`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct LabelSelector {
    /// The labels that must have exactly these values.
    pub match_labels: Labels,
    match_expressions: Vec<Requirement>,
}

impl LabelSelector {
    /// Returns whether an object with these labels is selected.
    pub fn matches(&self, labels: &Labels) -> bool {
        let value_of = |key: &str| labels.get(key).map(String::as_str);
        (self.match_labels.iter()).all(|(key, value)| value_of(key) == Some(value))
            && (self.match_expressions.iter()).all(|it| it.is_met_by(value_of(&it.key)))
    }
}

impl NodeSelector {
    /// Returns `None` if the selector matches the node. Otherwise returns the first unmet
    /// requirement of the term that has the fewest unmet requirements.
    pub fn first_unmet_requirement(
        &self,
        node_name: &str,
        labels: &Labels,
    ) -> Option<&Requirement> {
        let unmet = self
            .non_empty_terms()
            .map(|term| term.unmet_requirements(Some(node_name), labels));
        unmet.min_by_key(Vec::len)?.first().copied()
    }

    /// Checks a node's labels as the kubelet does before a mount. Like the kubelet, this ignores
    /// `matchFields`. The error describes what the selector requires.
    pub(crate) fn check_labels(&self, labels: &Labels) -> Result<(), String> {
        let unmet = self
            .non_empty_terms()
            .map(|term| term.unmet_requirements(None, labels));
        match unmet.min_by_key(Vec::len).as_deref() {
            Some([]) => Ok(()),
            Some([requirement, ..]) => Err(format!("it requires {requirement}")),
            None => Err("its terms are empty, and so select no node".to_owned()),
        }
    }

    /// Returns the non-empty terms. A term without requirements matches no node.
    fn non_empty_terms(&self) -> impl Iterator<Item = &Term> {
        let terms = self.node_selector_terms.iter();
        terms.filter(|term| term.match_expressions.len() + term.match_fields.len() > 0)
    }

    /// Returns the node that the DaemonSet controller has pinned a pod to, if any.
    pub fn pinned_node(&self) -> Option<&str> {
        let requirement = self.node_selector_terms.first()?.match_fields.first()?;
        match &requirement.values[..] {
            [node] if requirement.operator == "In" => Some(node),
            _ => None,
        }
    }
}

impl Term {
    /// Returns the requirements that the node does not meet. If `node_name` is `None`,
    /// `matchFields` is ignored.
    fn unmet_requirements(&self, node_name: Option<&str>, labels: &Labels) -> Vec<&Requirement> {
        let mut unmet = Vec::new();
        for requirement in &self.match_expressions {
            if !requirement.is_met_by(labels.get(&requirement.key).map(String::as_str)) {
                unmet.push(requirement);
            }
        }
        for requirement in &self.match_fields {
            if node_name.is_some() && !requirement.is_met_by(node_name) {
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
        let parse_number = |text: Option<&str>| text?.parse::<i64>().ok();
        match (
            self.operator.as_str(),
            parse_number(value),
            parse_number(self.values.first().map(String::as_str)),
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

/// Shows the first term, which is usually the only one.
impl fmt::Display for NodeSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = self.non_empty_terms().take(1);
        let requirements =
            terms.flat_map(|term| term.match_expressions.iter().chain(&term.match_fields));
        f.write_str(&Vec::from_iter(requirements.map(Requirement::to_string)).join(" and "))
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

    /// Matches `terms` against the node `n`, which has the label `size=5`. Returns the first unmet
    /// requirement, if any.
    fn describe_unmet(terms: Value) -> Option<String> {
        let labels = Labels::from([("size".into(), "5".into())]);
        let selector = selector(terms);
        selector
            .first_unmet_requirement("n", &labels)
            .map(Requirement::to_string)
    }

    fn selector(terms: Value) -> NodeSelector {
        NodeSelector::deserialize(json!({"nodeSelectorTerms": terms})).unwrap()
    }

    fn requirement(key: &str, operator: &str, value: &str) -> Value {
        json!({"key": key, "operator": operator, "values": [value]})
    }

    #[test]
    fn each_operator_matches_and_rejects() {
        for (operator, met_case, unmet_case) in [
            ("In", ("size", "5"), ("size", "6")),
            ("NotIn", ("other", "5"), ("size", "5")),
            ("Exists", ("size", ""), ("other", "")),
            ("DoesNotExist", ("other", ""), ("size", "")),
            ("Gt", ("size", "4"), ("size", "5")),
            ("Lt", ("size", "6"), ("other", "6")),
        ] {
            let term =
                |(key, value)| json!([{"matchExpressions": [requirement(key, operator, value)]}]);
            assert_eq!(describe_unmet(term(met_case)), None, "{operator}");
            assert!(describe_unmet(term(unmet_case)).is_some(), "{operator}");
        }
    }

    #[test]
    fn check_labels_ignores_match_fields() {
        let term = json!({"matchFields": [requirement("metadata.name", "In", "other")]});
        assert_eq!(selector(json!([term])).check_labels(&Labels::new()), Ok(()));
    }

    #[test]
    fn check_labels_rejects_an_empty_term() {
        assert!(selector(json!([{}])).check_labels(&Labels::new()).is_err());
    }

    #[test]
    fn the_term_with_the_fewest_unmet_requirements_is_reported() {
        let two_unmet =
            json!({"matchExpressions": [requirement("a", "In", "1"), requirement("b", "In", "1")]});
        let one_unmet = json!({"matchFields": [requirement("metadata.name", "In", "m")]});
        assert_eq!(
            describe_unmet(json!([two_unmet, one_unmet])).unwrap(),
            "metadata.name In (m)"
        );
    }
}
