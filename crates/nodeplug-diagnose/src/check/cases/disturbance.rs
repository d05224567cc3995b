//! Runs the cases that disturb a plugin one after another, each on a plugin that is registered.

use crate::check::harness::{Harness, NotRegistered};
use crate::check::kubelet::Plugin;
use crate::check::report::{Definition, Observation, Report, Verdict};
use crate::error::Step;

/// What such a case has seen, and in what state it leaves the plugin.
pub(super) struct CaseEnd {
    observation: Observation,
    registered: Option<Plugin>,
}

impl CaseEnd {
    /// The next case goes on with this plugin.
    pub(super) fn registered(observation: Observation, plugin: Plugin) -> Self {
        Self {
            observation,
            registered: Some(plugin),
        }
    }

    /// The next case starts the plugin afresh.
    pub(super) fn unregistered(observation: Observation) -> Self {
        Self {
            observation,
            registered: None,
        }
    }

    /// A pass if the plugin has registered again, and `otherwise` if it has not.
    pub(super) fn of_registration(
        result: Result<Plugin, NotRegistered>,
        otherwise: Verdict,
    ) -> Self {
        match result {
            Ok(plugin) => Self::registered(Observation::pass("registers again"), plugin),
            Err(seen) => Self::unregistered(Observation::new(otherwise, seen)),
        }
    }
}

/// Hands the plugin from each case to the next.
pub(super) struct Series<'a> {
    harness: &'a mut Harness,
    report: &'a mut Report,
    registered: Option<Plugin>,
}

impl<'a> Series<'a> {
    pub(super) fn new(harness: &'a mut Harness, plugin: Plugin, report: &'a mut Report) -> Self {
        Self {
            harness,
            report,
            registered: Some(plugin),
        }
    }

    /// Runs one case and records it.
    pub(super) async fn run(
        &mut self,
        case: Definition,
        disturb: impl AsyncFnOnce(&mut Harness, Plugin) -> Result<CaseEnd, Step>,
    ) -> Result<(), Step> {
        let registration = match self.registered.take() {
            Some(plugin) => Ok(plugin),
            // One defect must not spoil every case after the one that found it.
            None => {
                self.harness.remove_plugin().await;
                self.harness.start_plugin()?;
                self.harness.register(self.harness.timeout).await
            }
        };

        let end = match registration {
            Ok(plugin) => disturb(self.harness, plugin).await?,
            Err(seen) => {
                let seen = format!("before this case, on a clean start: {seen}");
                CaseEnd::unregistered(Observation::fail(seen))
            }
        };
        self.report.record(case, end.observation);
        self.registered = end.registered;
        Ok(())
    }
}
