//! Checks one volume of a pod, step by step, from its PersistentVolumeClaim to its mount. Each step
//! is a *link* in the volume's [`Chain`], and the checks stop at the first link that is broken or
//! unknown.

mod attachment;
mod binding;
pub(super) mod claim;
pub(super) mod controller;
mod csidriver;
pub(super) mod deletion;
pub(super) mod duplicates;
pub(super) mod in_tree;
pub(super) mod mount;
pub(super) mod other_node;
mod provisioning;
pub(super) mod resize;
pub(super) mod topology;
pub(super) mod usage;

use std::collections::BTreeSet;

use nodeplug::flex::PLUGIN_TYPE as FLEX_PLUGIN;
use nodeplug_kube::migration::Controller;
use nodeplug_wire::names::check_driver_name;

use super::chain::{Chain, ChainResult, fail_link};
use super::plugin::csi;
use crate::doctor::facts::{
    Backend, ClaimFacts, ControllerFacts, CsiVolume, NodeContext, NodeFacts, PodFacts, PodStage,
    Stage, VolumeFacts, migrated_plugin,
};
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
    if let Some(claim) = &facts.claim {
        if let ClaimState::WaitsForFirstConsumer { provisioner } =
            claim::check_for_pod(chain, context, &pod.pod, claim)?
        {
            return check_provisioner(chain, context, pod, claim, provisioner);
        }
        chain.require(LINK, &claim.volume)?;
    }
    check_backend(chain, context, pod, facts)?;

    if pod.pod.status.phase != "Running"
        || pod.pod.is_being_prepared()
        || pod.pod.is_being_deleted()
    {
        return Ok(());
    }
    usage::check(chain, context, pod, facts)?;
    let Some(claim_facts) = &facts.claim else {
        return Ok(());
    };
    if let Some(claim) = claim_facts
        .known_claim()
        .filter(|it| it.metadata.is_being_deleted())
    {
        let finding = deletion::claim_finding(chain, context, claim, claim_facts, None);
        return fail_link("deletion", finding);
    }
    let events = chain.events(&pod.events);
    resize::check(chain, context, claim_facts, events)
}

/// Checks a volume that needs no plugin, such as a Secret or a hostPath, by the kubelet's events.
pub(crate) fn check_built_in(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    name: &str,
) -> ChainResult {
    if pod.pod.is_being_prepared() {
        return mount::check(chain, context, pod, name, None, None);
    }
    usage::check_remount(chain, context, pod, name)
}

fn check_backend(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    facts: &VolumeFacts,
) -> ChainResult {
    let name = facts.name_in_events();
    let Some(backend) = &facts.backend else {
        return chain
            .stop_as_inconclusive(LINK, "the claim's PersistentVolume cannot be interpreted");
    };
    let flex_driver = match chain.require(LINK, backend)? {
        Backend::Csi(volume) => return check_csi_volume(chain, context, pod, facts, volume),
        Backend::Removed(plugin) => {
            return fail_link(LINK, in_tree::removed_finding(context.node, *plugin, name));
        }
        Backend::Untranslatable { plugin, reason } => {
            return fail_link(LINK, in_tree::untranslatable_finding(*plugin, name, reason));
        }
        Backend::InTree(plugin) => {
            chain.pass_link(LINK, format!("the kubelet mounts it with {plugin}"));
            None
        }
        Backend::Flex { driver } => {
            chain.pass_link(LINK, format!("uses the Flexvolume driver {driver}"));
            Some(driver.as_str())
        }
    };

    if pod.pod.is_being_prepared() {
        attachment::check_by_events(chain, context, pod, facts)?;
        mount::check(chain, context, pod, name, flex_driver, None)?;
        if let Some(driver) = flex_driver {
            let reason = "its executable can only be checked on the node, with --image";
            chain
                .report
                .add_unconfirmed_once(FLEX_PLUGIN, driver, "", reason);
        }
    }
    Ok(())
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
        mount::check(
            chain,
            context,
            pod,
            &volume.name,
            Some(driver),
            driver_pod.as_ref(),
        )?;
    }
    let is_overdue = PodStage::of(&pod.pod, context.now)
        .is_some_and(|it| it.stage == Stage::Mount && it.is_overdue(&pod.pod, context.now));
    match duplicates::check_within_pod(pod, facts, volume) {
        Some(finding) if is_overdue => return fail_link("handle", finding),
        Some(finding) => chain.warn("handle", finding),
        None => {}
    }
    Ok(())
}

/// Checks the provisioner's CSI driver on the node. The scheduler does not choose a node until that
/// driver has published its topology there.
fn check_provisioner(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    claim: &ClaimFacts,
    provisioner: &str,
) -> ChainResult {
    // Skip a provisioner that is not a CSI driver. Its name usually has a slash, as in
    // `kubernetes.io/no-provisioner`, and so is not a valid driver name. Otherwise it has a
    // controller, and no CSIDriver.
    let has_only_a_controller = matches!(claim.controller, ControllerFacts::Found(_))
        && !context.csi_drivers().contains(provisioner);
    if check_driver_name(provisioner).is_err() || has_only_a_controller || !context.has_node() {
        return Ok(());
    }
    let migrated_from = claim
        .class()
        .and_then(|class| migrated_plugin(&class.provisioner));
    csi::check_installed(chain, context, provisioner, migrated_from)?;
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
