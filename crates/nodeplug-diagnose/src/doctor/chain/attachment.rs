//! The link of the VolumeAttachment, and the node's limit on those.
//!
//! Codes: `volume-limit-reached`, `attachment-not-served`, `attach-fails`.

use std::collections::BTreeSet;

use nodeplug_kube::survey::Source;

use super::csidriver::{self, Attaching};
use super::{Chain, Outcome, age, broken, kubectl, mount};
use crate::doctor::facts::objects::{VolumeAttachment, seconds};
use crate::doctor::facts::remote::{CsiVolume, PodFacts, Scene, VolumeFacts};
use crate::doctor::report::Finding;
use crate::doctor::shell::quote;

const LINK: &str = "attachment";
/// How many seconds a controller gets to take a step, and a cloud to attach a disk.
const REACTS_WITHIN: i64 = 5;
const ATTACHES_WITHIN: i64 = 120;

/// Finds a pod whose volumes of `driver` would take the node over its limit.
pub(super) fn check_limit(
    chain: &mut Chain<'_>,
    scene: &Scene<'_>,
    pod: &PodFacts,
    driver: &str,
) -> Outcome {
    let entry = scene.node.listed_driver(driver);
    let Some(limit) = entry.and_then(|entry| entry.allocatable.as_ref()?.count) else {
        return Ok(());
    };

    let pod_name = pod.pod.metadata.full_name();
    let mut of_others = BTreeSet::new();
    for used in chain.need("volume limit", &scene.node.uses)? {
        let used_driver = match &used.source {
            Source::Csi(name) => name,
            Source::InTree(plugin) | Source::Untranslatable(plugin) => plugin.driver(),
            Source::Removed(_) => continue,
        };
        // An inline CSI volume does not count. Its name has its pod's in it.
        let is_inline_csi = used.source.plugin().is_none() && used.volume.contains(':');
        if used_driver == driver && used.pod != pod_name && !is_inline_csi {
            of_others.insert(used.volume.as_str());
        }
    }
    let own = pod
        .volumes
        .iter()
        .filter_map(VolumeFacts::csi)
        .filter(|volume| volume.driver == driver && volume.handle.is_some());
    // A claim that waits for its node has no volume yet.
    let unbound = pod
        .volumes
        .iter()
        .filter(|volume| volume.backend.is_none() && volume.is_to_be_made_by(driver))
        .count();
    let added = own
        .filter(|volume| !of_others.contains(volume.name.as_str()))
        .count()
        + unbound;
    if added == 0 || of_others.len() + added <= usize::try_from(limit).unwrap_or(0) {
        return Ok(());
    }

    let node = &scene.node.name;
    let message = format!(
        "{node} takes {limit} of its volumes at most. Other pods there have {}, and this one needs {added}",
        of_others.len()
    );
    let advice = "Add a node, raise the driver's limit, or move one of the node's pods:";
    let command = format!(
        "kubectl get pods -A --field-selector {}",
        quote(format!("spec.nodeName={node}"))
    );
    broken(
        "volume limit",
        Finding::error("volume-limit-reached", driver, message, advice)
            .with_command(command)
            .about(driver),
    )
}

/// For a pod that waits for its volumes.
pub(super) fn check(
    chain: &mut Chain<'_>,
    scene: &Scene<'_>,
    pod: &PodFacts,
    facts: &VolumeFacts,
    volume: &CsiVolume,
    attaching: Attaching,
) -> Outcome {
    if attaching == Attaching::NotNeeded || volume.handle.is_none() {
        return Ok(());
    }
    let attachment = chain.need(LINK, &facts.attachment)?;
    match attachment {
        Some(attachment) if attachment.status.attached => {
            chain.sound(
                LINK,
                format!("the volume is attached to {}", scene.node.name),
            );
            return Ok(());
        }
        None if attaching == Attaching::Unknown => return Ok(()),
        _ => {}
    }

    // A pod that was given its node by hand has passed no scheduler.
    check_limit(chain, scene, pod, &volume.driver)?;
    match attachment {
        Some(attachment) => not_attached(chain, scene, attachment, &volume.driver, attaching),
        None => no_attachment(chain, scene, pod, volume),
    }
}

fn not_attached(
    chain: &mut Chain<'_>,
    scene: &Scene<'_>,
    attachment: &VolumeAttachment,
    driver: &str,
    attaching: Attaching,
) -> Outcome {
    let show = format!(
        "kubectl describe volumeattachment {}",
        quote(&attachment.metadata.name)
    );
    if let Some(error) = &attachment.status.attach_error {
        let finding = Finding::error(
            "attach-fails",
            driver,
            "its controller cannot attach the volume",
            "Mend what it names. It tries again by itself.",
        );
        return broken(LINK, finding.quoting([&error.message]).about(driver));
    }

    // An attacher adds its finalizer before it calls the driver.
    let is_taken_up = !attachment.metadata.finalizers.is_empty();
    let waited = seconds(
        attachment.metadata.creation_timestamp.unwrap_or(scene.now),
        scene.now,
    );
    if is_taken_up && waited < ATTACHES_WITHIN {
        return chain.open(
            LINK,
            format!(
                "the driver has been attaching the volume for {}",
                age(waited)
            ),
        );
    }
    if attaching == Attaching::Assumed && !is_taken_up {
        let consequence = "so the pod waits for an attachment that nobody serves";
        return broken(
            csidriver::LINK,
            csidriver::missing(
                driver,
                consequence,
                "it attaches nothing",
                &["attachRequired: false"],
            ),
        );
    }

    let state = if is_taken_up {
        "its controller has not finished"
    } else {
        "no attacher has taken up"
    };
    let message = format!("{state} the volume's VolumeAttachment in {}", age(waited));
    let advice = "See that the driver's controller runs, with its csi-attacher. A driver that attaches nothing needs attachRequired: false in its CSIDriver.";
    broken(
        LINK,
        Finding::error("attachment-not-served", driver, message, advice)
            .with_command(show)
            .about(driver),
    )
}

fn no_attachment(
    chain: &mut Chain<'_>,
    scene: &Scene<'_>,
    pod: &PodFacts,
    volume: &CsiVolume,
) -> Outcome {
    let driver = &volume.driver;
    if let Some(event) = mount::failure(chain, pod, &volume.name, &["FailedAttachVolume"]) {
        let advice = "If another node has the volume, stop the pod that uses it there:";
        let finding = Finding::error(
            "attach-fails",
            driver,
            "Kubernetes does not ask for the volume to be attached",
            advice,
        );
        return broken(
            LINK,
            finding
                .with_command("kubectl get volumeattachments".into())
                .quoting([&event.message])
                .about(driver),
        );
    }

    let waited = seconds(
        pod.pod.metadata.creation_timestamp.unwrap_or(scene.now),
        scene.now,
    );
    if waited < REACTS_WITHIN {
        return chain.open(
            LINK,
            "the pod is new, and its volume has no VolumeAttachment yet",
        );
    }
    let message = format!("the volume has had no VolumeAttachment for {}", age(waited));
    let finding = Finding::error(
        "attachment-not-served",
        driver,
        message,
        "See that the controller manager runs, and what it says of the pod:",
    );
    broken(
        LINK,
        finding
            .with_command(kubectl::on("describe", "pod", &pod.pod.metadata))
            .about(driver),
    )
}
