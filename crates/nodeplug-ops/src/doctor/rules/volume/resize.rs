//! Checks that a bound claim has the size and the VolumeAttributesClass that it requests.
//!
//! Code: `resize-stuck`.

use super::controller::Awaited;
use crate::doctor::facts::objects::{Claim, Condition, Event, RETRY_SECONDS, seconds_since};
use crate::doctor::facts::{ClaimFacts, NodeContext, Sidecar, Stage, driver_of};
use crate::doctor::report::{Finding, Stall};
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link};
use crate::doctor::rules::known_errors;

const LINK: &str = "resize";
const CODE: &str = "resize-stuck";
/// The seconds allowed for each half of a resize. The kubelet notices one only at its next pod sync.
const RESIZE_SECONDS: i64 = 180;

/// `pod_events` are those of the pod that uses the claim, which is where the kubelet reports errors.
pub(crate) fn check(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    facts: &ClaimFacts,
    pod_events: &[Event],
) -> ChainResult {
    let Some(claim) = facts.known_claim() else {
        return Ok(());
    };
    if !claim.is_being_resized() {
        return check_modification(chain, context, claim, facts);
    }
    let events = chain.events(&facts.events);
    let condition =
        |kind: &str| Condition::find(&claim.status.conditions, kind).filter(|it| it.is_true());
    let status = claim
        .status
        .allocated_resource_statuses
        .get("storage")
        .map_or("", String::as_str);
    let on_node = condition("FileSystemResizePending");
    let is_nodes_turn = on_node.is_some() || status.starts_with("Node");

    let started = Event::latest_of(events, &["ExternalExpanding"]).and_then(Event::first_time);
    let since = on_node
        .or(condition("Resizing"))
        .and_then(|it| it.last_transition_time)
        .or(started);
    let volume_mention = format!("\"{}\"", claim.spec.volume_name);
    let is_failure = |event: &Event| {
        ["VolumeResizeFailed", "FileSystemResizeFailed"].contains(&event.reason.as_str())
    };
    let of_pod = Event::latest(pod_events, |it| {
        is_failure(it) && it.message.contains(&volume_mention)
    });
    // An error of the controller is obsolete once it is the node's turn.
    let of_claim = Event::latest(events, |it| {
        is_failure(it) && (!is_nodes_turn || it.time() > since)
    });
    let of_condition = condition("NodeResizeError").or(condition("ControllerResizeError"));
    let error = of_condition
        .map(|it| &it.message)
        .or(of_pod.or(of_claim).map(|it| &it.message));

    let summary = format!(
        "the claim {} requests {}, but still has {}",
        facts.full_name(),
        claim.spec.resources.requests,
        claim.status.capacity
    );
    let mut stall = Stall::new(Stage::Resize, since, context.now);
    if is_nodes_turn {
        stall = stall.waiting_for("the kubelet");
    }
    // No component retries an infeasible resize.
    if status.ends_with("Infeasible") {
        stall.waits_for = None;
    }
    let driver = facts
        .known_volume()
        .and_then(driver_of)
        .unwrap_or("its volume plugin");
    if let Some(error) = error {
        let place = if is_nodes_turn {
            "the file system on the node"
        } else {
            "the volume"
        };
        let advice = if status.ends_with("Infeasible") && !is_nodes_turn {
            "The driver cannot provide this size. Lower the claim's request, to no less than its current size."
        } else if status.ends_with("Infeasible") {
            "The driver has refused this size on the node, and the node does not try again. Fix the error above, and then change the claim's request to start a new resize."
        } else {
            "Fix the error above. If the driver can only expand a volume that is not in use, stop the claim's pods. Kubernetes retries on its own."
        };
        let finding = Finding::error(
            CODE,
            driver,
            format!("{summary}: {driver} failed to expand {place}"),
            advice,
        );
        return fail_link(
            LINK,
            known_errors::explain(finding, error, &facts.namespace).with_stall(stall),
        );
    }

    let is_mounted = facts
        .users
        .as_ref()
        .map_or(true, |users| users.iter().any(|it| it.is_active()));
    if is_nodes_turn && !is_mounted {
        chain.pass_link(
            LINK,
            "the file system will be expanded when a pod mounts the volume",
        );
        return Ok(());
    }
    let has_started = is_nodes_turn || condition("Resizing").is_some();
    let allowed = if has_started {
        RESIZE_SECONDS
    } else {
        RETRY_SECONDS
    };
    // Without a condition or an event, the request is older than the hour for which events are kept.
    if since.is_some() && seconds_since(since, context.now) < allowed {
        return chain.stop_as_inconclusive(LINK, format!("{} is being expanded", facts.name));
    }

    let volume_size = facts
        .known_volume()
        .and_then(|volume| volume.spec.capacity.bytes());
    let finding = if is_nodes_turn {
        let advice = "Restart the pod that uses the claim, because some drivers expand a file system only when they mount it. If that does not help, read the log of the driver's node plugin.";
        Finding::error(CODE, driver, format!("{summary}: the volume is larger now, but the kubelet has not expanded its file system"), advice).with_stall(stall)
    } else if !has_started && volume_size >= claim.spec.resources.requests.bytes() {
        let message = format!(
            "{summary}: its PersistentVolume's capacity was raised by hand, so the resizer assumes that the volume is already expanded"
        );
        let advice = format!(
            "Set the capacity of {} back to {}, or request a larger size in the claim.",
            claim.spec.volume_name, claim.status.capacity
        );
        Finding::error(
            CODE,
            format!("PersistentVolume {}", claim.spec.volume_name),
            message,
            advice,
        )
        .with_stall(stall)
    } else {
        let state = if has_started {
            "the resize has not finished"
        } else {
            "no resizer has picked up the request"
        };
        let advice = "Check that the driver supports expansion, and that its controller is running with its csi-resizer sidecar.";
        let symptom =
            Finding::error(CODE, driver, format!("{summary}: {state}"), advice).with_stall(stall);
        Awaited {
            facts: &facts.controller,
            driver,
            sidecar: Sidecar::Resizer,
            object: &facts.full_name(),
        }
        .explain(chain, context, symptom)
    };
    fail_link(LINK, finding)
}

