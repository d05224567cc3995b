//! Checks a plugin's pod: whether it has started, and whether it keeps running.
//!
//! Codes: `driver-host-path-missing`, `driver-config-missing`, `driver-image-missing`,
//! `driver-crashes`, `driver-not-running`, `driver-not-ready`.

use serde_json::json;

use super::instance::{Instance, Presence};
use super::{kubelet_root, placement};
use crate::doctor::facts::objects::{
    Container, ContainerStatus, DaemonSet, Event, Pod, Terminated, seconds_between,
};
use crate::doctor::facts::{NodeContext, RegistrationState, Role, Workload};
use crate::doctor::report::{Finding, Fix};
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link, format_age};
use crate::doctor::rules::kubectl;
use crate::doctor::shell::quote;

pub(crate) const LINK: &str = "plugin's pod";
/// How many seconds a container may run before it has to be ready.
const READINESS_TIMEOUT_SECONDS: i64 = 60;
/// How many seconds the kubelet may take to call a new socket. It normally takes less than one, but
/// a busy kubelet is slower.
const KUBELET_CALL_SECONDS: i64 = 5;

/// A plugin's pod on the node.
pub(crate) struct DriverPod<'s, 'a> {
    pub(crate) context: &'s NodeContext<'a>,
    pub(crate) workload: &'s Workload<'a>,
    pub(crate) pod: &'a Pod,
    /// The name of the driver or the resource.
    pub(crate) plugin: &'s str,
}

impl<'s, 'a> DriverPod<'s, 'a> {
    /// Checks a workload up to the point where the plugin's container is running. This does not
    /// check whether the registrar is crashing, because the upstream node-driver-registrar also
    /// exits when the kubelet rejects the driver, and the rejection is then the cause to report.
    pub(crate) fn check_until_running(
        chain: &mut Chain<'_>,
        context: &'s NodeContext<'a>,
        workload: &'s Workload<'a>,
        plugin: &'s str,
    ) -> ChainResult<Self> {
        let pod = placement::check(chain, context, workload, plugin)?;
        let this = Self {
            context,
            workload,
            pod,
            plugin,
        };

        this.check_scheduled_and_active()?;
        for (container, status) in this.containers(&[Role::Driver, Role::Registrar]) {
            this.check_no_create_error(container, status)?;
            if let Some(log) = context.node.container_log(pod, &container.name) {
                chain.ok_or_record_skipped(log);
            }
        }
        this.check_volumes(chain)?;
        this.check_not_crashing(Role::Driver)?;
        this.check_started(chain)?;
        Ok(this)
    }

    pub(crate) fn error(
        &self,
        code: &'static str,
        message: String,
        fix: impl Into<Fix>,
    ) -> Finding {
        self.instance().error(code, message, fix.into())
    }

    pub(crate) fn name(&self) -> String {
        self.pod.metadata.full_name()
    }

