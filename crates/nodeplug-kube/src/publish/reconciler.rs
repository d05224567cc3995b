//! Decides when to make a pass, what its target is, and what each waiting driver hears.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use nodeplug::{HandlerError, Registry, State, csi};
use tokio::time::{Instant, sleep, sleep_until};

use super::api::{Api, Fault, Mode};
use super::desired::{Entry, Proposal, Shared, Target};
use super::pass::Pass;
use super::{Error, Settings, lease, node};

/// How long a write may wait for other handshakes to join it.
const FOLD: Duration = Duration::from_millis(50);
const MAX_TRIES: usize = 8;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(2);

pub(super) struct Reconciler<'a> {
    api: &'a Api,
    settings: &'a Settings,
    shared: &'a Shared,
    registry: Registry,
    lease: Option<lease::Guard>,
    /// Counted from the first read, so that an outage does not use the grace up.
    grace_ends: Option<Instant>,
    grace_is_spent: bool,
    /// What was written for proposals that have not been accepted, to be taken back if they never are.
    stray_labels: BTreeMap<String, String>,
    stray_drivers: BTreeSet<String>,
    withheld_labels: BTreeSet<(String, String)>,
    /// The resource versions after the last pass. A watch that reports these tells us nothing.
    versions: [Option<String>; 2],
}

impl<'a> Reconciler<'a> {
    pub(super) fn new(
        api: &'a Api,
        settings: &'a Settings,
        shared: &'a Shared,
        registry: Registry,
    ) -> Self {
        let (grace_ends, grace_is_spent, stray_labels, stray_drivers, versions) =
            Default::default();
        Self {
            api,
            settings,
            shared,
            registry,
            lease: settings.yield_to_kubelet.then(lease::Guard::default),
            withheld_labels: BTreeSet::new(),
            grace_ends,
            grace_is_spent,
            stray_labels,
            stray_drivers,
            versions,
        }
    }

    pub(super) async fn run(mut self) -> Error {
        let mut retry = FIRST_RETRY;
        loop {
            let result = match self.check_lease().await {
                Ok(Some(error)) => return error,
                Ok(None) => self.reconcile().await,
                Err(fault) => Err(fault),
            };
            self.report(result.as_ref().err());
            if result.is_ok() {
                retry = FIRST_RETRY;
                self.wait_for_work().await;
            } else {
                sleep(jitter(retry)).await;
                retry = (retry * 2).min(LONGEST_RETRY);
            }
        }
    }

    async fn check_lease(&mut self) -> Result<Option<Error>, Fault> {
        // A kubelet can start at any time. Only a pass that a plugin is waiting for goes without the check.
        let is_urgent = *self.shared.ready.borrow() && self.shared.lock().dirty;
        let Some(lease) = self.lease.as_mut().filter(|_| !is_urgent) else {
            return Ok(None);
        };
        let held = lease.seconds_left(self.api).await?;
        Ok(held.map(|seconds_left| Error::LiveKubelet {
            node: self.api.node.clone(),
            seconds_left,
        }))
    }

    fn report(&self, fault: Option<&Fault>) {
        let mut state = self.shared.lock();
        let outage = fault.map(Fault::to_string);
        match (&state.outage, &outage) {
            (None, Some(outage)) => tracing::warn!("cannot publish: {outage}"),
            (Some(_), None) => tracing::info!("the cluster is up to date again"),
            _ => {}
        }
        match &outage {
            Some(outage) => state
                .proposals
                .drain(..)
                .for_each(|proposal| proposal.answer(Err(HandlerError::waiting(outage.clone())))),
            None => drop(self.shared.ready.send_replace(true)),
        }
        state.outage = outage;
    }

