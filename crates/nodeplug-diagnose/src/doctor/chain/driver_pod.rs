//! The link of a plugin's pod: whether it has started, and stays up.
//!
//! Codes: `driver-host-path-missing`, `driver-config-missing`, `driver-image-missing`,
//! `driver-crashes`, `driver-not-running`, `driver-not-ready`.

use serde_json::json;

use super::{Chain, Outcome, age, broken, kubectl, paths, placement};
use crate::doctor::facts::objects::{
    Container, ContainerStatus, DaemonSet, Event, Pod, Terminated, seconds,
};
use crate::doctor::facts::remote::{Role, Scene, Workload};
use crate::doctor::report::Finding;
use crate::doctor::shell::quote;

pub(super) const LINK: &str = "plugin's pod";
/// How many seconds a container may run before it has to be ready.
const READY_WITHIN: i64 = 60;
/// A kubelet calls a new socket within a second. This many leave room for a busy one.
const CALLED_WITHIN: i64 = 5;

/// A plugin's pod on the node.
pub(super) struct DriverPod<'s, 'a> {
    pub(super) scene: &'s Scene<'a>,
    pub(super) workload: &'s Workload<'a>,
    pub(super) pod: &'a Pod,
    /// The name of the driver or the resource.
    pub(super) plugin: &'s str,
}

impl<'s, 'a> DriverPod<'s, 'a> {
    /// Follows a workload as far as a plugin that runs. Its registrar may still be crashing, which
    /// is how upstream's answers a refusal.
    pub(super) fn follow(
        chain: &mut Chain<'_>,
        scene: &'s Scene<'a>,
        workload: &'s Workload<'a>,
        plugin: &'s str,
    ) -> Outcome<Self> {
        let pod = placement::check(chain, scene, workload, plugin)?;
        let this = Self {
            scene,
            workload,
            pod,
            plugin,
        };

        this.check_admitted()?;
        for (container, status) in this.containers(&[Role::Driver, Role::Registrar]) {
            this.check_created(container, status)?;
            if let Some(log) = scene.node.log_of(pod, &container.name) {
                chain.want(log);
            }
        }
        this.check_volumes(chain)?;
        this.check_stays_up(Role::Driver)?;
        this.check_started(chain)?;
        Ok(this)
    }

    pub(super) fn error(&self, code: &'static str, message: String, advice: &str) -> Finding {
        Finding::error(code, self.plugin, message, advice).about(self.plugin)
    }

    pub(super) fn name(&self) -> String {
        self.pod.metadata.full_name()
    }

    pub(super) fn restart(&self) -> String {
        // Nothing would make a pod again that has no owner.
        let verb = if self.pod.metadata.owner_references.is_empty() {
            "describe"
        } else {
            "delete"
        };
        kubectl::on(verb, "pod", &self.pod.metadata)
    }

    /// Whether it may have run beside the pod that it has replaced.
    pub(super) fn has_overlapped(&self) -> bool {
        let generation = self.pod.metadata.labels.get("pod-template-generation");
        let is_update = generation.is_some_and(|generation| generation != "1");
        is_update && self.workload.set.is_some_and(DaemonSet::surges)
    }

    /// Whether the kubelet has yet to have its time to call the plugin.
    pub(super) fn has_just_started(&self) -> bool {
        self.uptime() < CALLED_WITHIN
    }

