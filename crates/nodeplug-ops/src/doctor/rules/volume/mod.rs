//! Checks one volume of a pod, step by step, from its PersistentVolumeClaim to its mount. Each step
//! is a *link* in the volume's [`Chain`], and the checks stop at the first link that is broken or
//! unknown.

mod attachment;
pub(super) mod claim;
mod csidriver;
pub(super) mod in_tree;
pub(super) mod mount;

use std::collections::BTreeSet;

use nodeplug::flex::PLUGIN_TYPE as FLEX_PLUGIN;
use nodeplug_kube::migration::Controller;
use nodeplug_wire::names::check_driver_name;

use super::chain::{Chain, ChainResult, fail_link};
use super::plugin::csi;
use crate::doctor::facts::{Backend, CsiVolume, NodeContext, NodeFacts, PodFacts, VolumeFacts};
use crate::doctor::report::Report;
use crate::survey::Source;
use claim::ClaimState;

const LINK: &str = "volume";

pub(crate) fn check(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    facts: &VolumeFacts,
) -> ChainResult {
    let mut name_in_events = facts.name.as_str();
    if let Some(claim) = &facts.claim {
        if let ClaimState::WaitsForFirstConsumer { provisioner } =
            claim::check(chain, context, &pod.pod, claim)?
        {
            return check_provisioner(chain, context, pod, provisioner);
        }
        let volume = chain.require(LINK, &claim.volume)?;
        name_in_events = volume
            .as_ref()
            .and_then(|volume| volume.metadata.name.as_deref())
            .unwrap_or_default();
    }
    let Some(backend) = &facts.backend else {
        return chain.stop_as_inconclusive(LINK, "the claim's PersistentVolume no longer exists");
    };

    match chain.require(LINK, backend)? {
        Backend::Csi(volume) => check_csi_volume(chain, context, pod, facts, volume),
        Backend::InTree(plugin) => {
            chain.pass_link(LINK, format!("the kubelet mounts it with {plugin}"));
            Ok(())
        }
        Backend::Flex { driver } => {
            chain.pass_link(LINK, format!("uses the Flexvolume driver {driver}"));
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
        Backend::Removed(plugin) => fail_link(
            LINK,
            in_tree::removed_finding(context.node, *plugin, name_in_events),
        ),
        Backend::Untranslatable { plugin, reason } => fail_link(
            LINK,
            in_tree::untranslatable_finding(*plugin, name_in_events, reason),
        ),
    }
}

fn check_csi_volume(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    facts: &VolumeFacts,
    volume: &CsiVolume,
) -> ChainResult {
    let driver = &volume.driver;
    match volume.migrated_from {
        Some(plugin) => chain.pass_link(LINK, format!("{plugin} is migrated to {driver}")),
        None => chain.pass_link(LINK, format!("uses the driver {driver}")),
    }

    csi::check_installed(chain, context, driver, volume.migrated_from)?;
    let attach_requirement = csidriver::check(chain, context, volume)?;
    if !context.has_node() {
        return Ok(());
    }
    let driver_pod = csi::check_links_up_to_registration(chain, context, driver)?;

    check_limit_if_unscheduled(chain, context, pod, driver)?;
    if pod.pod.is_being_prepared() {
        attachment::check(chain, context, pod, facts, volume, attach_requirement)?;
        mount::check(chain, pod, &volume.name, driver, driver_pod.as_ref())?;
    }
    Ok(())
}

/// Checks the provisioner's CSI driver on the node. The scheduler does not choose a node until that
/// driver has published its topology there.
fn check_provisioner(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    provisioner: &str,
) -> ChainResult {
    // Skip a provisioner that is not a CSI driver. Its name usually has a slash, as in
    // `kubernetes.io/no-provisioner`, and so is not a valid driver name.
    if check_driver_name(provisioner).is_err() || !context.has_node() {
        return Ok(());
    }
    csi::check_installed(chain, context, provisioner, None)?;
    csi::check_links_up_to_registration(chain, context, provisioner)?;
    check_limit_if_unscheduled(chain, context, pod, provisioner)
}

fn check_limit_if_unscheduled(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    driver: &str,
) -> ChainResult {
    if pod.pod.is_scheduled() {
        return Ok(());
    }
    attachment::check_limit(chain, context, pod, driver)
}

/// Checks the in-tree volumes of all the node's pods at once, instead of pod by pod.
pub(crate) fn check_in_tree(node: &NodeFacts, controller: &Controller, report: &mut Report) {
    in_tree::check_migrated(node, controller, report);
    in_tree::check_removed(node, controller, report);
    in_tree::check_drained(node, controller, report);
}

/// Returns a clause such as ", which the pod shop/web needs". It covers the node's pods that have a
/// volume whose source satisfies `matches`, and is empty if there are none.
pub(crate) fn needed_by_clause(node: &NodeFacts, matches: impl Fn(&Source) -> bool) -> String {
    let uses = node.volume_uses.iter().flatten();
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
