//! The chain of one volume of a pod, from its claim to its mount.
//!
//! Code: `volume-untranslatable`.

use nodeplug::flex::PLUGIN_TYPE as FLEX_PLUGIN;
use nodeplug_wire::names::check_driver_name;

use super::claim::{self, State};
use super::{Chain, Outcome, attachment, broken, csi, csidriver, mount};
use crate::doctor::checks::volumes::removed;
use crate::doctor::facts::remote::{Backend, CsiVolume, PodFacts, Scene, VolumeFacts};
use crate::doctor::report::Finding;

const LINK: &str = "volume";

pub(super) fn follow(
    chain: &mut Chain<'_>,
    scene: &Scene<'_>,
    pod: &PodFacts,
    facts: &VolumeFacts,
) -> Outcome {
    let mut name_in_events = facts.name.as_str();
    if let Some(claim) = &facts.claim {
        if let State::WaitsForNode { provisioner } = claim::check(chain, scene, &pod.pod, claim)? {
            return follow_provisioner(chain, scene, pod, provisioner);
        }
        let volume = chain.need(LINK, &claim.volume)?;
        name_in_events = volume
            .as_ref()
            .and_then(|volume| volume.metadata.name.as_deref())
            .unwrap_or_default();
    }
    let Some(backend) = &facts.backend else {
        return chain.open(LINK, "the claim's PersistentVolume is gone");
    };

    match chain.need(LINK, backend)? {
        Backend::Csi(volume) => follow_csi(chain, scene, pod, facts, volume),
        Backend::InTree(plugin) => {
            chain.sound(
                LINK,
                format!("the kubelet mounts it itself, through {plugin}"),
            );
            Ok(())
        }
        Backend::Flex { driver } => {
            chain.sound(LINK, format!("it is a Flexvolume of {driver}"));
            if pod.pod.is_being_prepared() {
                mount::check(chain, pod, name_in_events, driver, None)?;
                chain.report.add_unconfirmed_once(
                    FLEX_PLUGIN,
                    driver,
                    "",
                    "its file can be seen only on the node, with --image",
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
                    "Make the volume again with that field corrected.",
                ),
            )
        }
    }
}

fn follow_csi(
    chain: &mut Chain<'_>,
    scene: &Scene<'_>,
    pod: &PodFacts,
    facts: &VolumeFacts,
    volume: &CsiVolume,
) -> Outcome {
    let driver = &volume.driver;
    match volume.migrated_from {
        Some(plugin) => chain.sound(LINK, format!("{plugin} is migrated to {driver}")),
        None => chain.sound(LINK, format!("its driver is {driver}")),
    }

    csi::check_installed(chain, scene, driver, volume.migrated_from)?;
    let attaching = csidriver::check(chain, scene, volume)?;
    if !scene.has_node() {
        return Ok(());
    }
    let driver_pod = csi::follow(chain, scene, driver)?;

    check_room(chain, scene, pod, driver)?;
    if pod.pod.is_being_prepared() {
        attachment::check(chain, scene, pod, facts, volume, attaching)?;
        mount::check(chain, pod, &volume.name, driver, driver_pod.as_ref())?;
    }
    Ok(())
}

/// The scheduler chooses no node on which the provisioner's driver has left no topology.
fn follow_provisioner(
    chain: &mut Chain<'_>,
    scene: &Scene<'_>,
    pod: &PodFacts,
    provisioner: &str,
) -> Outcome {
    // Provisioners that are no CSI driver have a slash in their names.
    if check_driver_name(provisioner).is_err() || !scene.has_node() {
        return Ok(());
    }
    csi::check_installed(chain, scene, provisioner, None)?;
    csi::follow(chain, scene, provisioner)?;
    check_room(chain, scene, pod, provisioner)
}

fn check_room(chain: &mut Chain<'_>, scene: &Scene<'_>, pod: &PodFacts, driver: &str) -> Outcome {
    if pod.pod.is_scheduled() {
        return Ok(());
    }
    attachment::check_limit(chain, scene, pod, driver)
}
