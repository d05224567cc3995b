//! Runs the disruptive cases, such as a kubelet restart or `kill -9`, in sequence. Every plugin is
//! registered at the start of each case.

use std::collections::BTreeMap;

use crate::error::FailedStep;
use crate::harness::{Harness, SurvivingProcess};
use crate::kubelet::Identity;
use crate::observation::{CaseDefinition, Observation};
use crate::report::{Report, Verdict};

/// The result of one case for each plugin.
pub(super) type Observations = BTreeMap<Identity, Observation>;

/// The reason why a case was aborted before it produced any result.
pub(super) enum Abort {
    SurvivingProcess(SurvivingProcess),
    Error(FailedStep),
}

impl From<SurvivingProcess> for Abort {
    fn from(survivor: SurvivingProcess) -> Self {
        Self::SurvivingProcess(survivor)
    }
}

impl From<FailedStep> for Abort {
    fn from(step: FailedStep) -> Self {
        Self::Error(step)
    }
}

/// Calls `evaluate` for each expected plugin, and collects the results.
pub(super) fn evaluate_each_plugin(
    harness: &Harness,
    evaluate: impl Fn(&Identity) -> Observation,
) -> Observations {
    let expected = harness.expected.iter();
    expected
        .map(|plugin| (plugin.clone(), evaluate(plugin)))
        .collect()
}

/// Returns a pass for each plugin that has registered again, and `verdict_if_unregistered` for
/// every other expected plugin.
pub(super) fn evaluate_reregistration(
    harness: &Harness,
    verdict_if_unregistered: Verdict,
) -> Observations {
    evaluate_each_plugin(harness, |plugin| {
        if harness.registered.contains_key(plugin) {
            Observation::pass("registers again")
        } else {
            Observation::new(
                verdict_if_unregistered,
                harness.why_not_registered(Some(plugin)),
            )
        }
    })
}

pub(super) struct DisruptionRunner<'a> {
    harness: &'a mut Harness,
    report: &'a mut Report,
    /// A plugin process that survived our signals. Once this is set, the remaining cases are
    /// skipped, because restarting the command would only leave one more process that we cannot
    /// stop.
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
        case: CaseDefinition,
        applies_to: impl Fn(&Identity) -> bool,
        disrupt: impl AsyncFnOnce(&mut Harness) -> Result<Observations, Abort>,
    ) -> Result<(), FailedStep> {
        if !self.report.is_selected(case) || !self.harness.expected.iter().any(&applies_to) {
            return Ok(());
        }

        let result = match self.survivor.take() {
            Some(survivor) => Err(survivor.into()),
            None => ensure_registered_and_disrupt(self.harness, disrupt).await,
        };
        let observations = match result {
            Ok(observations) => observations,
            Err(Abort::Error(step)) => return Err(step),
            Err(Abort::SurvivingProcess(survivor)) => {
                let survivor = self.survivor.insert(survivor);
                evaluate_each_plugin(self.harness, |_| Observation::skip(&survivor))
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

/// Restarts the command if a plugin is not registered or its process has exited. Otherwise one
/// defect would also fail every case after the one that found it.
pub(super) async fn ensure_registered(harness: &mut Harness) -> Result<(), Abort> {
    harness.registered.retain(|_, plugin| plugin.is_alive());
    if !harness.all_registered() {
        harness.kill_plugin().await?;
        harness.kubelet.root().remove_stale_sockets();
        harness.start_plugin()?;
        harness.register_all(harness.timeout).await;
    }
    // Discard earlier `Register` calls, so that they do not count as the plugin's reaction to the
    // next case.
    harness.kubelet.socket_mut().discard_queued_calls();
    Ok(())
}

async fn ensure_registered_and_disrupt(
    harness: &mut Harness,
    disrupt: impl AsyncFnOnce(&mut Harness) -> Result<Observations, Abort>,
) -> Result<Observations, Abort> {
    ensure_registered(harness).await?;
    if harness.all_registered() {
        return disrupt(harness).await;
    }

    Ok(evaluate_each_plugin(harness, |plugin| {
        if harness.registered.contains_key(plugin) {
            return Observation::skip(
                "another plugin that the command starts did not register again",
            );
        }
        let reason = harness.why_not_registered(Some(plugin));
        Observation::fail(format!(
            "this case did not run, because registration failed after a clean restart: {reason}"
        ))
    }))
}
