//! The link of a PersistentVolumeClaim: whether it has a volume, and if not, who should give it one.
//!
//! Code: `claim-not-bound`.

use super::{Chain, Outcome, broken, kubectl, spelling};
use crate::doctor::facts::objects::{Claim, Event, Pod, StorageClass, seconds};
use crate::doctor::facts::remote::{ClaimFacts, Scene};
use crate::doctor::report::Finding;
use crate::doctor::shell::quote;

const LINK: &str = "claim";
/// The controller looks at every claim once in 15 seconds, and may need two rounds.
const BOUND_WITHIN: i64 = 30;

/// The states in which a claim is not at fault.
pub(super) enum State<'a> {
    Bound,
    /// It gets its volume from this provisioner once the pod has a node.
    WaitsForNode {
        provisioner: &'a str,
    },
}

pub(super) fn check<'f>(
    chain: &mut Chain<'_>,
    scene: &Scene<'_>,
    pod: &Pod,
    facts: &'f ClaimFacts,
) -> Outcome<State<'f>> {
    let name = &facts.name;
    let namespace = &pod.metadata.namespace;
    let Some(claim) = chain.need(LINK, &facts.claim)? else {
        let finding = Finding::error(
            "claim-not-bound",
            format!("{namespace}/{name}"),
            "there is no such claim",
            "Create it, or name one of these in the pod:",
        );
        return broken(
            LINK,
            finding.with_command(format!("kubectl get pvc -n {}", quote(namespace))),
        );
    };

    let volume = &claim.spec.volume_name;
    if claim.status.phase == "Bound" {
        chain.sound(LINK, format!("{name} is bound to {volume}"));
        return Ok(State::Bound);
    }

    let events = chain
        .want(&facts.events)
        .map(Vec::as_slice)
        .unwrap_or_default();
    if !volume.is_empty() {
        let mismatch = Event::latest(events, Event::is_warning).map(|event| &event.message);
        let created = claim.metadata.creation_timestamp;
        let is_new = created.is_some_and(|time| seconds(time, scene.now) < BOUND_WITHIN);
        if is_new && mismatch.is_none() && matches!(facts.volume, Ok(Some(_))) {
            return chain.open(
                LINK,
                format!("{name} is new, and is not bound to {volume} yet"),
            );
        }

        let why = match &facts.volume {
            Ok(None) => "does not exist",
            _ => "does not fit it, or is another claim's",
        };
        let finding = not_bound(
            claim,
            format!("it names the PersistentVolume {volume}, which {why}"),
            "Create or correct that volume:",
        );
        return broken(
            LINK,
            finding
                .with_command(format!("kubectl describe pv {}", quote(volume)))
                .quoting(mismatch),
        );
    }

    let class = find_class(chain, claim, facts)?;
    let is_provisioning = events
        .iter()
        .any(|event| event.reason.contains("Provisioning"));
    let has_no_volume_to_bind = pod
        .schedulers_words()
        .is_some_and(|words| words.contains("available persistent volumes"));
    if class.waits_for_pod() && !is_provisioning && !pod.is_scheduled() && !has_no_volume_to_bind {
        chain.sound(
            LINK,
            format!("{name} gets its volume once the pod has a node"),
        );
        return Ok(State::WaitsForNode {
            provisioner: &class.provisioner,
        });
    }
    broken(LINK, not_provisioned(scene, pod, claim, class, events))
}

fn find_class<'f>(
    chain: &mut Chain<'_>,
    claim: &Claim,
    facts: &'f ClaimFacts,
) -> Outcome<&'f StorageClass> {
    let name = &claim.spec.storage_class_name;
    let lack = |message: String| {
        let advice =
            "Create a PersistentVolume for it, or make the claim again with one of these classes:";
        broken(
            LINK,
            not_bound(claim, message, advice).with_command("kubectl get storageclasses".into()),
        )
    };
    if name.is_empty() {
        return lack("it has no StorageClass, and no PersistentVolume fits it".into());
    }
    let Some(classes) = chain.want(&facts.classes) else {
        return lack(format!("its StorageClass {name} has given it no volume"));
    };

    match classes.iter().find(|class| class.metadata.name == *name) {
        Some(class) => Ok(class),
        None => {
            let nearest = spelling::nearest(
                name,
                classes.iter().map(|class| class.metadata.name.as_str()),
            );
            lack(format!(
                "there is no StorageClass {name}, and no PersistentVolume fits it{}",
                spelling::suggestion(nearest)
            ))
        }
    }
}

fn not_provisioned(
    scene: &Scene<'_>,
    pod: &Pod,
    claim: &Claim,
    class: &StorageClass,
    events: &[Event],
) -> Finding {
    let (class_name, provisioner) = (&class.metadata.name, &class.provisioner);
    let describe = kubectl::on("describe", "pvc", &claim.metadata);

    if let Some(failure) = Event::latest(events, Event::is_warning) {
        let finding = not_bound(
            claim,
            format!("{provisioner} cannot make its volume"),
            "Mend what it names. It tries again by itself.",
        );
        return finding.quoting([&failure.message]);
    }
    if class.waits_for_pod() && pod.is_scheduled() {
        let message = format!(
            "the StorageClass {class_name} waits for the scheduler, and a pod with a nodeName never comes to that"
        );
        return not_bound(
            claim,
            message,
            "Make the pod again with a nodeSelector in place of its nodeName.",
        );
    }
    if provisioner == "kubernetes.io/no-provisioner" {
        let message =
            format!("the StorageClass {class_name} makes no volumes, and no PersistentVolume fits");
        return not_bound(
            claim,
            message,
            "Create one of that class, size and access mode:",
        )
        .with_command("kubectl get pv".into());
    }
    if events.iter().any(|event| event.reason == "Provisioning") {
        let message = format!("{provisioner} has started to make its volume, and has not finished");
        return not_bound(
            claim,
            message,
            "If it stays so, read the log of the driver's controller.",
        )
        .with_command(describe);
    }

    let known = scene.csi_drivers();
    let nearest = spelling::nearest(provisioner, known.iter().copied())
        .filter(|_| !known.contains(provisioner.as_str()));
    let message = format!(
        "the StorageClass {class_name} has the provisioner {provisioner}, and none of that name has answered{}",
        spelling::suggestion(nearest)
    );
    not_bound(claim, message, "See that the name is right, and that the driver's controller runs with its csi-provisioner:").with_command(describe)
}

fn not_bound(claim: &Claim, message: String, advice: &str) -> Finding {
    Finding::error(
        "claim-not-bound",
        claim.metadata.full_name(),
        message,
        advice,
    )
}
