//! What to do about a driver whose topology differs from the Node's label.
//!
//! Code: `topology-collision`.

use k8s_openapi::api::storage::v1::CSINode;

use crate::doctor::facts::cluster::listed_drivers;
use crate::doctor::report::Finding;
use crate::doctor::shell::quote;

/// A topology key for which the Node has another value. The kubelet never overwrites a label.
#[derive(Debug, PartialEq)]
pub(crate) struct Collision {
    pub(crate) key: String,
    pub(crate) reported: String,
    pub(crate) label: String,
}

impl Collision {
    /// `label_needed_by` names whatever would break if the label changed.
    pub(crate) fn finding(
        &self,
        driver: &str,
        node: &str,
        label_needed_by: Option<&str>,
    ) -> Finding {
        let Self {
            key,
            reported,
            label,
        } = self;
        let message = format!(
            "the driver reports {key}={reported}, but the Node has {key}={label}, so the kubelet \
             refuses it"
        );
        let finding = |advice: String| {
            Finding::error("topology-collision", driver, &message, advice).about(driver)
        };

        if let Some(other) = label_needed_by {
            return finding(format!(
                "Leave the label as it is, since {other} depends on it. Make {driver} report \
                 {label}, or another key, and restart its pod."
            ));
        }
        let advice = format!(
            "If the label is right, make the driver report {label}. If the driver is right, run \
             this and restart its registrar:"
        );
        let label = quote(format!("{key}={reported}"));
        finding(advice).with_command(format!(
            "kubectl label node {} {label} --overwrite",
            quote(node)
        ))
    }
}

/// A registered driver, other than `driver`, that has the label `key` in its topology.
pub(crate) fn other_user<'a>(
    key: &str,
    driver: &str,
    csinode: Option<&'a CSINode>,
) -> Option<&'a str> {
    let mut others = listed_drivers(csinode)
        .iter()
        .filter(|entry| entry.name != driver);
    let user = others.find(|entry| entry.topology_keys.iter().flatten().any(|own| own == key))?;
    Some(&user.name)
}
