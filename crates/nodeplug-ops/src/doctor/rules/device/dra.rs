//! Checks a ResourceClaim: its allocation, its drivers on the node, and the preparation of its
//! devices.
//!
//! Codes: `claim-not-allocated`, `prepare-fails`.

use nodeplug_util::spelling;
use nodeplug_wire::proto::registration::DRA_PLUGIN;

use crate::doctor::facts::objects::{
    DeviceClass, Event, RETRY_SECONDS, ResourceClaim, seconds_since,
};
use crate::doctor::facts::{
    DraClaim, NodeContext, PodFacts, RegistrationState, Stage, contains_whole_name,
};
use crate::doctor::report::{Finding, Fix, LinkState, Stall};
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link};
use crate::doctor::rules::kubectl;
use crate::doctor::rules::plugin::driver_pod::{self, DriverPod};
use crate::doctor::rules::plugin::instance::{Instance, Presence};
use crate::doctor::rules::plugin::{directories, placement, registration};
use crate::doctor::rules::volume::mount;
use crate::doctor::shell::quote;

const LINK: &str = "claim";

pub(crate) fn check_claim(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    facts: &DraClaim,
) -> ChainResult {
    let namespace = &pod.pod.metadata.namespace;
    let name = facts.name.as_ref().unwrap_or(&facts.name_in_pod);
    let subject = format!("{namespace}/{name}");
    let Some(claim) = chain.require(LINK, &facts.claim)? else {
        let failure = Event::latest_of(chain.events(&pod.events), &["FailedResourceClaimCreation"]);
        let age = seconds_since(pod.pod.metadata.creation_timestamp, context.now);
        if facts.name.is_none() && failure.is_none() && age < RETRY_SECONDS {
            return chain.stop_as_inconclusive(
                LINK,
                "the claim has not been created from its template yet",
            );
        }
        let finding = Finding::error(
            "claim-not-allocated",
            subject,
            "the ResourceClaim does not exist",
            "Create the claim or its template, or change the pod to use an existing one:",
        );
        let command = format!(
            "kubectl get resourceclaims,resourceclaimtemplates -n {}",
            quote(namespace)
        );
        return fail_link(
            LINK,
            finding
                .with_command(command)
                .with_evidence(failure.map(|event| &event.message)),
        );
    };

    let Some(drivers) = claim.allocated_drivers() else {
        return diagnose_unallocated_claim(chain, context, pod, claim, &subject);
    };
    chain.pass_link(
        LINK,
        format!(
            "{name} is allocated devices from {}",
            Vec::from_iter(drivers.iter().copied()).join(", ")
        ),
    );
    for driver in drivers.into_iter().filter(|_| context.has_node()) {
        // If the kubelet has already prepared the pod's devices, the driver must have been
        // registered with the kubelet.
        let is_known_registered = pod.pod.is_scheduled() && !pod.pod.is_being_prepared();
        let driver_pod = check_driver(chain, context, driver, is_known_registered)?;
        if pod.pod.is_being_prepared() {
            check_prepared(chain, context, pod, driver, driver_pod.as_ref())?;
        }
    }
    Ok(())
}

fn diagnose_unallocated_claim(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    claim: &ResourceClaim,
    subject: &str,
) -> ChainResult {
    let fail_as_unallocated = |message: String, advice: &str, command: &str| {
        fail_link(
            LINK,
            Finding::error("claim-not-allocated", subject, message, advice)
                .with_command(command.into()),
        )
    };
    if pod.pod.is_scheduled() {
        let message =
            "only the scheduler allocates claims, but the pod sets nodeName and bypasses it";
        let fix = match kubectl::edit_template(&pod.pod) {
            Some(command) => Fix::with_command(
                "Replace nodeName with a nodeSelector in the workload's pod template:",
                command,
            ),
            None => Fix::with_command(
                "Recreate the pod with a nodeSelector instead of nodeName. To get its manifest:",
                kubectl::command("get -o yaml", "pod", &pod.pod.metadata),
            ),
        };
        let stall = Stall::new(
            Stage::Scheduling,
            pod.pod.metadata.creation_timestamp,
            context.now,
        );
        return fail_link(
            LINK,
            Finding::error("claim-not-allocated", subject, message, fix).with_stall(stall),
        );
    }

    let classes = chain.require(LINK, &pod.device_classes)?;
    for name in claim.required_device_classes() {
        let Some(class) = classes.iter().find(|class| class.metadata.name == name) else {
            let similar_name = spelling::closest_match(
                name,
                classes.iter().map(|class| class.metadata.name.as_str()),
            );
            let message = format!(
                "the DeviceClass {name} does not exist{}",
                spelling::did_you_mean(similar_name)
            );
            return fail_as_unallocated(
                message,
                "Install the driver that provides the class, or change the claim to use an \
                 existing one:",
                "kubectl get deviceclasses",
            );
        };
        check_devices_are_published(chain, context, pod, class, subject)?;
    }
    check_scheduler_message(chain, pod, subject)
}

/// Checks an extended resource that DRA serves with the devices of `class`.
pub(crate) fn check_extended_resource(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    class: &DeviceClass,
    resource: &str,
) -> ChainResult {
    chain.pass_link(
        "class",
        format!("DRA serves it with the DeviceClass {}", class.metadata.name),
    );
    check_devices_are_published(chain, context, pod, class, resource)?;
    check_scheduler_message(chain, pod, resource)
}

