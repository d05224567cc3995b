//! Checks the driver's controller, when a stage is waiting for one of its sidecars.
//!
//! Code: `controller-fails`.

use crate::doctor::facts::objects::{Event, Pod};
use crate::doctor::facts::{
    ControllerFacts, DriverController, Log, NodeContext, PodStage, Sidecar, Stage, is_failing,
    klog_age_seconds,
};
use crate::doctor::report::{Finding, Fix};
use crate::doctor::rules::chain::Chain;
use crate::doctor::rules::{known_errors, kubectl};
use crate::doctor::shell::quote;

/// A sidecar that cannot reach the API server or its driver logs that at least this often.
const REPEAT_SECONDS: i64 = 90;

/// A controller, and the work that is waiting for it.
pub(crate) struct Awaited<'a> {
    pub(crate) facts: &'a ControllerFacts,
    pub(crate) driver: &'a str,
    pub(crate) sidecar: Sidecar,
    /// The name by which the sidecar's log refers to the waiting object.
    pub(crate) object: &'a str,
}

impl Awaited<'_> {
    /// Whether the controller's pod is known not to work, so that waiting longer would not help. An
    /// error in its log may be old, so it does not count.
    pub(crate) fn is_broken(&self, context: &NodeContext<'_>) -> bool {
        matches!(self.facts, ControllerFacts::Found(it) if it.names_driver && self.find_problem_of_pod(context, it).is_some())
    }

    /// Returns the finding for a controller that does not work, with `symptom` as its consequence.
    /// Otherwise returns `symptom`, with what is known about the controller.
    pub(crate) fn explain(
        &self,
        chain: &mut Chain<'_>,
        context: &NodeContext<'_>,
        mut symptom: Finding,
    ) -> Finding {
        let sidecar = self.sidecar.name();
        let controller = match self.facts {
            ControllerFacts::Found(controller) => controller,
            ControllerFacts::NotRead => return symptom,
            ControllerFacts::Unreadable(failure) => {
                chain.report.skip_once(&failure.what, &failure.reason);
                return symptom;
            }
            ControllerFacts::NotFound => {
                symptom.message +=
                    &format!(". No workload in the cluster appears to run its {sidecar}");
                return symptom;
            }
        };

        let subject = format!(
            "{} {}",
            controller.kind,
            controller.object.metadata.full_name()
        );
        let Some((problem, evidence, fix)) = self
            .find_problem_of_pod(context, controller)
            .or_else(|| self.find_logged_error(context, controller, &symptom))
        else {
            let pod = controller.pods.first();
            if let Some((pod, container)) =
                pod.and_then(|pod| Some((pod, self.sidecar.find_in(&pod.spec)?)))
            {
                symptom.fix = Fix::with_command(
                    format!(
                        "The {subject} is running. Read the log of its {sidecar}, and check that it serves {}:",
                        self.driver
                    ),
                    format!(
                        "{} -c {}",
                        kubectl::command("logs", "pod", &pod.metadata),
                        quote(&container.name)
                    ),
                );
            }
            return symptom;
        };
        let role = if controller.names_driver {
            "is"
        } else {
            "appears to be"
        };
        let message = format!(
            "the {subject} {role} the controller of {}, and {problem}. The result is that {}",
            self.driver, symptom.message
        );
        let mut finding =
            Finding::error("controller-fails", &subject, message, fix).with_evidence(evidence);
        finding.stall = symptom.stall;
        finding
    }

    fn find_problem_of_pod(
        &self,
        context: &NodeContext<'_>,
        controller: &DriverController,
    ) -> Option<(String, Vec<String>, Fix)> {
        let (kind, metadata) = (controller.kind.lower_case(), &controller.object.metadata);
        let warning =
            Event::latest(&controller.events, Event::is_warning).map(|it| it.message.clone());
        let Some(pod) = controller.pods.first() else {
            if controller.object.spec.replicas == Some(0) {
                let fix = Fix::with_command(
                    "Scale it up:",
                    kubectl::command("scale --replicas=1", &kind, metadata),
                );
                return Some(("it is scaled to 0 replicas".into(), Vec::new(), fix));
            }
            let failure = controller.object.replica_failure();
            let evidence = warning
                .into_iter()
                .chain(failure.map(|it| it.message.clone()))
                .collect();
            let fix = Fix::with_command(
                "Fix what keeps it from creating a pod:",
                kubectl::command("describe", &kind, metadata),
            );
            return Some(("it has no pod".into(), evidence, fix));
        };

        if let Some(problem) = find_failing_container(context, pod, controller) {
            return Some(problem);
        }
        let name = &pod.metadata.name;
        if let Some(current) = PodStage::of(pod, context.now)
            .filter(|it| it.stage != Stage::ContainerStart && it.is_overdue(pod, context.now))
        {
            let evidence = Vec::from_iter(pod.scheduler_message().map(String::from).or(warning));
            let fix = Fix::with_command(
                "Find out why that pod is stuck:",
                kubectl::examine_pod(&metadata.namespace, name),
            );
            return Some((
                format!(
                    "its pod {name} is stuck in the stage {}",
                    current.stage.name()
                ),
                evidence,
                fix,
            ));
        }

        let sidecar = self.sidecar.name();
        if self.sidecar.find_in(&pod.spec).is_none() {
            let advice = format!(
                "Enable the csi-{sidecar} sidecar in the driver's chart. If the driver does not support that, turn the feature off in its CSIDriver or StorageClass."
            );
            return controller.names_driver.then(|| {
                (
                    format!("it has no csi-{sidecar} sidecar"),
                    Vec::new(),
                    advice.into(),
                )
            });
        }
        None
    }

    fn find_logged_error(
        &self,
        context: &NodeContext<'_>,
        controller: &DriverController,
        symptom: &Finding,
    ) -> Option<(String, Vec<String>, Fix)> {
        let pod = controller.pods.first()?;
        let (metadata, name, sidecar) = (&pod.metadata, &pod.metadata.name, self.sidecar.name());
        let container = self.sidecar.find_in(&pod.spec)?;
        let log = controller.logs.get(&container.name)?;
        let is_within = |line: &str, seconds: Option<i64>| {
            Option::zip(klog_age_seconds(line, context.now), seconds)
                .is_none_or(|(age, seconds)| age <= seconds + REPEAT_SECONDS)
        };
        // An error from before the object began to wait is about an earlier operation.
        let waited = symptom.stall.as_ref().and_then(|it| it.stuck_seconds);
        let about_object = log
            .error_line_about(self.object)
            .filter(|it| !known_errors::is_transient(it) && is_within(it, waited));
        // A sidecar announces its trivial handler only once, and repeats the other errors.
        let general = log
            .sidecar_error_line()
            .filter(|it| it.contains("trivial handler") || is_within(it, Some(0)));
        let line = about_object.or(general)?;
        let advice = if line.contains("is forbidden") {
            format!(
                "Grant the ServiceAccount {}/{} the permission that the log names. To read the log:",
                metadata.namespace, pod.spec.service_account_name
            )
        } else {
            if line.contains("selfLink was empty") {
                "This provisioner is too old for Kubernetes 1.20 and later. Upgrade it. To read its log:"
            } else {
                "Fix the error in the log above. To read the whole log:"
            }.to_owned()
        };
        let fix = Fix::with_command(advice, kubectl::logs(pod, &container.name));
        Some((
            format!("the {sidecar} in its pod {name} reports an error"),
            vec![line.to_owned()],
            fix,
        ))
    }
}

