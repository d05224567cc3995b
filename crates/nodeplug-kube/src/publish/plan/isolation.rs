//! Fault isolation: uses dry runs to find out why the API server rejected a write that covers
//! several drivers, so that only the drivers at fault are refused.
//!
//! A *proposal* is a driver's request to be published.

use std::collections::VecDeque;

use serde_json::Value;

use super::ApiError;
use super::messages::{Mode, Proposal, ProposalId, Request};
use super::node;
use super::objects::Objects;
use super::target::{DriverLabel, Target};
use super::writes::Writes;
use crate::api::ErrorKind;

/// One test for a cause of the rejection, which takes one or a few dry runs. Probes run in the
/// order of these variants.
#[derive(Debug)]
enum Probe {
    /// Tests whether the publisher may write at all. If not, no driver is at fault.
    Access,
    /// Tests whether the publisher may restore this label of a published driver. A node's own
    /// credentials may set only certain labels.
    PublishedLabel(DriverLabel),
    /// Tests whether the API server accepts a write with only the drivers that are already
    /// published.
    PublishedOnly,
    /// Tests whether the API server accepts a write that adds these proposals. A rejected group is
    /// bisected, so finding one bad driver among a hundred takes about a dozen probes.
    Group(Vec<Proposal>),
    /// Tests whether the publisher may set this label of a rejected proposal. The result determines
    /// the advice in the driver's error message.
    ProposalLabel(ProposalId, DriverLabel),
}

/// The labels and proposals that the API server rejects.
#[derive(Debug, Default)]
pub(super) struct RejectionCauses {
    pub(super) forbidden_labels: Vec<DriverLabel>,
    pub(super) rejected_proposals: Vec<RejectedProposal>,
}

/// A proposal that the API server rejects even on its own.
#[derive(Debug)]
pub(super) struct RejectedProposal {
    pub(super) id: ProposalId,
    reason: String,
    /// The first of its labels that the publisher is not allowed to set.
    forbidden_label: Option<DriverLabel>,
}

impl RejectedProposal {
    /// Returns the error message for the driver.
    pub(super) fn error_message(&self, node_name: &str) -> String {
        let remedy = match &self.forbidden_label {
            Some(label) => node::forbidden_label_remedy(node_name, label),
            None => "Change what the driver returns from NodeGetInfo".into(),
        };
        format!(
            "the API server refused the driver: {}. {remedy}",
            self.reason
        )
    }
}

/// A search in progress for the cause of a rejected write.
#[derive(Debug)]
pub(super) struct FaultIsolation {
    /// The error with which the API server rejected the original write.
    rejection: ApiError,
    base: Target,
    /// The remaining probes. `dry_runs` holds the requests of the first probe.
    probes: VecDeque<Probe>,
    dry_runs: Writes,
    causes: RejectionCauses,
}

impl FaultIsolation {
    pub(super) fn new(
        rejection: ApiError,
        base: &Target,
        batch: &[Proposal],
        objects: &Objects,
    ) -> Self {
        let mut probes = VecDeque::from([Probe::Access]);
        for label in base.writable_labels() {
            if !objects.has_label(&label.key) {
                probes.push_back(Probe::PublishedLabel(label));
            }
        }
        probes.push_back(Probe::PublishedOnly);
        if !batch.is_empty() {
            probes.push_back(Probe::Group(batch.to_vec()));
        }
        Self {
            rejection,
            base: base.clone(),
            probes,
            dry_runs: Writes::access_check(objects),
            causes: RejectionCauses::default(),
        }
    }

    pub(super) fn request(&self, objects: &Objects) -> Option<Request> {
        self.dry_runs.next_request(objects)
    }

    /// Handles the reply to [`request`](Self::request). An error ends the search.
    pub(super) fn handle_reply(
        &mut self,
        reply: Result<Value, ApiError>,
        objects: &mut Objects,
    ) -> Result<(), ApiError> {
        match self.dry_runs.handle_reply(reply, objects) {
            Ok(()) if !self.dry_runs.is_done() => return Ok(()),
            Ok(()) => {
                self.probes.pop_front();
            }
            Err(error) if error.kind() == ErrorKind::Rejected => {
                if let Some(probe) = self.probes.pop_front() {
                    self.handle_rejection(probe, error, objects)?;
                }
            }
            Err(error) => return Err(error),
        }
        self.start_next_probe(objects);
        Ok(())
    }

    pub(super) fn is_done(&self) -> bool {
        self.probes.is_empty()
    }

    /// Returns what to omit from the next attempt, or the original rejection if no cause was found.
    pub(super) fn into_causes(self) -> Result<RejectionCauses, ApiError> {
        if self.causes.forbidden_labels.is_empty() && self.causes.rejected_proposals.is_empty() {
            return Err(self.rejection);
        }
        Ok(self.causes)
    }

    fn handle_rejection(
        &mut self,
        probe: Probe,
        error: ApiError,
        objects: &Objects,
    ) -> Result<(), ApiError> {
        let reason = error.message().to_owned();
        match probe {
            Probe::Access | Probe::PublishedOnly => return Err(error),
            Probe::PublishedLabel(label) => {
                self.causes.forbidden_labels.push(label);
                // Keep only the `PublishedLabel` probes. Every other kind of probe would include
                // this label, and would be rejected because of it.
                self.probes
                    .retain(|later| matches!(later, Probe::PublishedLabel(_)));
            }
            Probe::Group(group) => match &group[..] {
                [proposal] => self.add_rejected_proposal(proposal, reason, objects),
                _ => {
                    let (first, second) = group.split_at(group.len() / 2);
                    self.probes.push_back(Probe::Group(first.to_vec()));
                    self.probes.push_back(Probe::Group(second.to_vec()));
                }
            },
            Probe::ProposalLabel(id, label) => {
                if let Some(rejected) = self
                    .causes
                    .rejected_proposals
                    .iter_mut()
                    .find(|it| it.id == id)
                {
                    rejected.forbidden_label.get_or_insert(label);
                }
            }
        }
        Ok(())
    }

    fn add_rejected_proposal(&mut self, proposal: &Proposal, reason: String, objects: &Objects) {
        self.causes.rejected_proposals.push(RejectedProposal {
            id: proposal.id,
            reason,
            forbidden_label: None,
        });
        for label in proposal.entry.labels(&proposal.name) {
            if !objects.has_label(&label.key) {
                self.probes
                    .push_back(Probe::ProposalLabel(proposal.id, label));
            }
        }
    }

    /// Advances to the next probe that needs a request. A probe with nothing to write cannot be
    /// rejected, so it is skipped.
    fn start_next_probe(&mut self, objects: &Objects) {
        while let Some(probe) = self.probes.front() {
            self.dry_runs = self.plan_dry_runs(probe, objects);
            if !self.dry_runs.is_done() {
                return;
            }
            self.probes.pop_front();
        }
    }

    fn plan_dry_runs(&self, probe: &Probe, objects: &Objects) -> Writes {
        match probe {
            Probe::Access => Writes::access_check(objects),
            Probe::PublishedLabel(label) | Probe::ProposalLabel(_, label) => {
                Writes::label_check(label)
            }
            Probe::PublishedOnly => Writes::to_reach(&self.base, objects, Mode::DryRun),
            Probe::Group(group) => {
                let mut target = self.base.clone();
                for proposal in group {
                    target
                        .drivers
                        .insert(proposal.name.clone(), proposal.entry.clone());
                }
                Writes::to_reach(&target, objects, Mode::DryRun)
            }
        }
    }
}
