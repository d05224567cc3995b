//! Runs the disruptive cases, such as a kubelet restart or `kill -9`, in sequence. Every plugin is
//! registered at the start of each case.

use std::collections::BTreeMap;

use crate::error::Step;
use crate::harness::{Harness, SurvivingProcess};
use crate::kubelet::Identity;
use crate::observation::{Definition, Observation};
use crate::report::{Report, Verdict};

/// The result of one case for each plugin.
pub(super) type Observations = BTreeMap<Identity, Observation>;

/// The reason why a case was aborted before it produced any result.
pub(super) enum Stop {
    SurvivingProcess(SurvivingProcess),
    Error(Step),
}

impl From<SurvivingProcess> for Stop {
    fn from(survivor: SurvivingProcess) -> Self {
        Self::SurvivingProcess(survivor)
    }
}

impl From<Step> for Stop {
    fn from(step: Step) -> Self {
        Self::Error(step)
    }
}

/// Calls `judge` for each expected plugin, and collects the results.
pub(super) fn for_each(
    harness: &Harness,
    judge: impl Fn(&Identity) -> Observation,
) -> Observations {
    let expected = harness.expected.iter();
    expected
        .map(|plugin| (plugin.clone(), judge(plugin)))
        .collect()
}

/// Returns a pass for each plugin that has registered again, and the verdict `otherwise` for the
/// rest.
pub(super) fn judge_registration(harness: &Harness, otherwise: Verdict) -> Observations {
    for_each(harness, |plugin| {
        if harness.registered.contains_key(plugin) {
            Observation::pass("registers again")
        } else {
            Observation::new(otherwise, harness.why_not_registered(Some(plugin)))
        }
    })
}

pub(super) struct DisruptionRunner<'a> {
    harness: &'a mut Harness,
    report: &'a mut Report,
    /// A plugin process that survived our signals. Once this is set, the remaining cases are
    /// skipped, because restarting the command would only leave another such process.
    survivor: Option<SurvivingProcess>,
}

impl<'a> DisruptionRunner<'a> {
    pub(super) fn new(harness: &'a mut Harness, report: &'a mut Report) -> Self {
        Self {
            harness,
            report,
            survivor: None,
        }
    }

    /// Runs one case, and records its result for each plugin that `applies_to` selects.
    pub(super) async fn run(
        &mut self,
        case: Definition,
        applies_to: impl Fn(&Identity) -> bool,
        disrupt: impl AsyncFnOnce(&mut Harness) -> Result<Observations, Stop>,
    ) -> Result<(), Step> {
        if !self.report.includes(case) || !self.harness.expected.iter().any(&applies_to) {
            return Ok(());
        }

        let result = match self.survivor.take() {
            Some(survivor) => Err(survivor.into()),
            None => on_registered_plugins(self.harness, disrupt).await,
        };
        let observations = match result {
            Ok(observations) => observations,
            Err(Stop::Error(step)) => return Err(step),
            Err(Stop::SurvivingProcess(survivor)) => {
                let survivor = self.survivor.insert(survivor);
                for_each(self.harness, |_| Observation::skip(&survivor))
            }
        };

        for (plugin, observation) in observations {
            if applies_to(&plugin) {
                self.report.record(&plugin, case, observation);
            }
        }
        Ok(())
    }
}

/// Restarts the command if a plugin is missing or dead. Otherwise one defect would also fail every
/// case after the one that found it.
pub(super) async fn ensure_registered(harness: &mut Harness) -> Result<(), Stop> {
    harness.registered.retain(|_, plugin| plugin.is_alive());
    if !harness.all_registered() {
        harness.kill_plugin().await?;
        harness.kubelet.root().remove_stale_sockets();
        harness.start_plugin()?;
        harness.wait_for_all(harness.timeout).await;
    }
    // Discard earlier `Register` calls, so that they do not count as the plugin's reaction to the
    // next case.
    harness.kubelet.socket().forget_calls();
    Ok(())
}

async fn on_registered_plugins(
    harness: &mut Harness,
    disrupt: impl AsyncFnOnce(&mut Harness) -> Result<Observations, Stop>,
) -> Result<Observations, Stop> {
    ensure_registered(harness).await?;
    if harness.all_registered() {
        return disrupt(harness).await;
    }

    Ok(for_each(harness, |plugin| {
        if harness.registered.contains_key(plugin) {
            return Observation::skip("another plugin of the command did not register again");
        }
        let reason = harness.why_not_registered(Some(plugin));
        Observation::fail(format!("before this case, on a clean start: {reason}"))
    }))
}