fn find_failing_container(
    context: &NodeContext<'_>,
    pod: &Pod,
    controller: &DriverController,
) -> Option<(String, Vec<String>, Fix)> {
    // The sidecars exit when they lose their driver, so look at the driver's container first.
    let failing = pod.spec.all_containers().filter_map(|container| {
        let status = pod.container_status(&container.name)?;
        is_failing(pod, status, context.now).then_some((container, status))
    });
    let (container, status) =
        failing.min_by_key(|(container, _)| Sidecar::is_any(&pod.spec, container))?;
    let subject = format!(
        "the container {} of its pod {}",
        container.name, pod.metadata.name
    );

    let waiting = status
        .state
        .waiting
        .as_ref()
        .filter(|it| it.reason != "CrashLoopBackOff");
    if let Some(waiting) = waiting {
        let error = format!("{}: {}", waiting.reason, waiting.message);
        let fix = Fix::with_command(
            "Fix the error above. To see the pod's events:",
            kubectl::command("describe", "pod", &pod.metadata),
        );
        let explained = known_errors::explain(
            Finding::error("", "", "", fix),
            &error,
            &pod.metadata.namespace,
        );
        return Some((
            format!("{subject} cannot start"),
            vec![error],
            explained.fix,
        ));
    }
    let exit = status.last_termination()?;
    let lines = controller
        .logs
        .get(&container.name)
        .map(Log::error_lines)
        .unwrap_or_default();
    let fix = Fix::with_command(
        "Fix the error that makes the container exit. To read its full log:",
        kubectl::logs(pod, &container.name),
    );
    let problem = format!(
        "{subject} keeps exiting with status {} ({})",
        exit.exit_code, exit.reason
    );
    Some((problem, lines.into_iter().map(String::from).collect(), fix))
}
