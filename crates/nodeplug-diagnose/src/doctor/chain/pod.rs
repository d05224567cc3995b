//! All the chains of one pod, and its own state where none of those explains it.
//!
//! Code: `pod-stuck`.

use super::node::question_about;
use super::{Chain, Outcome, broken, csi, device, dra, follow, kubectl, readiness, taints, volume};
use crate::doctor::facts::objects::{Event, Pod, STARTS_WITHIN, seconds};
use crate::doctor::facts::remote::{PodFacts, Scene};
use crate::doctor::report::{Finding, Report};

const LINK: &str = "state";
/// How many seconds after its grace period a deleted pod should be gone.
const GONE_WITHIN: i64 = 30;

/// What the links of a pod's node have shown.
#[derive(PartialEq)]
enum NodeState {
    Sound,
    /// A start-up taint keeps the pod off it.
    Tainted,
    /// There is nothing more to learn of it.
    Down,
}

pub(crate) fn check(scene: &Scene<'_>, facts: &PodFacts, report: &mut Report) {
    let mut is_explained = false;
    if depends_on_node(&facts.pod) {
        let node = check_node(scene, &facts.pod, report);
        if node == NodeState::Down {
            return;
        }
        is_explained = check_dependencies(scene, facts, report) || node == NodeState::Tainted;
        if let Some(question) = question_about(scene, &facts.pod) {
            is_explained |= question.ask(scene, report);
        }
    }
    if !is_explained {
        follow(report, "pod", |chain| check_state(chain, scene, facts));
    }
}

/// For one of the pods that have not started on a node that is ready.
pub(super) fn check_waiting(scene: &Scene<'_>, facts: &PodFacts, report: &mut Report) {
    let created = facts.pod.metadata.creation_timestamp.unwrap_or(scene.now);
    let is_late = seconds(created, scene.now) > STARTS_WITHIN;
    if !check_dependencies(scene, facts, report) && is_late {
        follow(report, "pod", |chain| check_state(chain, scene, facts));
    }
}

/// A pod that has run to its end needs nothing more, unless it still has to be unmounted.
fn depends_on_node(pod: &Pod) -> bool {
    let was_admitted = pod.container_statuses().any(|status| {
        status
            .last_exit()
            .is_some_and(|exit| exit.started_at.is_some())
    });
    !pod.has_ended() || pod.is_being_deleted() || !was_admitted
}

fn check_node(scene: &Scene<'_>, pod: &Pod, report: &mut Report) -> NodeState {
    if !scene.has_node() {
        return NodeState::Sound;
    }
    let mut of = format!("node {}", scene.node.name);
    if !pod.is_scheduled() {
        of += ", which comes nearest to taking the pod";
    }
    if follow(report, &of, |chain| readiness::check(chain, scene)) {
        return NodeState::Down;
    }

    let mut state = NodeState::Sound;
    for taint in taints::for_start_up(scene) {
        if pod.is_scheduled() || pod.spec.tolerates(taint) {
            continue;
        }
        state = NodeState::Tainted;
        follow(report, &of, |_| taints::report(scene, taint));

        if let Some(driver) = taints::awaited_driver(scene, taint)
            && scene.node.listed_driver(driver).is_none()
        {
            follow(report, format!("CSI driver {driver}"), |chain| {
                csi::check_installed(chain, scene, driver, None)?;
                csi::follow(chain, scene, driver).map(drop)
            });
        }
    }
    state
}

/// Follows each volume, resource and claim. Tells whether any is broken.
fn check_dependencies(scene: &Scene<'_>, facts: &PodFacts, report: &mut Report) -> bool {
    let pod = &facts.pod;
    let mut is_broken = false;
    for volume in &facts.volumes {
        is_broken |= follow(report, format!("volume {}", volume.name), |chain| {
            volume::follow(chain, scene, facts, volume)
        });
    }
    if scene.has_node() && pod.status.extended_resource_claim_status.is_none() {
        for (resource, wanted) in pod.spec.devices() {
            is_broken |= follow(report, format!("resource {resource}"), |chain| {
                device::follow_request(chain, scene, pod, resource, wanted)
            });
        }
    }
    for claim in &facts.claims {
        is_broken |= follow(report, format!("claim {}", claim.reference), |chain| {
            dra::follow_claim(chain, scene, facts, claim)
        });
    }
    is_broken
}

fn check_state(chain: &mut Chain<'_>, scene: &Scene<'_>, facts: &PodFacts) -> Outcome {
    let pod = &facts.pod;
    let stuck = |why: &str, evidence: Option<&str>| {
        let message = format!("{why}, and no fault of a plugin was found that explains it");
        let finding = Finding::warning(
            "pod-stuck",
            pod.metadata.full_name(),
            message,
            "See what the pod's events say:",
        );
        broken(
            LINK,
            finding
                .with_command(kubectl::on("describe", "pod", &pod.metadata))
                .quoting(evidence),
        )
    };

    if let Some(deadline) = pod.metadata.deletion_timestamp
        && seconds(deadline, scene.now) > GONE_WITHIN
    {
        return stuck("it is deleted and does not go", None);
    }
    if pod.status.phase == "Failed" {
        return stuck(
            "it has failed",
            Some(pod.status.message.as_str()).filter(|words| !words.is_empty()),
        );
    }
    if let Some(words) = pod.schedulers_words() {
        return stuck("it is not scheduled", Some(words));
    }
    for status in pod
        .container_statuses()
        .filter(|status| !status.is_being_created())
    {
        if let Some(waiting) = &status.state.waiting {
            let words = format!("{}: {}", waiting.reason, waiting.message);
            return stuck(
                &format!("its container {} does not run", status.name),
                Some(&words),
            );
        }
    }

    if pod.is_being_prepared() {
        let events = chain
            .want(&facts.events)
            .map(Vec::as_slice)
            .unwrap_or_default();
        let failure = Event::latest(events, |event| {
            event.is_warning() && event.reason != "FailedScheduling"
        });
        // A chain that was left open has a better account of the same event.
        if let Some(event) = failure.filter(|_| !chain.report.is_inconclusive()) {
            return stuck("it has not started", Some(&event.message));
        }
    }
    match pod.status.phase.as_str() {
        "Running" => chain.sound(LINK, "it runs"),
        "Succeeded" => chain.sound(LINK, "it has run to its end"),
        _ => return chain.open(LINK, "it has not started yet"),
    }
    Ok(())
}
