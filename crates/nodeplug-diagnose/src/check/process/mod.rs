//! The plugin's processes, none of which outlives the check.

mod children;
mod instance;
mod output;

use std::collections::VecDeque;
use std::process::ExitStatus;

pub(super) use children::kill_all_children;
pub(super) use instance::EXIT_DEADLINE;
use instance::Instance;
use rustix::process::Signal;

use crate::error::Step;

/// The instances of the plugin that have been started. There are two during a rolling update.
pub(super) struct Instances {
    command: Vec<String>,
    oldest_first: VecDeque<Instance>,
}

impl Instances {
    pub(super) fn new(command: Vec<String>) -> Self {
        Self {
            command,
            oldest_first: VecDeque::new(),
        }
    }

    pub(super) fn start(&mut self) -> Result<(), Step> {
        children::adopt_orphans().map_err(Step::System)?;
        self.oldest_first.push_back(Instance::start(&self.command)?);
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
        if let Some(mut instance) = self.oldest_first.pop_front() {
            instance.stop(Signal::TERM).await;
        }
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
        while let Some(mut instance) = self.oldest_first.pop_front() {
            instance.stop(Signal::KILL).await;
        }
        kill_all_children().await;
    }
}
