//! Finds a driver whose topology conflicts with a label of the Node.
//!
//! Code: `topology-collision`.

use super::placement;
use crate::doctor::facts::objects::CsiNode;
use crate::doctor::facts::{NodeContext, listed_drivers};
use crate::doctor::report::{Finding, Fix};
use crate::doctor::shell::quote;

/// Compares one segment of a driver's topology with the Node's label. The kubelet never overwrites
/// a label, so it rejects a driver that reports a different value.
pub(crate) fn check(
    context: &NodeContext<'_>,
    driver: &str,
    key: &str,
    reported: &str,
) -> Option<Finding> {
    let node = context.node.known_node()?;
    let label = node
        .metadata
        .labels
        .get(key)
        .filter(|label| *label != reported)?;

    let message = format!(
        "the driver reports the topology {key}={reported}, but the Node has the label \
         {key}={label}, so the kubelet rejects the driver"
    );
    let fix = match placement::plugin_broken_by_label(context, key, reported, driver) {
        Some(other) => Fix::from(format!(
            "Do not change the label, because {other} depends on it. Configure {driver} to report \
             {label} or to use another key, and restart its pod."
        )),
        None => {
            let advice = format!(
                "If the label is right, configure the driver to report {label}. If the driver is \
                 right, change the label and then restart the registrar:"
            );
            let (node, label) = (quote(node.name()), quote(format!("{key}={reported}")));
            Fix::with_command(
                advice,
                format!("kubectl label node {node} {label} --overwrite"),
            )
        }
    };
    Some(Finding::error("topology-collision", driver, message, fix).with_plugin(driver))
}

/// Returns a registered driver, other than `driver`, that uses `key` as a topology key.
pub(crate) fn other_driver_using_key<'a>(
    key: &str,
    driver: &str,
    csinode: Option<&'a CsiNode>,
) -> Option<&'a str> {
    let mut others = listed_drivers(csinode)
        .iter()
        .filter(|entry| entry.name != driver);
    let user = others.find(|entry| entry.topology_keys.iter().any(|used_key| used_key == key))?;
    Some(&user.name)
}
