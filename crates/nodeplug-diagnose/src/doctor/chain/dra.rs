//! The chain of a DRA claim: its allocation, its drivers on the node, and its preparation.
//!
//! Codes: `claim-not-allocated`, `not-registered`, `prepare-fails`.

use nodeplug_wire::proto::registration::DRA_PLUGIN;

use super::driver_pod::{self, DriverPod};
use super::{Chain, Outcome, broken, kubectl, mount, paths, placement, registration, spelling};
use crate::doctor::facts::objects::{Event, ResourceClaim};
use crate::doctor::facts::remote::{DraClaim, Log, PodFacts, Scene, Verdict, has_name};
use crate::doctor::report::{Finding, LinkState};
use crate::doctor::shell::quote;

const LINK: &str = "claim";

pub(super) fn follow_claim(
    chain: &mut Chain<'_>,
    scene: &Scene<'_>,
    pod: &PodFacts,
    facts: &DraClaim,
) -> Outcome {
    let namespace = &pod.pod.metadata.namespace;
    let name = facts.name.as_ref().unwrap_or(&facts.reference);
    let subject = format!("{namespace}/{name}");
    let Some(claim) = chain.need(LINK, &facts.claim)? else {
        let events = chain
            .want(&pod.events)
            .map(Vec::as_slice)
            .unwrap_or_default();
        let failure = Event::latest(events, |event| {
            event.reason == "FailedResourceClaimCreation"
        });
        let finding = Finding::error(
            "claim-not-allocated",
            subject,
            "there is no such ResourceClaim",
            "Create it or its template, or name one of these in the pod:",
        );
        let command = format!(
            "kubectl get resourceclaims,resourceclaimtemplates -n {}",
            quote(namespace)
        );
        return broken(
            LINK,
            finding
                .with_command(command)
                .quoting(failure.map(|event| &event.message)),
        );
    };

    let Some(drivers) = claim.allocated_drivers() else {
        return not_allocated(chain, scene, pod, facts, claim, &subject);
    };
    chain.sound(
        LINK,
        format!(
            "{name} has devices of {}",
            Vec::from_iter(drivers.iter().copied()).join(", ")
        ),
    );
    for driver in drivers.into_iter().filter(|_| scene.has_node()) {
        // A pod that is past this step shows that the kubelet has had the driver.
        let has_served = pod.pod.is_scheduled() && !pod.pod.is_being_prepared();
        let driver_pod = follow_driver(chain, scene, driver, has_served)?;
        if pod.pod.is_being_prepared() {
            check_prepared(chain, pod, driver, driver_pod.as_ref())?;
        }
    }
    Ok(())
}

fn not_allocated(
    chain: &mut Chain<'_>,
    scene: &Scene<'_>,
    pod: &PodFacts,
    facts: &DraClaim,
    claim: &ResourceClaim,
    subject: &str,
) -> Outcome {
    let fault = |message: String, advice: &str, command: &str| {
        broken(
            LINK,
            Finding::error("claim-not-allocated", subject, message, advice)
                .with_command(command.into()),
        )
    };
    if pod.pod.is_scheduled() {
        let message =
            "only the scheduler allocates a claim, and a pod with a nodeName never comes to that";
        return fault(
            message.into(),
            "Make the pod again with a nodeSelector in place of its nodeName:",
            &kubectl::on("get -o yaml", "pod", &pod.pod.metadata),
        );
    }

    let classes = chain.need(LINK, &facts.classes)?;
    for name in claim.classes() {
        let Some(class) = classes.iter().find(|class| class.metadata.name == name) else {
            let nearest = spelling::nearest(
                name,
                classes.iter().map(|class| class.metadata.name.as_str()),
            );
            let message = format!(
                "there is no DeviceClass {name}{}",
                spelling::suggestion(nearest)
            );
            return fault(
                message,
                "Install the driver that brings it, or name one of these:",
                "kubectl get deviceclasses",
            );
        };
        let Some(driver) = class.driver().filter(|_| scene.has_node()) else {
            continue;
        };
        if !chain
            .need(LINK, &scene.node.slices)?
            .iter()
            .any(|slice| slice.spec.driver == driver)
        {
            follow_driver(chain, scene, driver, false)?;
            let message = format!("{driver} has published no devices for {}", scene.node.name);
            return fault(
                message,
                "See that the driver is installed, and read its log. These are published:",
                "kubectl get resourceslices",
            );
        }
    }

    // The scheduler allocates a claim last, so anything else that it lacks leaves this undone too.
    if !pod
        .pod
        .schedulers_words()
        .is_some_and(|words| words.contains("cannot allocate"))
    {
        chain.sound(LINK, "it gets its devices once the pod has a node");
        return Ok(());
    }
    fault(
        "no node has free devices that fit it".into(),
        "Compare the claim with what there is:",
        "kubectl get resourceslices,resourceclaims -A",
    )
}

