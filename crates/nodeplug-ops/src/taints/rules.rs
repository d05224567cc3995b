//! The rules that say what each taint waits for, and the checks of those requirements.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use nodeplug_wire::names::{
    InvalidName, check_driver_name, check_qualified_name, check_resource_name,
};

use super::cached::{CsiNode, Node};

/// A taint whose key is a driver's name followed by this suffix waits for that driver, and needs no
/// rule.
const DEFAULT_KEY_SUFFIX: &str = "/agent-not-ready";
/// Kubernetes adds and removes the taints with this prefix according to the node's conditions. If
/// we removed one, Kubernetes would immediately add it again.
const KUBERNETES_PREFIX: &str = "node.kubernetes.io/";

/// Ties a taint key to the CSI drivers and device resources that it waits for. The syntax is
/// `KEY=NAME[,NAME...]`.
#[derive(Debug, Clone)]
pub struct Rule {
    key: String,
    requirements: BTreeSet<Requirement>,
}

/// The error when a string cannot be parsed as a [`Rule`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ParseRuleError {
    /// The string has no `=`, or includes an effect as in `kubectl taint`.
    #[error(
        "write it as KEY=NAME[,NAME...]: the taint's key with no value and no effect, and then the \
         names of CSI drivers or device resources"
    )]
    Syntax,
    /// The key or one of the names is invalid.
    #[error(transparent)]
    Name(#[from] InvalidName),
    /// The key has the prefix that Kubernetes uses for node conditions.
    #[error("Kubernetes manages the taints under {KUBERNETES_PREFIX}; choose your own key")]
    KubernetesKey,
}

impl FromStr for Rule {
    type Err = ParseRuleError;

    fn from_str(text: &str) -> Result<Self, ParseRuleError> {
        let (key, names) = text.split_once('=').ok_or(ParseRuleError::Syntax)?;
        if text.contains(':') {
            return Err(ParseRuleError::Syntax);
        }
        check_qualified_name(key, "key of a taint")?;
        if key.starts_with(KUBERNETES_PREFIX) {
            return Err(ParseRuleError::KubernetesKey);
        }

        let mut requirements = BTreeSet::new();
        for name in names.split(',').map(str::trim) {
            // A resource name always contains a slash, and a driver name never does.
            if name.contains('/') {
                check_resource_name(name)?;
                requirements.insert(Requirement::Resource(name.into()));
            } else {
                check_driver_name(name)?;
                requirements.insert(Requirement::Driver(name.into()));
            }
        }
        Ok(Self {
            key: key.into(),
            requirements,
        })
    }
}

/// A condition that must hold before a taint is removed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Requirement {
    /// The node's CSINode lists this driver.
    Driver(String),
    /// The node's allocatable quantity of this resource is at least one.
    Resource(String),
}

impl Requirement {
    /// Returns the reason why the requirement is not met, or `None` if it is met.
    pub(super) fn unmet_reason(&self, node: &Node, csinode: Option<&CsiNode>) -> Option<String> {
        match self {
            Self::Resource(name) => match node.allocatable.get(name) {
                Some(quantity) if quantity.as_str() != "0" => None,
                _ => Some(format!("no {name} is allocatable")),
            },
            Self::Driver(name) => match csinode {
                // A CSINode outlives its Node until it is garbage collected, so it may belong to an
                // earlier Node with the same name. Check the owner reference, as the kubelet does
                // to decide whether a CSINode is its own.
                Some(csinode) if csinode.drivers.contains(name) => {
                    if csinode.owner_uids.contains(&node.uid) {
                        return None;
                    }
                    Some(format!(
                        "the CSINode lists {name}, but this Node is not its owner"
                    ))
                }
                _ => Some(format!("{name} is not registered")),
            },
        }
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Driver(name) => write!(f, "{name} is registered"),
            Self::Resource(name) => write!(f, "{name} is allocatable"),
        }
    }
}

/// The requirements of each taint key. Several rules for the same key are combined.
#[derive(Debug, Default)]
pub(super) struct Rules(BTreeMap<String, BTreeSet<Requirement>>);

impl Rules {
    pub(super) fn new(rules: impl IntoIterator<Item = Rule>) -> Self {
        let mut by_key = BTreeMap::<String, BTreeSet<Requirement>>::new();
        for rule in rules {
            by_key
                .entry(rule.key)
                .or_default()
                .extend(rule.requirements);
        }
        Self(by_key)
    }

    /// Returns the requirements of a taint key, or `None` if it is not a startup taint. An
    /// explicit rule overrides the default meaning of `<driver>/agent-not-ready`.
    pub(super) fn requirements(&self, key: &str) -> Option<BTreeSet<Requirement>> {
        if let Some(requirements) = self.0.get(key) {
            return Some(requirements.clone());
        }
        let driver = key.strip_suffix(DEFAULT_KEY_SUFFIX)?;
        check_driver_name(driver).ok()?;
        Some(BTreeSet::from([Requirement::Driver(driver.into())]))
    }

    /// Returns a message for each unmet requirement of the node's startup taints.
    pub(super) fn reasons_to_wait(&self, node: &Node, csinode: Option<&CsiNode>) -> Vec<String> {
        let mut reasons = Vec::new();
        for taint in &node.taints {
            for requirement in self.requirements(&taint.key).unwrap_or_default() {
                if let Some(unmet_reason) = requirement.unmet_reason(node, csinode) {
                    reasons.push(format!("{taint} stays, since {unmet_reason}"));
                }
            }
        }
        reasons
    }
}
