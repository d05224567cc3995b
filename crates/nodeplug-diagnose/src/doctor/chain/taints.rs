//! The link of a start-up taint, which keeps pods off a node until its driver is there.
//!
//! Code: `startup-taint-remains`.

use super::{Outcome, broken};
use crate::doctor::facts::objects::Taint;
use crate::doctor::facts::remote::Scene;
use crate::doctor::report::Finding;
use crate::doctor::shell::quote;

pub(super) fn for_start_up<'a>(scene: &Scene<'a>) -> impl Iterator<Item = &'a Taint> {
    let node = scene.node.object();
    let taints = node.into_iter().flat_map(|node| &node.spec.taints);
    taints.filter(|taint| taint.is_for_start_up())
}

/// The CSI driver that the taint waits for. Other programs have such taints too.
pub(super) fn awaited_driver<'t>(scene: &Scene<'_>, taint: &'t Taint) -> Option<&'t str> {
    taint
        .awaited_driver()
        .filter(|driver| scene.csi_drivers().contains(driver))
}

pub(super) fn report(scene: &Scene<'_>, taint: &Taint) -> Outcome {
    let node = &scene.node.name;
    let lift = format!(
        "kubectl taint node {} {}",
        quote(node),
        quote(format!("{}-", taint.key))
    );
    let finding = |why: String, advice: &str| {
        let message =
            format!("{node} still has this start-up taint, which keeps pods off it. {why}");
        Finding::error("startup-taint-remains", &taint.key, message, advice)
    };

    let finding = match awaited_driver(scene, taint) {
        Some(driver) if scene.node.listed_driver(driver).is_some() => {
            let advice = "Run `nodeplug untaint` in the cluster, or see why the driver's own remover fails. For this node:";
            finding(
                format!("{driver} is registered, but nothing has lifted it"),
                advice,
            )
            .with_command(lift)
            .variant("registered")
        }
        Some(driver) => finding(
            format!("It waits for {driver}, which is not registered"),
            "Mend the driver first.",
        ),
        None => finding(
            "Whatever it waits for has not lifted it".into(),
            "Check the program that it is named after. Once that works on this node:",
        )
        .with_command(lift),
    };
    broken("start-up taint", finding)
}
