//! Starts and stops the plugin's processes and containers. None of them outlives the check.

mod container;
mod instance;
mod output;
mod table;

use std::collections::VecDeque;
use std::process::ExitStatus;

pub(super) use container::runs_container;
pub(super) use instance::EXIT_DEADLINE;
use instance::Instance;
use rustix::process::Signal;
pub(super) use table::{Descendants, is_running, program_name};

use crate::error::FailedStep;

/// The instances of the plugin that have been started. There are two during a rolling update.
pub(super) struct Instances {
    command: Vec<String>,
    /// How to find the processes to kill. `None` if the plugin runs in a container, because the
    /// command's descendants are then the engine's own helper processes, which other containers may
    /// depend on.
    descendants: Option<Descendants>,
    /// The oldest instance is at the front.
    instances: VecDeque<Instance>,
}

impl Instances {
    pub(super) fn new(command: Vec<String>, descendants: Descendants) -> Self {
        Self {
            descendants: (!runs_container(&command)).then_some(descendants),
            command,
            instances: VecDeque::new(),
        }
    }

    pub(super) fn start(&mut self) -> Result<(), FailedStep> {
        if let Some(descendants) = &self.descendants {
            descendants.enable_tracking().map_err(FailedStep::System)?;
        }
        let instance = Instance::start(self.command.clone(), self.descendants.as_ref())?;
        self.instances.push_back(instance);
        Ok(())
    }

    /// Returns the newest instance's exit status, or `None` if it is still running.
    pub(super) fn exit_status_of_newest(&mut self) -> Option<ExitStatus> {
        self.instances.back_mut()?.exit_status()
    }

    /// Returns the newest instance's last lines of output, escaped for printing.
    pub(super) fn output_of_newest(&self) -> Vec<String> {
        match self.instances.back() {
            Some(instance) => instance.last_lines(),
            None => Vec::new(),
        }
    }

    pub(super) fn have_all_exited(&mut self) -> bool {
        self.instances
            .iter_mut()
            .all(|instance| instance.exit_status().is_some())
    }

    /// Stops the oldest instance as Kubernetes stops a pod: with SIGTERM, followed by SIGKILL.
    pub(super) async fn stop_oldest(&mut self) {
        if let Some(instance) = self.instances.front_mut() {
            instance.stop(Signal::TERM).await;
        }
        self.kill_oldest().await;
    }

    /// Sends SIGTERM to each instance, and returns whether each one exited within
    /// [`EXIT_DEADLINE`].
    pub(super) async fn terminate_all(&mut self) -> bool {
        for instance in &mut self.instances {
            if !instance.stop(Signal::TERM).await {
                return false;
            }
        }
        true
    }

    /// Kills every instance, and any processes that they started outside their process groups.
    pub(super) async fn kill_all(&mut self) {
        while !self.instances.is_empty() {
            self.kill_oldest().await;
        }
        if let Some(descendants) = &self.descendants {
            descendants.kill_all().await;
        }
    }

    /// Kills the oldest instance. It stays in the list until it has exited, so that it is still
    /// cleaned up if an interrupt drops this future.
    async fn kill_oldest(&mut self) {
        if let Some(instance) = self.instances.front_mut() {
            instance.kill().await;
        }
        self.instances.pop_front();
    }
}
