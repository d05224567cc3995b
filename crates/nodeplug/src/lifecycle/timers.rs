//! The state machine's deadlines, ordered by time.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use crate::model::Generation;

/// The purpose of a deadline.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Timer {
    /// Try again after a failed `GetInfo`, registration or activation.
    Retry,
    /// Probe an instance whose connection has closed.
    Probe,
    /// Resend a success notification that failed.
    Notify,
    /// Stop waiting for the successor of a replaced instance.
    Linger,
}

/// At most one deadline for each generation and [`Timer`].
#[derive(Debug, Default)]
pub(super) struct Timers {
    by_time: BTreeSet<(Instant, Generation, Timer)>,
    /// The same deadlines, indexed so that a timer can be found and cleared.
    by_timer: HashMap<(Generation, Timer), Instant>,
}

impl Timers {
    /// Sets a timer, replacing its deadline if it is already set.
    pub(super) fn set(&mut self, id: Generation, timer: Timer, deadline: Instant) {
        self.clear(id, timer);
        self.by_timer.insert((id, timer), deadline);
        self.by_time.insert((deadline, id, timer));
    }

    pub(super) fn clear(&mut self, id: Generation, timer: Timer) {
        if let Some(deadline) = self.by_timer.remove(&(id, timer)) {
            self.by_time.remove(&(deadline, id, timer));
        }
    }

    pub(super) fn clear_all(&mut self, id: Generation) {
        for timer in [Timer::Retry, Timer::Probe, Timer::Notify, Timer::Linger] {
            self.clear(id, timer);
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let &(deadline, _, _) = self.by_time.first()?;
        Some(deadline)
    }

    /// Clears and returns the earliest timer, if it is due.
    pub(super) fn pop_due(&mut self, now: Instant) -> Option<(Generation, Timer)> {
        let &(deadline, id, timer) = self.by_time.first()?;
        if deadline > now {
            return None;
        }
        self.clear(id, timer);
        Some((id, timer))
    }
}
