//! Checks one volume of a pod, stage by stage, from its claim to its mount.

mod attachment;
pub(super) mod claim;
mod csidriver;
pub(super) mod in_tree;
pub(super) mod mount;

use std::collections::BTreeSet;

use nodeplug::flex::PLUGIN_TYPE as FLEX_PLUGIN;
use nodeplug_kube::migration::Controller;
use nodeplug_wire::names::check_driver_name;

use super::chain::{Chain, Outcome, broken};
use super::plugin::csi;
use crate::doctor::facts::{Backend, CsiVolume, NodeContext, NodeFacts, PodFacts, VolumeFacts};
use crate::doctor::report::Report;
use crate::survey::Source;
use claim::State;

const LINK: &str = "volume";

pub(crate) fn follow(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    facts: &VolumeFacts,
) -> Outcome {
    let mut name_in_events = facts.name.as_str();
    if let Some(claim) = &facts.claim {
        if let State::WaitsForNode { provisioner } = claim::check(chain, context, &pod.pod, claim)?
        {
            return follow_provisioner(chain, context, pod, provisioner);
        }
        let volume = chain.require(LINK, &claim.volume)?;
        name_in_events = volume
            .as_ref()
            .and_then(|volume| volume.metadata.name.as_deref())
            .unwrap_or_default();
    }
    let Some(backend) = &facts.backend else {
        return chain.inconclusive(LINK, "the claim's PersistentVolume no longer exists");
    };

    match chain.require(LINK, backend)? {
        Backend::Csi(volume) => follow_csi(chain, context, pod, facts, volume),
        Backend::InTree(plugin) => {
            chain.ok(LINK, format!("the kubelet mounts it with {plugin}"));
            Ok(())
        }
        Backend::Flex { driver } => {
            chain.ok(LINK, format!("uses the Flexvolume driver {driver}"));
            if pod.pod.is_being_prepared() {
                mount::check(chain, pod, name_in_events, driver, None)?;
                chain.report.add_unconfirmed_once(
                    FLEX_PLUGIN,
                    driver,
                    "",
                    "its executable can only be checked on the node, with --image",
                );
            }
            Ok(())
        }
        Backend::Removed(plugin) => broken(
            LINK,
            in_tree::removed(context.node, *plugin, name_in_events),
        ),
        Backend::Untranslatable { plugin, reason } => broken(
            LINK,
            in_tree::untranslatable(*plugin, name_in_events, reason),
        ),
    }
}

fn follow_csi(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    facts: &VolumeFacts,
    volume: &CsiVolume,
) -> Outcome {
    let driver = &volume.driver;
    match volume.migrated_from {
        Some(plugin) => chain.ok(LINK, format!("{plugin} is migrated to {driver}")),
        None => chain.ok(LINK, format!("uses the driver {driver}")),
    }

    csi::check_installed(chain, context, driver, volume.migrated_from)?;
    let attaching = csidriver::check(chain, context, volume)?;
    if !context.has_node() {
        return Ok(());
    }
    let driver_pod = csi::follow(chain, context, driver)?;

    check_volume_limit(chain, context, pod, driver)?;
    if pod.pod.is_being_prepared() {
        attachment::check(chain, context, pod, facts, volume, attaching)?;
        mount::check(chain, pod, &volume.name, driver, driver_pod.as_ref())?;
    }
    Ok(())
}

/// Checks the provisioner's CSI driver on the node. The scheduler does not choose a node on which
/// that driver has not published its topology.
fn follow_provisioner(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    provisioner: &str,
) -> Outcome {
    // A provisioner that is not a CSI driver has a slash in its name.
    if check_driver_name(provisioner).is_err() || !context.has_node() {
        return Ok(());
    }
    csi::check_installed(chain, context, provisioner, None)?;
    csi::follow(chain, context, provisioner)?;
    check_volume_limit(chain, context, pod, provisioner)
}

fn check_volume_limit(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    driver: &str,
) -> Outcome {
    if pod.pod.is_scheduled() {
        return Ok(());
    }
    attachment::check_limit(chain, context, pod, driver)
}

/// Checks the in-tree volumes of all the node's pods, without following each pod.
pub(crate) fn check_in_tree(node: &NodeFacts, controller: &Controller, report: &mut Report) {
    in_tree::check_migrated(node, controller, report);
    in_tree::check_removed(node, controller, report);
    in_tree::check_drained(node, controller, report);
}

/// Returns a clause such as ", which the pod shop/web needs", about the node's pods that have a
/// volume with a matching source. The clause is empty if there is no such pod.
pub(crate) fn users(node: &NodeFacts, matches: impl Fn(&Source) -> bool) -> String {
    let uses = node.uses.iter().flatten();
    let pods = BTreeSet::from_iter(
        uses.filter(|used| matches(&used.source))
            .map(|used| &used.pod),
    );
    match (pods.first(), pods.len()) {
        (None, _) => String::new(),
        (Some(pod), 1) => format!(", which the pod {pod} needs"),
        (Some(first), count) => format!(", which {count} pods need, such as {first}"),
    }
}
