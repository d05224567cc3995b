//! The plugin's processes and containers, none of which outlives the check.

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
pub(super) use table::{Offspring, is_running, program_of};

use crate::error::Step;

/// The instances of the plugin that have been started. There are two during a rolling update.
pub(super) struct Instances {
    command: Vec<String>,
    /// `None` for a container. What its engine leaves running may serve other containers.
    offspring: Option<Offspring>,
    oldest_first: VecDeque<Instance>,
}

impl Instances {
    pub(super) fn new(command: Vec<String>, offspring: Offspring) -> Self {
        Self {
            offspring: (!runs_container(&command)).then_some(offspring),
            command,
            oldest_first: VecDeque::new(),
        }
    }

    pub(super) fn start(&mut self) -> Result<(), Step> {
        if let Some(offspring) = &self.offspring {
            offspring.prepare().map_err(Step::System)?;
        }
        let instance = Instance::start(self.command.clone(), self.offspring.as_ref())?;
        self.oldest_first.push_back(instance);
        Ok(())
    }

    /// `None` means that it still runs.
    pub(super) fn exit_status_of_newest(&mut self) -> Option<ExitStatus> {
        self.oldest_first.back_mut()?.exit_status()
    }

    /// Its last lines, safe to print.
    pub(super) fn output_of_newest(&self) -> Vec<String> {
        match self.oldest_first.back() {
            Some(instance) => instance.last_lines(),
            None => Vec::new(),
        }
    }

    pub(super) fn have_all_exited(&mut self) -> bool {
        self.oldest_first
            .iter_mut()
            .all(|instance| instance.exit_status().is_some())
    }

    /// Ends the oldest instance as a pod is ended: SIGTERM, and SIGKILL if that does not do.
    pub(super) async fn remove_oldest(&mut self) {
        if let Some(instance) = self.oldest_first.front_mut() {
            instance.stop(Signal::TERM).await;
        }
        self.kill_oldest().await;
    }

    /// Sends SIGTERM to each instance, and says whether each ended within [`EXIT_DEADLINE`].
    pub(super) async fn terminate_all(&mut self) -> bool {
        for instance in &mut self.oldest_first {
            if !instance.stop(Signal::TERM).await {
                return false;
            }
        }
        true
    }

    /// Kills every instance, and whatever they have started outside their process groups.
    pub(super) async fn kill_all(&mut self) {
        while !self.oldest_first.is_empty() {
            self.kill_oldest().await;
        }
        if let Some(offspring) = &self.offspring {
            offspring.kill_all().await;
        }
    }

    /// It stays listed until it has gone, so that an interrupt cannot lose it.
    async fn kill_oldest(&mut self) {
        if let Some(instance) = self.oldest_first.front_mut() {
            instance.kill().await;
        }
        self.oldest_first.pop_front();
    }
}
