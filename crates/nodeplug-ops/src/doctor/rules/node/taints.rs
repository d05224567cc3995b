//! Checks for startup taints, which keep pods off a node until its driver is registered.
//!
//! Code: `startup-taint-remains`.

use crate::doctor::facts::NodeContext;
use crate::doctor::facts::objects::Taint;
use crate::doctor::report::Finding;
use crate::doctor::rules::chain::{ChainResult, fail_link};
use crate::doctor::shell::quote;

pub(crate) fn startup_taints<'a>(context: &NodeContext<'a>) -> impl Iterator<Item = &'a Taint> {
    let node = context.node.known_node();
    let taints = node.into_iter().flat_map(|node| &node.spec.taints);
    taints.filter(|taint| taint.is_startup_taint())
}

/// Returns the CSI driver that the taint waits for. Other programs use taints of the same form, so
/// returns `None` unless the name in the taint's key is that of a known CSI driver.
pub(crate) fn awaited_driver<'t>(context: &NodeContext<'_>, taint: &'t Taint) -> Option<&'t str> {
    taint
        .awaited_driver()
        .filter(|driver| context.csi_drivers().contains(driver))
}

pub(crate) fn fail_on_startup_taint(context: &NodeContext<'_>, taint: &Taint) -> ChainResult {
    let node = &context.node.name;
    let remove_command = format!(
        "kubectl taint node {} {}",
        quote(node),
        quote(format!("{}-", taint.key))
    );
    let finding = |why: String, advice: &str| {
        let message = format!(
            "{node} still has this startup taint, which prevents pods from being scheduled on \
             it. {why}"
        );
        Finding::error("startup-taint-remains", &taint.key, message, advice)
    };

    let finding = match awaited_driver(context, taint) {
        Some(driver) if context.node.listed_driver(driver).is_some() => {
            let advice = "Run `nodeplug untaint` in the cluster, or check why the driver does not \
                          remove the taint itself. To remove it from this node:";
            finding(
                format!("{driver} is registered, but nothing has removed the taint"),
                advice,
            )
            .with_command(remove_command)
            .with_group_key("registered")
        }
        Some(driver) => finding(
            format!("The taint waits for {driver}, which is not registered"),
            "Fix the driver first.",
        ),
        None => finding(
            "The program that should remove the taint has not done so".into(),
            "Check the program that the taint is named after. Once it works on this node, remove \
             the taint:",
        )
        .with_command(remove_command),
    };
    fail_link("startup taint", finding)
}