/// Follows a driver on the scene's node. Gives its pod, if that is known.
pub(super) fn follow_driver<'s, 'a>(
    chain: &mut Chain<'_>,
    scene: &'s Scene<'a>,
    driver: &'s str,
    has_served: bool,
) -> Outcome<Option<DriverPod<'s, 'a>>> {
    let Some(workload) = placement::nearest(scene, scene.serving(driver)) else {
        chain.want(&scene.installed.daemonsets);
        chain.want(&scene.node.pods);
        chain.add(
            driver_pod::LINK,
            LinkState::Unknown,
            format!("found none that names {driver}"),
        );
        chain
            .report
            .add_unconfirmed_once(DRA_PLUGIN, driver, "", "its pod was not found");
        return Ok(None);
    };

    let pod = DriverPod::follow(chain, scene, workload, driver)?;
    // No object shows a DRA driver's registration, so only its log can speak against its paths.
    paths::check_registry(&pod, true)?;
    registration::check_not_refused(&pod)?;
    pod.runs(chain);

    if has_served || workload.log().and_then(Log::verdict) == Some(Verdict::Registered) {
        chain.report.add_healthy_once(DRA_PLUGIN, driver, "");
    } else {
        let reason =
            "its pod runs, but its registration can be seen only on the node, with --image";
        chain
            .report
            .add_unconfirmed_once(DRA_PLUGIN, driver, "", reason);
    }
    Ok(Some(pod))
}

fn check_prepared(
    chain: &mut Chain<'_>,
    pod: &PodFacts,
    driver: &str,
    driver_pod: Option<&DriverPod<'_, '_>>,
) -> Outcome {
    const LINK: &str = "preparation";
    let events = chain
        .want(&pod.events)
        .map(Vec::as_slice)
        .unwrap_or_default();
    let Some(event) = Event::latest(events, |event| {
        event.reason == "FailedPrepareDynamicResources" && !event.is_before_sandbox(events)
    }) else {
        return Ok(());
    };

    let is_unknown_to_kubelet =
        event.message.contains("not registered") || event.message.contains("list of registered");
    if !is_unknown_to_kubelet {
        let finding = Finding::error(
            "prepare-fails",
            driver,
            "the kubelet cannot prepare the claim's devices",
            "Mend what the driver names. The kubelet tries again by itself.",
        );
        return broken(LINK, finding.quoting([&event.message]).about(driver));
    }
    if !has_name(&event.message, driver) {
        return Ok(());
    }
    if mount::is_older_than(event, driver_pod) {
        return chain.open(LINK, mount::NOT_TRIED_AGAIN);
    }

    let message = "the kubelet does not know this DRA driver";
    let finding = match driver_pod {
        Some(driver_pod) => {
            paths::check_registry(driver_pod, false)?;
            Finding::error(
                "not-registered",
                driver,
                message,
                "--image finds out why. To have it register again:",
            )
            .with_command(driver_pod.restart())
        }
        None => Finding::error(
            "not-registered",
            driver,
            message,
            "Install or start it on this node.",
        ),
    };
    broken(LINK, finding.quoting([&event.message]).about(driver))
}