    async fn wait_for_work(&self) {
        let resync = Instant::now() + jitter(self.settings.resync_period);
        let deadline = self
            .grace_ends
            .filter(|_| !self.grace_is_spent)
            .map_or(resync, |ends| resync.min(ends));
        while !self.has_work() {
            tokio::select! {
                () = self.shared.wake.notified() => {}
                () = sleep_until(deadline) => return,
            }
        }
        let latest = Instant::now() + FOLD;
        while Instant::now() < latest && self.others_are_coming() {
            sleep(Duration::from_millis(1)).await;
        }
    }

    fn has_work(&self) -> bool {
        let mut state = self.shared.lock();
        let observed = std::mem::take(&mut state.observed);
        state.dirty
            || observed
                .iter()
                .zip(&self.versions)
                .any(|(seen, known)| seen.is_some() && seen != known)
    }

    fn others_are_coming(&self) -> bool {
        let waiting = self.shared.lock().proposals.len();
        waiting > 0 && self.registry.handshakes() > waiting
    }

    async fn reconcile(&mut self) -> Result<(), Fault> {
        let (mut proposals, withdrawn) = {
            let mut state = self.shared.lock();
            state.dirty = false;
            (
                std::mem::take(&mut state.proposals),
                state.withdrawn.clone(),
            )
        };
        let mut result = Err(Fault::Conflict);
        for _ in 0..MAX_TRIES {
            result = self.try_once(&mut proposals).await;
            if !matches!(result, Err(Fault::Conflict)) {
                break;
            }
        }
        let mut state = self.shared.lock();
        if result.is_err() {
            state.proposals.append(&mut proposals);
            return result;
        }
        state.withdrawn.retain(|name| !withdrawn.contains(name));
        for proposal in proposals {
            state
                .published
                .insert(proposal.name.clone(), proposal.entry.clone());
            proposal.answer(Ok(()));
        }
        Ok(())
    }

    /// Refuses, and takes out of `proposals`, each that cannot be published.
    async fn try_once(&mut self, proposals: &mut Vec<Proposal>) -> Result<(), Fault> {
        let mut pass = Pass::read(self.api).await?;
        let base = self.base_target(&pass, proposals);
        let mut target = base.clone();
        let collides = |proposal: &Proposal, target: &Target| {
            node::collision(&pass.node, target, &proposal.name, &proposal.entry)
        };
        for proposal in std::mem::take(proposals) {
            if let Some(reason) = collides(&proposal, &target) {
                proposal.answer(Err(HandlerError::refused(reason)));
            } else {
                target
                    .drivers
                    .insert(proposal.name.clone(), proposal.entry.clone());
                proposals.push(proposal);
            }
        }

        let result = pass.write(&target, Mode::Write).await;
        self.stray_labels.append(&mut pass.added_labels);
        if let Err(Fault::Rejected(_)) = &result
            && self.isolate_faults(&mut pass, &base, proposals).await?
        {
            return Err(Fault::Conflict);
        }
        result?;
        self.stray_labels.clear();
        self.stray_drivers.clear();
        self.versions = pass.resource_versions();
        self.warn_of_labels(&pass, &target);
        Ok(())
    }

    /// After a rejected write, sets aside what is at fault. Returns whether the write is worth another try.
    async fn isolate_faults(
        &mut self,
        pass: &mut Pass<'_>,
        base: &Target,
        proposals: &mut Vec<Proposal>,
    ) -> Result<bool, Fault> {
        pass.check_access().await?;
        for (name, entry) in &base.drivers {
            self.withheld_labels.extend(
                pass.forbidden_labels(entry)
                    .await?
                    .into_iter()
                    .map(|key| (name.clone(), key)),
            );
        }
        if self.withheld_labels != base.withheld_labels {
            return Ok(true);
        }
        pass.write(base, Mode::DryRun).await?;
        let suspects: Vec<(&String, &Entry)> = proposals
            .iter()
            .map(|proposal| (&proposal.name, &proposal.entry))
            .collect();
        let culprits = pass.find_culprits(base, &suspects).await?;
        for (name, reason) in &culprits {
            let Some(index) = proposals.iter().position(|proposal| proposal.name == *name) else {
                continue;
            };
            let forbidden = pass.forbidden_labels(&proposals[index].entry).await?;
            let proposal = proposals.remove(index);
            let remedy = forbidden
                .first()
                .and_then(|key| self.label_remedy(&proposal.entry, key));
            let remedy = remedy.unwrap_or_else(|| "Change what the driver reports".into());
            proposal.answer(Err(HandlerError::refused(format!(
                "the API server refused the driver: {reason}. {remedy}"
            ))));
        }
        Ok(!culprits.is_empty())
    }