/// Fails if the class's driver has published no devices that the node can use.
fn check_devices_are_published(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    class: &DeviceClass,
    subject: &str,
) -> ChainResult {
    let Some(driver) = class.driver().filter(|_| context.has_node()) else {
        return Ok(());
    };
    let local = chain.require(LINK, &context.node.slices)?;
    let shared = chain.require(LINK, &pod.shared_slices)?;
    if local
        .iter()
        .chain(shared)
        .any(|slice| slice.spec.driver == driver)
    {
        return Ok(());
    }
    check_driver(chain, context, driver, false)?;
    let message = format!(
        "{driver} has published no devices for {}",
        context.node.name
    );
    let fix = Fix::with_command(
        "Check that the driver is installed, and check its log. To list the published devices:",
        "kubectl get resourceslices",
    );
    fail_link(
        LINK,
        Finding::error("claim-not-allocated", subject, message, fix),
    )
}

fn check_scheduler_message(chain: &mut Chain<'_>, pod: &PodFacts, subject: &str) -> ChainResult {
    // The scheduler allocates a claim last, so the claim also stays unallocated when the pod is
    // unschedulable for any other reason.
    if !pod
        .pod
        .scheduler_message()
        .is_some_and(|message| message.contains("cannot allocate"))
    {
        chain.pass_link(LINK, "will be allocated once the pod is scheduled");
        return Ok(());
    }
    let fix = Fix::with_command(
        "Compare the claim with the published devices and the other claims:",
        "kubectl get resourceslices,resourceclaims -A",
    );
    let finding = Finding::error(
        "claim-not-allocated",
        subject,
        "no node has free devices that match the claim",
        fix,
    );
    let holders = pod.allocated_claims.iter().filter_map(|claim| {
        let device = claim.status.allocation.as_ref()?.devices.results.first()?;
        let user = claim
            .status
            .reserved_for
            .first()
            .map_or("no pod".to_owned(), |it| format!("the pod {}", it.name));
        Some(format!(
            "the device {} of {} is allocated to the claim {}, which {user} uses",
            device.device,
            device.driver,
            claim.metadata.full_name()
        ))
    });
    fail_link(
        LINK,
        finding
            .with_evidence(pod.pod.scheduler_message())
            .with_evidence(holders),
    )
}

/// Checks a DRA driver on the node. Returns the driver's pod, if it is known.
pub(crate) fn check_driver<'s, 'a>(
    chain: &mut Chain<'_>,
    context: &'s NodeContext<'a>,
    driver: &'s str,
    is_known_registered: bool,
) -> ChainResult<Option<DriverPod<'s, 'a>>> {
    let Some(workload) = placement::select_workload(context, context.device_workloads(driver))
    else {
        chain.ok_or_record_skipped(&context.installed.daemonsets);
        chain.ok_or_record_skipped(&context.node.pods);
        chain.add_link(
            driver_pod::LINK,
            LinkState::Unknown,
            format!("no pod was found for {driver}"),
        );
        chain
            .report
            .add_unconfirmed_once(DRA_PLUGIN, driver, "", "its pod was not found");
        return Ok(None);
    };

    let pod = DriverPod::check_until_running(chain, context, workload, driver)?;
    // No API object records a DRA driver's registration, so assume that the driver may be
    // registered. Its registry path is then reported as wrong only if its log shows that the
    // kubelet has never called it.
    directories::check_registry(&pod, true)?;
    registration::check_not_refused(&pod)?;
    pod.report_running(chain);

    if is_known_registered || pod.registration_state() == Some(RegistrationState::Registered) {
        chain.report.add_healthy_once(DRA_PLUGIN, driver, "");
    } else {
        let reason = "its pod is running, but its registration can only be checked on the node, \
                      with --image";
        chain
            .report
            .add_unconfirmed_once(DRA_PLUGIN, driver, "", reason);
    }
    Ok(Some(pod))
}

fn check_prepared(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    pod: &PodFacts,
    driver: &str,
    driver_pod: Option<&DriverPod<'_, '_>>,
) -> ChainResult {
    const LINK: &str = "preparation";
    let events = chain.events(&pod.events);
    let Some(event) = Event::latest(events, |event| {
        event.reason == "FailedPrepareDynamicResources"
            && !event.is_superseded_by_later_startup_step(events)
    }) else {
        return Ok(());
    };

    let is_unknown_to_kubelet =
        event.message.contains("not registered") || event.message.contains("list of registered");
    if !is_unknown_to_kubelet {
        let finding = Finding::error(
            "prepare-fails",
            driver,
            "the kubelet failed to prepare the claim's devices",
            "Fix the error that the driver reports above. The kubelet retries on its own.",
        );
        return fail_link(
            LINK,
            finding
                .with_evidence([&event.message])
                .with_plugin(driver)
                .with_stall(Stall::new(
                    Stage::DevicePreparation,
                    event.first_time(),
                    context.now,
                )),
        );
    }
    if !contains_whole_name(&event.message, driver) {
        return Ok(());
    }
    if mount::predates_registration(event, driver_pod) {
        return chain.stop_as_inconclusive(LINK, mount::NOT_RETRIED_YET);
    }

    let node = &context.node.name;
    let plugin = match driver_pod {
        Some(driver_pod) => {
            directories::check_registry(driver_pod, false)?;
            driver_pod.instance()
        }
        None => Instance::new(driver, Presence::NotFound { node }),
    };
    fail_link(
        LINK,
        registration::not_registered_finding(&plugin, &event.message),
    )
}
