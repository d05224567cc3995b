//! Builds the finding for a driver whose topology conflicts with a label of the Node.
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
    /// Returns the finding. `label_needed_by` names a driver or DaemonSet that would break if the
    /// label changed.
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
            "the driver reports the topology {key}={reported}, but the Node has the label \
             {key}={label}, so the kubelet rejects the driver"
        );
        let finding = |advice: String| {
            Finding::error("topology-collision", driver, &message, advice).with_plugin(driver)
        };

        if let Some(other) = label_needed_by {
            return finding(format!(
                "Do not change the label, because {other} depends on it. Configure {driver} to \
                 report {label} or to use another key, and restart its pod."
            ));
        }
        let advice = format!(
            "If the label is right, configure the driver to report {label}. If the driver is \
             right, change the label and then restart the registrar:"
        );
        let label = quote(format!("{key}={reported}"));
        finding(advice).with_command(format!(
            "kubectl label node {} {label} --overwrite",
            quote(node)
        ))
    }
}

/// Returns a registered driver, other than `driver`, that uses `key` as a topology key.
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
