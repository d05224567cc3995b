use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use super::Generation;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Timer {
    Retry,
    Probe,
    Notify,
    Linger,
}

/// At most one deadline for each generation and purpose.
#[derive(Debug, Default)]
pub(super) struct Timers {
    by_time: BTreeSet<(Instant, Generation, Timer)>,
    by_owner: HashMap<(Generation, Timer), Instant>,
}

impl Timers {
    pub(super) fn set(&mut self, id: Generation, timer: Timer, at: Instant) {
        self.clear(id, timer);
        self.by_owner.insert((id, timer), at);
        self.by_time.insert((at, id, timer));
    }

    pub(super) fn clear(&mut self, id: Generation, timer: Timer) {
        if let Some(at) = self.by_owner.remove(&(id, timer)) {
            self.by_time.remove(&(at, id, timer));
        }
    }

    pub(super) fn clear_all(&mut self, id: Generation) {
        for timer in [Timer::Retry, Timer::Probe, Timer::Notify, Timer::Linger] {
            self.clear(id, timer);
        }
    }

    pub(super) fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|&(at, ..)| at)
    }

    pub(super) fn pop_due(&mut self, now: Instant) -> Option<(Generation, Timer)> {
        let &(_, id, timer) = self.by_time.first().filter(|(at, ..)| *at <= now)?;
        self.clear(id, timer);
        Some((id, timer))
    }
}