fn check_modification(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    claim: &Claim,
    facts: &ClaimFacts,
) -> ChainResult {
    if !claim.is_being_modified() {
        return Ok(());
    }
    let modification = claim.status.modify_volume_status.as_ref();
    let class = modification.map_or(&claim.spec.volume_attributes_class_name, |it| {
        &it.target_volume_attributes_class_name
    });
    let condition = |kind: &str| Condition::find(&claim.status.conditions, kind);
    let event = Event::latest_of(chain.events(&facts.events), &["VolumeModifyFailed"]);
    let error = condition("ModifyVolumeError")
        .map(|it| &it.message)
        .or(event.map(|it| &it.message));
    let since = condition("ModifyingVolume").and_then(|it| it.last_transition_time);

    let state = match modification.map(|it| it.status.as_str()) {
        Some("Pending") => "that class does not exist",
        Some("InProgress")
            if error.is_none()
                && since.is_some()
                && seconds_since(since, context.now) < RESIZE_SECONDS =>
        {
            return chain
                .stop_as_inconclusive(LINK, format!("{class} is being applied to {}", facts.name));
        }
        Some(_) => "the driver has not applied it",
        None => "no resizer has picked up the request",
    };
    let message = format!(
        "the claim {} requests the VolumeAttributesClass {class}, but {state}",
        facts.full_name()
    );
    let advice = "Check that the class exists, that the driver accepts its parameters, and that the driver's csi-resizer sidecar is running.";
    let finding = Finding::error(
        CODE,
        format!("VolumeAttributesClass {class}"),
        message,
        advice,
    );
    let finding =
        finding
            .with_evidence(error)
            .with_stall(Stall::new(Stage::Resize, since, context.now));
    let driver = facts.known_volume().and_then(driver_of);
    let Some(driver) = driver.filter(|_| modification.is_none()) else {
        return fail_link(LINK, finding);
    };
    let resizer = Awaited {
        facts: &facts.controller,
        driver,
        sidecar: Sidecar::Resizer,
        object: &facts.full_name(),
    };
    fail_link(LINK, resizer.explain(chain, context, finding))
}
