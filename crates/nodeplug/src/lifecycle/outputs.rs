//! Queues the outputs of the state machine until the event loop collects them.

use std::collections::VecDeque;
use std::time::Duration;

use nodeplug_util::backoff::jitter;

use super::messages::Action;
use super::timers::Timers;
use crate::model::Generation;

/// Every effect that a transition can have outside the state machine.
#[derive(Debug)]
pub(super) struct Outputs {
    pub(super) timers: Timers,
    actions: VecDeque<(Generation, Action)>,
    /// The generations whose view may have changed, in order and possibly with duplicates.
    changed: Vec<Generation>,
    rng: fastrand::Rng,
}

impl Outputs {
    pub(super) fn new(rng: fastrand::Rng) -> Self {
        Self {
            timers: Timers::default(),
            actions: VecDeque::new(),
            changed: Vec::new(),
            rng,
        }
    }

    pub(super) fn push_action(&mut self, id: Generation, action: Action) {
        self.actions.push_back((id, action));
    }

    pub(super) fn pop_action(&mut self) -> Option<(Generation, Action)> {
        self.actions.pop_front()
    }

    pub(super) fn mark_changed(&mut self, id: Generation) {
        self.changed.push(id);
    }

    pub(super) fn take_changed(&mut self) -> Vec<Generation> {
        std::mem::take(&mut self.changed)
    }

    /// Shortens a timer's delay by a random amount.
    pub(super) fn jitter(&mut self, delay: Duration) -> Duration {
        jitter(delay, &mut self.rng)
    }
}
