//! Checks one volume of a pod, from its claim to its mount.
//!
//! Code: `volume-untranslatable`.

use nodeplug::flex::PLUGIN_TYPE as FLEX_PLUGIN;
use nodeplug_wire::names::check_driver_name;

use super::claim::{self, State};
use super::{Chain, Outcome, attachment, broken, csi, csidriver, mount};
use crate::doctor::checks::volumes::removed;
use crate::doctor::facts::remote::{Backend, CsiVolume, NodeContext, PodFacts, VolumeFacts};
use crate::doctor::report::Finding;

const LINK: &str = "volume";

pub(super) fn follow(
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
            removed(*plugin, name_in_events, ", which is this volume's type"),
        ),
        Backend::Untranslatable { plugin, reason } => {
            let message = format!(
                "{plugin} is migrated, but this volume cannot be translated to CSI: {reason}"
            );
            broken(
                LINK,
                Finding::error(
                    "volume-untranslatable",
                    name_in_events,
                    message,
                    "Recreate the volume with that field corrected.",
                ),
            )
        }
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
