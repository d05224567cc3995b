//! The node affinity of a pod or of a PersistentVolume.

use std::fmt;

use serde::Deserialize;

use super::node::Node;

/// A node has to meet every requirement of any one term.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct NodeSelector {
    node_selector_terms: Vec<Term>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Term {
    match_expressions: Vec<Requirement>,
    /// The only field that there is to match is the node's name.
    match_fields: Vec<Requirement>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Requirement {
    pub(crate) key: String,
    operator: String,
    values: Vec<String>,
}

impl NodeSelector {
    /// A requirement that `node` fails, of the term that it comes nearest to. `None` means that it
    /// is selected.
    pub(crate) fn unmet_by(&self, node: &Node) -> Option<&Requirement> {
        let terms = self.node_selector_terms.iter();
        // A term with no requirement selects nothing.
        let terms = terms.filter(|term| term.match_expressions.len() + term.match_fields.len() > 0);
        let nearest = terms.map(|term| term.unmet_by(node)).min_by_key(Vec::len)?;
        nearest.first().copied()
    }

    /// The node that a DaemonSet's controller has pinned a pod to.
    pub(super) fn only_node(&self) -> Option<&str> {
        let name = self.node_selector_terms.first()?.match_fields.first()?;
        match &name.values[..] {
            [node] if name.operator == "In" => Some(node),
            _ => None,
        }
    }
}

impl Term {
    fn unmet_by(&self, node: &Node) -> Vec<&Requirement> {
        let mut unmet = Vec::new();
        for requirement in &self.match_expressions {
            if !requirement.holds_for(node.metadata.labels.get(&requirement.key)) {
                unmet.push(requirement);
            }
        }
        for requirement in &self.match_fields {
            if !requirement.holds_for(Some(&node.metadata.name)) {
                unmet.push(requirement);
            }
        }
        unmet
    }
}

impl Requirement {
    fn holds_for(&self, value: Option<&String>) -> bool {
        let is_listed = value.is_some_and(|value| self.values.contains(value));
        let number = |text: Option<&String>| text?.parse::<i64>().ok();
        match (
            self.operator.as_str(),
            number(value),
            number(self.values.first()),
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

    /// What the node `n`, with the label `size=5`, fails of these terms.
    fn unmet(terms: Value) -> Option<String> {
        let node = json!({"metadata": {"name": "n", "labels": {"size": "5"}}});
        let selector = NodeSelector::deserialize(json!({"nodeSelectorTerms": terms})).unwrap();
        selector
            .unmet_by(&Node::deserialize(node).unwrap())
            .map(Requirement::to_string)
    }

    fn requirement(key: &str, operator: &str, value: &str) -> Value {
        json!({"key": key, "operator": operator, "values": [value]})
    }

    #[test]
    fn each_operator_holds_and_fails() {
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
    fn the_term_that_comes_nearest_is_named() {
        let far =
            json!({"matchExpressions": [requirement("a", "In", "1"), requirement("b", "In", "1")]});
        let near = json!({"matchFields": [requirement("metadata.name", "In", "m")]});
        assert_eq!(unmet(json!([far, near])).unwrap(), "metadata.name In (m)");
    }
}