    pub(crate) fn instance(&self) -> Instance<'_> {
        Instance::new(self.plugin, Presence::Pod(self))
    }

    pub(crate) fn restart_command(&self) -> String {
        let pod = &self.pod.metadata;
        if pod.owner_references.is_empty() {
            // Nothing would recreate a pod that has no owner, so the command has to do that.
            let get = kubectl::command("get", "pod", pod);
            return format!("{get} -o json | kubectl replace --force -f -");
        }
        kubectl::command("delete", "pod", pod)
    }

    /// Returns the latest state of the registration, according to the plugin's log.
    pub(crate) fn registration_state(&self) -> Option<RegistrationState<'a>> {
        self.workload.log()?.registration_state()
    }

    /// Whether this pod may have run at the same time as the pod that it replaced.
    pub(crate) fn may_have_overlapped_old_pod(&self) -> bool {
        let generation = self.pod.metadata.labels.get("pod-template-generation");
        let is_update = generation.is_some_and(|generation| generation != "1");
        is_update
            && self
                .workload
                .daemonset
                .is_some_and(DaemonSet::has_max_surge)
    }

    /// Whether the plugin started so recently that the kubelet may not have called it yet.
    pub(crate) fn has_just_started(&self) -> bool {
        self.uptime() < KUBELET_CALL_SECONDS
    }

    /// Returns the number of seconds for which the plugin and its registrar have both been running.
    pub(crate) fn uptime(&self) -> i64 {
        let starts = self
            .containers(&[Role::Driver, Role::Registrar])
            .filter_map(|(_, status)| status.running_since());
        starts
            .max()
            .map_or(0, |start| seconds_between(start, self.context.now))
    }

    fn containers(
        &self,
        roles: &[Role],
    ) -> impl Iterator<Item = (&'a Container, &'a ContainerStatus)> {
        let (pod, spec) = (self.pod, self.workload.spec);
        let containers = pod
            .spec
            .all_containers()
            .filter(move |container| roles.contains(&spec.role(container)));
        containers.filter_map(|container| Some((container, pod.container_status(&container.name)?)))
    }

    fn check_scheduled_and_active(&self) -> ChainResult {
        let (why, evidence) = if self.pod.is_being_deleted() {
            ("is Terminating, and has not been replaced yet", None)
        } else if self.pod.has_terminated() {
            ("has terminated", Some(self.pod.status.message.as_str()))
        } else if !self.pod.is_scheduled() {
            ("cannot be scheduled", self.pod.scheduler_message())
        } else {
            return Ok(());
        };
        fail_link(LINK, self.not_running_finding(why).with_evidence(evidence))
    }

    fn not_running_finding(&self, why: &str) -> Finding {
        let message = format!("the plugin's pod {} {why}", self.name());
        self.error(
            "driver-not-running",
            message,
            "Check the pod's status and events, and fix the cause:",
        )
        .with_command(kubectl::command("describe", "pod", &self.pod.metadata))
        .with_group_key(why)
    }

    /// Fails if the kubelet could not create the container, for example because it cannot pull the
    /// image.
    fn check_no_create_error(
        &self,
        container: &Container,
        status: &ContainerStatus,
    ) -> ChainResult {
        let Some(waiting) = &status.state.waiting else {
            return Ok(());
        };
        let name = &container.name;
        let finding = match waiting.reason.as_str() {
            "ContainerCreating" | "PodInitializing" | "CrashLoopBackOff" => return Ok(()),
            reason if reason.contains("Image") || reason == "RegistryUnavailable" => {
                let message = format!(
                    "the plugin's pod {} cannot pull the image {} for the container {name}",
                    self.name(),
                    container.image
                );
                let command = match self.workload.daemonset {
                    Some(daemonset) => format!(
                        "{} {}=IMAGE",
                        kubectl::command("set image", "daemonset", &daemonset.metadata),
                        quote(name)
                    ),
                    None => kubectl::edit(self.workload),
                };
                let advice = "Check that the node can reach the image registry, and check the \
                              pull secret. If the image name is wrong, run this with the right \
                              name in place of IMAGE:";
                self.error("driver-image-missing", message, advice)
                    .with_command(command)
            }
            "CreateContainerConfigError" => self.config_missing_finding(),
            _ => self.not_running_finding(&format!("cannot start the container {name}")),
        };
        fail_link(
            LINK,
            finding
                .with_evidence([format!("{}: {}", waiting.reason, waiting.message)])
                .with_group_key(name),
        )
    }

    fn config_missing_finding(&self) -> Finding {
        let message = format!(
            "the plugin's pod {} cannot load its configuration",
            self.name()
        );
        let advice = format!(
            "Create the missing ConfigMap, Secret or key in the namespace {}, or correct its name:",
            self.pod.metadata.namespace
        );
        self.error("driver-config-missing", message, advice)
            .with_command(kubectl::edit(self.workload))
    }

    /// Fails if a container with this role has exited or is in a crash loop.
    pub(crate) fn check_not_crashing(&self, role: Role) -> ChainResult {
        for (container, status) in self.containers(&[role]) {
            let Some(exit) = status.last_termination() else {
                continue;
            };
            let has_completed =
                self.pod.spec.is_regular_init_container(container) && exit.exit_code == 0;
            // A registrar may exit a few times while its driver starts, so its past restarts do not
            // indicate a problem.
            let is_crash_looping =
                role == Role::Driver && status.is_crash_looping(self.context.now);
            if !has_completed && (status.running_since().is_none() || is_crash_looping) {
                return fail_link(LINK, self.crash_finding(container, status, exit));
            }
        }
        Ok(())
    }

    fn crash_finding(
        &self,
        container: &Container,
        status: &ContainerStatus,
        exit: &Terminated,
    ) -> Finding {
        let how = match exit.reason.as_str() {
            "OOMKilled" => "ran out of memory and was OOMKilled".to_owned(),
            _ => format!("exited with status {}", exit.exit_code),
        };
        let message = format!(
            "the container {} of the plugin's pod {} {how} (restarts: {})",
            container.name,
            self.name(),
            status.restart_count
        );

        let log = self
            .context
            .node
            .container_log(self.pod, &container.name)
            .and_then(|log| log.as_ref().ok());
        let mut error_lines = log.map(|log| log.error_lines()).unwrap_or_default();
        if error_lines.is_empty() {
            error_lines.extend(exit.message.lines());
        }

        let command = kubectl::logs(self.pod, &container.name);
        self.error(
            "driver-crashes",
            message,
            "Fix the error that made the container exit. To read its full log:",
        )
        .with_command(command)
        .with_log(error_lines)
        .with_group_key(&format!("{} {how}", container.name))
    }

    /// Fails if the pod's containers are still being created, and quotes the latest warning event.
    fn check_started(&self, chain: &mut Chain<'_>) -> ChainResult {
        let mut containers = self.containers(&[Role::Driver, Role::Registrar]);
        if self.pod.container_statuses().next().is_some()
            && !containers.any(|(_, status)| status.is_being_created())
        {
            return Ok(());
        }

        let events = self.context.node.object_events(&self.pod.metadata);
        let events = chain
            .ok_or_record_skipped(&events)
            .copied()
            .unwrap_or_default();
        let is_current_warning = |event: &Event| {
            event.is_warning() && event.reason != "FailedScheduling" && self.pod.is_being_prepared()
        };
        let Some(event) = Event::latest(events, is_current_warning) else {
            let created = self
                .pod
                .metadata
                .creation_timestamp
                .unwrap_or(self.context.now);
            let why = format!(
                "has not started after {}",
                format_age(seconds_between(created, self.context.now))
            );
            return fail_link(
                LINK,
                self.not_running_finding(&why).with_group_key("starting"),
            );
        };

        fail_link(
            LINK,
            self.not_running_finding("cannot start")
                .with_evidence([&event.message]),
        )
    }

    /// Fails if the plugin's pod is waiting for one of its own volumes, either at its first start
    /// or after a reboot.
    fn check_volumes(&self, chain: &mut Chain<'_>) -> ChainResult {
        if !self.pod.has_no_running_container() {
            return Ok(());
        }
        let events = self.context.node.object_events(&self.pod.metadata);
        let events = chain
            .ok_or_record_skipped(&events)
            .copied()
            .unwrap_or_default();
        // Ignore the kubelet's generic timeout event, which names neither a volume nor a cause.
        let Some(event) = Event::latest(events, |event| {
            event.reason == "FailedMount" && event.message.contains("for volume \"")
        }) else {
            return Ok(());
        };
        let statuses = self.pod.container_statuses();
        let last_start = statuses
            .filter_map(|status| status.last_termination()?.started_at)
            .max();
        if event.time() <= last_start || event.is_superseded_by_later_startup_step(events) {
            return Ok(());
        }

        let finding = if let Some(finding) = self.host_path_missing_finding(event) {
            finding
        } else if event.message.contains("configmap") || event.message.contains("secret") {
            self.config_missing_finding()
        } else {
            self.not_running_finding("cannot start")
        };
        fail_link(LINK, finding.with_evidence([&event.message]))
    }

    fn host_path_missing_finding(&self, event: &Event) -> Option<Finding> {
        let mut volumes = self.pod.spec.volumes.iter();
        let volume = volumes.find(|volume| {
            event
                .message
                .contains(&format!("for volume \"{}\"", volume.name))
        })?;
        let host_path = volume.host_path.as_ref()?;

        let mut message = format!(
            "the plugin's pod {} mounts the hostPath {}, which does not exist on the node",
            self.name(),
            host_path.path
        );
        // The kubelet's error is the same in both cases.
        if event.message.contains("type check failed") {
            message += &format!(", or is not of the type {}", host_path.kind);
        }
        let code = "driver-host-path-missing";
        let error = |advice: &str| self.error(code, message.clone(), advice);
        if let Some(fix) = kubelet_root::fix_for_wrong_root(self, &host_path.path) {
            return Some(self.error(code, message, fix));
        }
        if host_path.kind != "Directory" {
            return Some(
                error(
                    "Install the software that provides this path on the node, or correct the \
                     path or its type:",
                )
                .with_command(kubectl::edit(self.workload)),
            );
        }
        let patch =
            json!({"volumes": [{"name": volume.name, "hostPath": {"type": "DirectoryOrCreate"}}]});
        let advice = "Install the software that provides this path on the node. If an empty \
                      directory is enough, have the kubelet create it:";
        Some(error(advice).with_command(kubectl::patch(self.workload, patch)))
    }

    /// Adds the OK link for a pod that has passed the other checks, and warns if the pod is not
    /// ready.
    pub(crate) fn report_running(&self, chain: &mut Chain<'_>) {
        let mut containers = self.containers(&[Role::Driver, Role::Registrar]);
        let unready = containers.find(|(_, status)| !status.ready);
        let Some((container, _)) = unready.filter(|_| self.uptime() > READINESS_TIMEOUT_SECONDS)
        else {
            chain.pass_link(LINK, format!("{} is running", self.name()));
            return;
        };

        chain.pass_link(
            LINK,
            format!("{} is running, but is not ready", self.name()),
        );
        let message = format!(
            "the container {} of the plugin's pod {} is failing its readiness probe",
            container.name,
            self.name()
        );
        let finding = Finding::warning(
            "driver-not-ready",
            self.plugin,
            message,
            "Check the pod's events for the probe's error:",
        );
        let command = kubectl::command("describe", "pod", &self.pod.metadata);
        chain
            .report
            .add_once(finding.with_command(command).with_plugin(self.plugin));
    }
}