    fn label_remedy(&self, entry: &Entry, key: &str) -> Option<String> {
        let command = node::label_command(&self.api.node, key, entry.topology.get(key)?);
        Some(format!(
            "Use another topology key, or run as an administrator: {command}"
        ))
    }

    /// The target without the proposals.
    fn base_target(&mut self, pass: &Pass<'_>, proposals: &[Proposal]) -> Target {
        let now = Instant::now();
        let grace_ends = self
            .grace_ends
            .get_or_insert(now + self.settings.orphan_grace);
        if !self.registry.is_synced() {
            // Until the host has tried what is on disk, nothing is known to be an orphan.
            *grace_ends = (*grace_ends).max(now + FIRST_RETRY);
        }
        self.grace_is_spent = now >= *grace_ends;
        let state = self.shared.lock();
        let mut spared = pass.listed_drivers();
        spared.retain(|name| {
            !state.published.contains_key(name)
                && !state.withdrawn.contains(name)
                && !self.stray_drivers.contains(name)
        });
        if self.grace_is_spent && !spared.is_empty() {
            let expected = self.expected_drivers();
            spared.retain(|name| expected.contains(name));
        }
        let unlisted = proposals
            .iter()
            .map(|proposal| &proposal.name)
            .filter(|name| !spared.contains(*name));
        self.stray_drivers.extend(unlisted.cloned());
        self.withheld_labels
            .retain(|(name, key)| state.published.contains_key(name) && !pass.has_label(key));
        let (drivers, stray_labels) = (state.published.clone(), self.stray_labels.clone());
        Target {
            drivers,
            spared,
            stray_labels,
            withheld_labels: self.withheld_labels.clone(),
            migrated_plugins: self.settings.migrated_plugins.clone(),
            resources: state.resources.clone(),
        }
    }

    /// Drivers whose sockets are there but not registered yet.
    fn expected_drivers(&self) -> BTreeSet<String> {
        let snapshot = self.registry.snapshot();
        let drivers = snapshot
            .plugins()
            .iter()
            .filter(|plugin| plugin.kind() == Some(csi::PLUGIN_TYPE));
        let expected =
            drivers.filter(|plugin| matches!(plugin.state(), State::Pending | State::Unreachable));
        expected
            .filter_map(|plugin| plugin.name().map(Into::into))
            .collect()
    }

    /// A label that changed under a registered driver is reported, and the driver is left to serve its volumes.
    fn warn_of_labels(&self, pass: &Pass<'_>, target: &Target) {
        let collision = |(name, entry): (&String, &Entry)| {
            node::collision(&pass.node, &Target::default(), name, entry)
                .map(|reason| format!("{name}: {reason}"))
        };
        let withheld = |(name, key): &(String, String)| {
            Some(format!(
                "{name}: this identity may not put back the label {key}. {}",
                self.label_remedy(target.drivers.get(name)?, key)?
            ))
        };
        let warnings: Vec<_> = target
            .drivers
            .iter()
            .filter_map(collision)
            .chain(target.withheld_labels.iter().filter_map(withheld))
            .collect();
        let mut state = self.shared.lock();
        warnings
            .iter()
            .filter(|warning| !state.warnings.contains(warning))
            .for_each(|warning| tracing::warn!("{warning}"));
        state.warnings = warnings;
    }
}

/// Keeps thousands of nodes that started together from asking together.
fn jitter(period: Duration) -> Duration {
    period.mul_f64(0.8 + 0.4 * fastrand::f64())
}
