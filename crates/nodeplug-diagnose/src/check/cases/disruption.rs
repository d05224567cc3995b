//! Runs the cases that disturb the plugins one after another, each with all of them registered.

use std::collections::BTreeMap;

use crate::check::harness::{Harness, OutOfReach};
use crate::check::kubelet::Identity;
use crate::check::observation::{Definition, Observation};
use crate::check::report::{Report, Verdict};
use crate::error::Step;

/// What a case has seen of each plugin.
pub(super) type Observations = BTreeMap<Identity, Observation>;

/// Why a case has nothing to say of any plugin.
pub(super) enum Stop {
    OutOfReach(OutOfReach),
    Error(Step),
}

impl From<OutOfReach> for Stop {
    fn from(survivor: OutOfReach) -> Self {
        Self::OutOfReach(survivor)
    }
}

impl From<Step> for Stop {
    fn from(step: Step) -> Self {
        Self::Error(step)
    }
}

/// Judges each plugin that is expected.
pub(super) fn for_each(
    harness: &Harness,
    judge: impl Fn(&Identity) -> Observation,
) -> Observations {
    let expected = harness.expected.iter();
    expected
        .map(|plugin| (plugin.clone(), judge(plugin)))
        .collect()
}

/// A pass for each plugin that has registered again, and `otherwise` for the rest.
pub(super) fn of_registration(harness: &Harness, otherwise: Verdict) -> Observations {
    for_each(harness, |plugin| {
        if harness.registered.contains_key(plugin) {
            Observation::pass("registers again")
        } else {
            Observation::new(otherwise, harness.why_not(Some(plugin)))
        }
    })
}

pub(super) struct Series<'a> {
    harness: &'a mut Harness,
    report: &'a mut Report,
    /// Once there is a survivor, another start would only add one more.
    survivor: Option<OutOfReach>,
}

impl<'a> Series<'a> {
    pub(super) fn new(harness: &'a mut Harness, report: &'a mut Report) -> Self {
        Self {
            harness,
            report,
            survivor: None,
        }
    }

    /// Runs one case, and records it for the plugins that it `is_about`.
    pub(super) async fn run(
        &mut self,
        case: Definition,
        is_about: impl Fn(&Identity) -> bool,
        disturb: impl AsyncFnOnce(&mut Harness) -> Result<Observations, Stop>,
    ) -> Result<(), Step> {
        if !self.report.includes(case) || !self.harness.expected.iter().any(&is_about) {
            return Ok(());
        }

        let result = match self.survivor.take() {
            Some(survivor) => Err(survivor.into()),
            None => on_registered_plugins(self.harness, disturb).await,
        };
        let observations = match result {
            Ok(observations) => observations,
            Err(Stop::Error(step)) => return Err(step),
            Err(Stop::OutOfReach(survivor)) => {
                let survivor = self.survivor.insert(survivor);
                for_each(self.harness, |_| Observation::skip(&survivor))
            }
        };

        for (plugin, observation) in observations {
            if is_about(&plugin) {
                self.report.record(&plugin, case, observation);
            }
        }
        Ok(())
    }
}

/// Starts the command afresh if a plugin is missing or dead. One defect must not spoil every case
/// after the one that found it.
pub(super) async fn restore(harness: &mut Harness) -> Result<(), Stop> {
    harness.registered.retain(|_, plugin| plugin.is_alive());
    if !harness.has_all() {
        harness.kill_plugin().await?;
        harness.kubelet.root().remove_stale_sockets();
        harness.start_plugin()?;
        harness.wait_for_all(harness.timeout).await;
    }
    // A call from before a case must not pass for the plugin's answer to that case.
    harness.kubelet.socket().forget_calls();
    Ok(())
}

async fn on_registered_plugins(
    harness: &mut Harness,
    disturb: impl AsyncFnOnce(&mut Harness) -> Result<Observations, Stop>,
) -> Result<Observations, Stop> {
    restore(harness).await?;
    if harness.has_all() {
        return disturb(harness).await;
    }

    Ok(for_each(harness, |plugin| {
        if harness.registered.contains_key(plugin) {
            return Observation::skip("another plugin of the command did not come back");
        }
        let reason = harness.why_not(Some(plugin));
        Observation::fail(format!("before this case, on a clean start: {reason}"))
    }))
}