    /// For how many seconds the plugin and its registrar have both been running.
    pub(super) fn uptime(&self) -> i64 {
        let starts = self
            .containers(&[Role::Driver, Role::Registrar])
            .filter_map(|(_, status)| status.running_since());
        starts
            .max()
            .map_or(0, |start| seconds(start, self.scene.now))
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

    fn check_admitted(&self) -> Outcome {
        let (why, words) = if self.pod.is_being_deleted() {
            ("is being deleted, and has no successor yet", None)
        } else if self.pod.has_ended() {
            ("has ended", Some(self.pod.status.message.as_str()))
        } else if !self.pod.is_scheduled() {
            ("cannot be scheduled", self.pod.schedulers_words())
        } else {
            return Ok(());
        };
        broken(LINK, self.not_running(why).quoting(words))
    }

    fn not_running(&self, why: &str) -> Finding {
        let message = format!("its pod {} {why}", self.name());
        self.error(
            "driver-not-running",
            message,
            "Mend what keeps it from running:",
        )
        .with_command(kubectl::on("describe", "pod", &self.pod.metadata))
        .variant(why)
    }

    /// Finds a container that the kubelet has tried to make, and cannot.
    fn check_created(&self, container: &Container, status: &ContainerStatus) -> Outcome {
        let Some(waiting) = &status.state.waiting else {
            return Ok(());
        };
        let name = &container.name;
        let finding = match waiting.reason.as_str() {
            "ContainerCreating" | "PodInitializing" | "CrashLoopBackOff" => return Ok(()),
            reason if reason.contains("Image") || reason == "RegistryUnavailable" => {
                let message = format!(
                    "its pod {} cannot get the image {} for the container {name}",
                    self.name(),
                    container.image
                );
                let command = match self.workload.set {
                    Some(set) => format!(
                        "{} {}=IMAGE",
                        kubectl::on("set image", "daemonset", &set.metadata),
                        quote(name)
                    ),
                    None => kubectl::edit(self.workload),
                };
                let advice = "Check the node's way to the registry, and the pull secret. If the name is wrong, put the right one in place of IMAGE:";
                self.error("driver-image-missing", message, advice)
                    .with_command(command)
            }
            "CreateContainerConfigError" => self.config_missing(),
            _ => self.not_running(&format!("cannot start the container {name}")),
        };
        broken(
            LINK,
            finding
                .quoting([format!("{}: {}", waiting.reason, waiting.message)])
                .variant(name),
        )
    }

    fn config_missing(&self) -> Finding {
        let message = format!("its pod {} cannot get its configuration", self.name());
        let advice = format!(
            "Create what is missing in the namespace {}, or correct its name:",
            self.pod.metadata.namespace
        );
        self.error("driver-config-missing", message, &advice)
            .with_command(kubectl::edit(self.workload))
    }

    /// Finds a container of this role that keeps ending.
    pub(super) fn check_stays_up(&self, role: Role) -> Outcome {
        for (container, status) in self.containers(&[role]) {
            let Some(exit) = status.last_exit() else {
                continue;
            };
            let has_done_its_work = self.pod.spec.runs_once(container) && exit.exit_code == 0;
            // A registrar may exit a few times while its driver starts, so its past is no sign.
            let is_in_loop = role == Role::Driver && status.is_between_crashes(self.scene.now);
            if !has_done_its_work && (status.running_since().is_none() || is_in_loop) {
                return broken(LINK, self.crashes(container, status, exit));
            }
        }
        Ok(())
    }

    fn crashes(
        &self,
        container: &Container,
        status: &ContainerStatus,
        exit: &Terminated,
    ) -> Finding {
        let how = match exit.reason.as_str() {
            "OOMKilled" => "is killed for lack of memory".to_owned(),
            _ => format!("exits with status {}", exit.exit_code),
        };
        let message = format!(
            "the container {} of its pod {} {how} (restarts: {})",
            container.name,
            self.name(),
            status.restart_count
        );

        let log = self
            .scene
            .node
            .log_of(self.pod, &container.name)
            .and_then(|log| log.as_ref().ok());
        let mut last_words = log.map(|log| log.last_words()).unwrap_or_default();
        if last_words.is_empty() {
            last_words.extend(exit.message.lines());
        }

        let previous = if status.running_since().is_some() {
            " --previous"
        } else {
            ""
        };
        let command = format!(
            "{} -c {}{previous}",
            kubectl::on("logs", "pod", &self.pod.metadata),
            quote(&container.name)
        );
        self.error(
            "driver-crashes",
            message,
            "Mend what it complains of. Its whole log:",
        )
        .with_command(command)
        .quoting(last_words)
        .variant(&format!("{} {how}", container.name))
    }

    /// Finds a pod that has not got as far as its containers.
    fn check_started(&self, chain: &mut Chain<'_>) -> Outcome {
        let mut containers = self.containers(&[Role::Driver, Role::Registrar]);
        if self.pod.container_statuses().next().is_some()
            && !containers.any(|(_, status)| status.is_being_created())
        {
            return Ok(());
        }

        let events = self.scene.node.events_of(&self.pod.metadata);
        let events = chain.want(&events).copied().unwrap_or_default();
        let is_current = |event: &Event| {
            event.is_warning() && event.reason != "FailedScheduling" && self.pod.is_being_prepared()
        };
        let Some(event) = Event::latest(events, is_current) else {
            let created = self
                .pod
                .metadata
                .creation_timestamp
                .unwrap_or(self.scene.now);
            let why = format!(
                "has not started in {}",
                age(seconds(created, self.scene.now))
            );
            return broken(LINK, self.not_running(&why).variant("starting"));
        };

        broken(
            LINK,
            self.not_running("cannot start").quoting([&event.message]),
        )
    }

    /// Finds a pod that waits for one of its own volumes: at its first start, or after a reboot.
    fn check_volumes(&self, chain: &mut Chain<'_>) -> Outcome {
        if !self.pod.runs_nothing() {
            return Ok(());
        }
        let events = self.scene.node.events_of(&self.pod.metadata);
        let events = chain.want(&events).copied().unwrap_or_default();
        // The kubelet's notice that it has given up waiting names no volume, and no cause.
        let Some(event) = Event::latest(events, |event| {
            event.reason == "FailedMount" && event.message.contains("for volume \"")
        }) else {
            return Ok(());
        };
        let starts = self.pod.container_statuses();
        let last_start = starts
            .filter_map(|status| status.last_exit()?.started_at)
            .max();
        if event.time() <= last_start || event.is_before_sandbox(events) {
            return Ok(());
        }

        let finding = if let Some(finding) = self.host_path_missing(event) {
            finding
        } else if event.message.contains("configmap") || event.message.contains("secret") {
            self.config_missing()
        } else {
            self.not_running("cannot start")
        };
        broken(LINK, finding.quoting([&event.message]))
    }

    fn host_path_missing(&self, event: &Event) -> Option<Finding> {
        let mut volumes = self.pod.spec.volumes.iter();
        let volume = volumes.find(|volume| {
            event
                .message
                .contains(&format!("for volume \"{}\"", volume.name))
        })?;
        let host_path = volume.host_path.as_ref()?;

        let message = format!(
            "its pod {} mounts the hostPath {}, which is not on the node",
            self.name(),
            host_path.path
        );
        let error = |advice: &str| self.error("driver-host-path-missing", message.clone(), advice);
        if let Some(fix) = paths::other_root_for(self, &host_path.path) {
            return Some(fix.apply(error));
        }
        if host_path.kind != "Directory" {
            return Some(
                error("Install on the node what provides it, or correct the path:")
                    .with_command(kubectl::edit(self.workload)),
            );
        }
        let patch =
            json!({"volumes": [{"name": volume.name, "hostPath": {"type": "DirectoryOrCreate"}}]});
        let advice = "Install on the node what provides it. If an empty directory will do:";
        Some(error(advice).with_command(kubectl::patch(self.workload, patch)))
    }

    /// Writes the link, for a pod that has passed the rest.
    pub(super) fn runs(&self, chain: &mut Chain<'_>) {
        let mut containers = self.containers(&[Role::Driver, Role::Registrar]);
        let unready = containers.find(|(_, status)| !status.ready);
        let Some((container, _)) = unready.filter(|_| self.uptime() > READY_WITHIN) else {
            chain.sound(LINK, format!("{} runs", self.name()));
            return;
        };

        chain.sound(LINK, format!("{} runs, but is not ready", self.name()));
        let message = format!(
            "the container {} of its pod {} fails its probe",
            container.name,
            self.name()
        );
        let finding = Finding::warning(
            "driver-not-ready",
            self.plugin,
            message,
            "See what the probe says:",
        );
        let command = kubectl::on("describe", "pod", &self.pod.metadata);
        chain
            .report
            .add_once(finding.with_command(command).about(self.plugin));
    }
}
