//! Which taint waits for what, and whether that is there.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use nodeplug_wire::names::{
    InvalidName, check_driver_name, check_qualified_name, check_resource_name,
};

use super::objects::{CsiNode, Node};

/// What follows a driver's name in the key that needs no rule.
const USUAL_SUFFIX: &str = "/agent-not-ready";
/// Kubernetes sets and lifts these by a node's conditions, and would put one back at once.
const KUBERNETES_PREFIX: &str = "node.kubernetes.io/";

/// Ties a taint's key to drivers and resources. It is written `KEY=NAME[,NAME...]`.
#[derive(Debug, Clone)]
pub struct Rule {
    key: String,
    needs: BTreeSet<Need>,
}

/// A text is no [`Rule`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidRule {
    /// It has no `=`, or has an effect as with `kubectl taint`.
    #[error(
        "write it as KEY=NAME[,NAME...]: the taint's key with no value and no effect, and then the \
         names of CSI drivers or device resources"
    )]
    Form,
    /// The key, or one of the names, cannot exist.
    #[error(transparent)]
    Name(#[from] InvalidName),
    /// The key is that of a node's condition.
    #[error("Kubernetes itself lifts the taints under {KUBERNETES_PREFIX}; choose your own key")]
    KubernetesKey,
}

impl FromStr for Rule {
    type Err = InvalidRule;

    fn from_str(text: &str) -> Result<Self, InvalidRule> {
        let (key, names) = text.split_once('=').ok_or(InvalidRule::Form)?;
        if text.contains(':') {
            return Err(InvalidRule::Form);
        }
        check_qualified_name(key, "key of a taint")?;
        if key.starts_with(KUBERNETES_PREFIX) {
            return Err(InvalidRule::KubernetesKey);
        }

        let mut needs = BTreeSet::new();
        for name in names.split(',').map(str::trim) {
            // A resource's name always has a slash, and a driver's never.
            if name.contains('/') {
                check_resource_name(name)?;
                needs.insert(Need::Resource(name.into()));
            } else {
                check_driver_name(name)?;
                needs.insert(Need::Driver(name.into()));
            }
        }
        Ok(Self {
            key: key.into(),
            needs,
        })
    }
}

/// What a taint waits for.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    /// The node's CSINode lists this driver.
    Driver(String),
    /// The node has at least one of this resource allocatable.
    Resource(String),
}

impl Need {
    /// Why it does not hold, if it does not.
    pub(super) fn lack(&self, node: &Node, csinode: Option<&CsiNode>) -> Option<String> {
        match self {
            Self::Resource(name) => match node.allocatable.get(name) {
                Some(quantity) if quantity != "0" => None,
                _ => Some(format!("no {name} is allocatable")),
            },
            Self::Driver(name) => match csinode {
                // A CSINode outlives its Node until it is collected. The kubelet, too, takes one
                // for its own only by this reference.
                Some(csinode) if csinode.drivers.contains(name) => {
                    if csinode.owners.contains(&node.uid) {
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

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Driver(name) => write!(f, "{name} is registered"),
            Self::Resource(name) => write!(f, "{name} is allocatable"),
        }
    }
}

/// The needs of each key. Rules for one key add up.
#[derive(Debug, Default)]
pub(super) struct Rules(BTreeMap<String, BTreeSet<Need>>);

impl Rules {
    pub(super) fn new(rules: impl IntoIterator<Item = Rule>) -> Self {
        let mut by_key = BTreeMap::<String, BTreeSet<Need>>::new();
        for rule in rules {
            by_key.entry(rule.key).or_default().extend(rule.needs);
        }
        Self(by_key)
    }

    /// `None` for a taint that is not ours to lift. A rule goes before the usual meaning of a key.
    pub(super) fn needs_of(&self, key: &str) -> Option<BTreeSet<Need>> {
        if let Some(needs) = self.0.get(key) {
            return Some(needs.clone());
        }
        let driver = key.strip_suffix(USUAL_SUFFIX)?;
        check_driver_name(driver).ok()?;
        Some(BTreeSet::from([Need::Driver(driver.into())]))
    }

    /// Why each taint that is ours to lift has to stay for now.
    pub(super) fn reasons_to_wait(&self, node: &Node, csinode: Option<&CsiNode>) -> Vec<String> {
        let mut reasons = Vec::new();
        for taint in &node.taints {
            for need in self.needs_of(&taint.key).unwrap_or_default() {
                if let Some(lack) = need.lack(node, csinode) {
                    reasons.push(format!("{taint} stays, since {lack}"));
                }
            }
        }
        reasons
    }
}
