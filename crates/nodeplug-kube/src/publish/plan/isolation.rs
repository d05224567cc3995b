//! Finds by dry runs why the API server rejected a write that several drivers share, so that only
//! those at fault fail.

use std::collections::VecDeque;

use serde_json::Value;

use super::ApiError;
use super::messages::{Mode, Proposal, ProposalId, Request};
use super::node;
use super::objects::Objects;
use super::target::{DriverLabel, Target};
use super::writes::Writes;

/// What one dry run, or a few, are to find out. They are asked in this order.
#[derive(Debug)]
enum Question {
    /// May we write at all? If not, the rejection is no driver's fault.
    Access,
    /// May we put back this label of a published driver? A node's own identity may set only some.
    PublishedLabel(DriverLabel),
    /// Are the published drivers taken without any proposal?
    Base,
    /// Are these proposals taken? A group that is not is halved, so one bad driver among a hundred
    /// costs about a dozen questions.
    Group(Vec<Proposal>),
    /// May we set this label of a rejected proposal? The answer decides what its driver is advised.
    CulpritLabel(ProposalId, DriverLabel),
}

/// What the API server will not take.
#[derive(Debug, Default)]
pub(super) struct Findings {
    pub(super) forbidden_labels: Vec<DriverLabel>,
    pub(super) culprits: Vec<Culprit>,
}

/// A proposal that is rejected even alone.
#[derive(Debug)]
pub(super) struct Culprit {
    pub(super) id: ProposalId,
    reason: String,
    /// The first of its labels that we may not set.
    forbidden_label: Option<DriverLabel>,
}

impl Culprit {
    /// What the driver is told.
    pub(super) fn explain(&self, node_name: &str) -> String {
        let remedy = match &self.forbidden_label {
            Some(label) => node::forbidden_label_remedy(node_name, label),
            None => "Change what the driver reports".into(),
        };
        format!(
            "the API server refused the driver: {}. {remedy}",
            self.reason
        )
    }
}

/// A search that is under way.
#[derive(Debug)]
pub(super) struct Isolation {
    /// What the API server said of the shared write.
    rejection: String,
    base: Target,
    /// The first is the one that `dry_runs` asks.
    questions: VecDeque<Question>,
    dry_runs: Writes,
    findings: Findings,
}

impl Isolation {
    pub(super) fn new(
        rejection: String,
        base: &Target,
        batch: &[Proposal],
        objects: &Objects,
    ) -> Self {
        let mut questions = VecDeque::from([Question::Access]);
        for label in base.labels() {
            if !objects.has_label(&label.key) {
                questions.push_back(Question::PublishedLabel(label));
            }
        }
        questions.push_back(Question::Base);
        if !batch.is_empty() {
            questions.push_back(Question::Group(batch.to_vec()));
        }
        Self {
            rejection,
            base: base.clone(),
            questions,
            dry_runs: Writes::try_access(objects),
            findings: Findings::default(),
        }
    }

    pub(super) fn request(&self, objects: &Objects) -> Option<Request> {
        self.dry_runs.request(objects)
    }

    /// Takes the reply to [`request`](Self::request). An error ends the search.
    pub(super) fn handle_reply(
        &mut self,
        reply: Result<Value, ApiError>,
        objects: &mut Objects,
    ) -> Result<(), ApiError> {
        match self.dry_runs.handle_reply(reply, objects) {
            Ok(()) if !self.dry_runs.is_done() => return Ok(()),
            Ok(()) => {
                self.questions.pop_front();
            }
            Err(ApiError::Rejected(reason)) => {
                if let Some(question) = self.questions.pop_front() {
                    self.handle_rejection(question, reason, objects)?;
                }
            }
            Err(error) => return Err(error),
        }
        self.ask_next(objects);
        Ok(())
    }

    pub(super) fn is_done(&self) -> bool {
        self.questions.is_empty()
    }

    /// What to leave out of the next attempt. With nothing found, the rejection stands.
    pub(super) fn into_findings(self) -> Result<Findings, ApiError> {
        if self.findings.forbidden_labels.is_empty() && self.findings.culprits.is_empty() {
            return Err(ApiError::Rejected(self.rejection));
        }
        Ok(self.findings)
    }

    fn handle_rejection(
        &mut self,
        question: Question,
        reason: String,
        objects: &Objects,
    ) -> Result<(), ApiError> {
        match question {
            Question::Access | Question::Base => return Err(ApiError::Rejected(reason)),
            Question::PublishedLabel(label) => {
                self.findings.forbidden_labels.push(label);
                // Every later write has this label in it, and would be blamed for it.
                self.questions
                    .retain(|later| matches!(later, Question::PublishedLabel(_)));
            }
            Question::Group(group) => match &group[..] {
                [proposal] => self.add_culprit(proposal, reason, objects),
                _ => {
                    let (first, second) = group.split_at(group.len() / 2);
                    self.questions.push_back(Question::Group(first.to_vec()));
                    self.questions.push_back(Question::Group(second.to_vec()));
                }
            },
            Question::CulpritLabel(id, label) => {
                if let Some(culprit) = self.findings.culprits.iter_mut().find(|c| c.id == id) {
                    culprit.forbidden_label.get_or_insert(label);
                }
            }
        }
        Ok(())
    }

    fn add_culprit(&mut self, proposal: &Proposal, reason: String, objects: &Objects) {
        self.findings.culprits.push(Culprit {
            id: proposal.id,
            reason,
            forbidden_label: None,
        });
        for label in proposal.entry.labels(&proposal.name) {
            if !objects.has_label(&label.key) {
                self.questions
                    .push_back(Question::CulpritLabel(proposal.id, label));
            }
        }
    }

    /// Moves on to the first question that takes a request. What needs no write cannot be rejected.
    fn ask_next(&mut self, objects: &Objects) {
        while let Some(question) = self.questions.front() {
            self.dry_runs = self.dry_runs_for(question, objects);
            if !self.dry_runs.is_done() {
                return;
            }
            self.questions.pop_front();
        }
    }

    fn dry_runs_for(&self, question: &Question, objects: &Objects) -> Writes {
        match question {
            Question::Access => Writes::try_access(objects),
            Question::PublishedLabel(label) | Question::CulpritLabel(_, label) => {
                Writes::try_label(label)
            }
            Question::Base => Writes::towards(&self.base, objects, Mode::DryRun),
            Question::Group(group) => {
                let mut target = self.base.clone();
                for proposal in group {
                    target
                        .drivers
                        .insert(proposal.name.clone(), proposal.entry.clone());
                }
                Writes::towards(&target, objects, Mode::DryRun)
            }
        }
    }
}
