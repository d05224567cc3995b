//! How soon a pass may start, so that nothing on the host or in the cluster can flood the API
//! server.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nodeplug_wire::backoff::Backoff;
use nodeplug_wire::budget::Budget;

/// The requests for plugins that come and go: 50 a second, which a kubelet allows itself too.
const URGENT_REQUESTS: Budget = Budget::new(100, Duration::from_millis(20));
/// All other requests: 4 a second, which with the burst averages under 5.
const ROUTINE_REQUESTS: Budget = Budget::new(4, Duration::from_millis(250));
/// How often one name counts as urgent. Beyond that it flaps, or is refused again and again.
const URGENT_CHANGES: Budget = Budget::new(4, Duration::from_secs(60));

/// This many repairs, each within [`PEACE`] of the last, are a fight.
const REPAIRS_IN_A_FIGHT: u32 = 5;
const FIGHT_BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(60));
/// Repairs further apart than this are not related. It covers the back-off of both sides.
const PEACE: Duration = Duration::from_secs(180);

/// What a pass is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A plugin has come or gone.
    Urgent,
    /// Something else has changed on the host, such as a device's health, or a pass has failed.
    Update,
    /// The cluster may have changed.
    Check,
}

#[derive(Debug)]
pub(super) struct Pace {
    urgent_requests: Budget,
    routine_requests: Budget,
    /// The names that have changed lately.
    changes: BTreeMap<String, Budget>,
    has_urgent_change: bool,
    repairs: Option<Repairs>,
}

/// The latest run of passes that found our last write undone.
#[derive(Debug, Clone, Copy)]
struct Repairs {
    count: u32,
    last_at: Instant,
}

impl Pace {
    pub(super) fn new() -> Self {
        Self {
            urgent_requests: URGENT_REQUESTS,
            routine_requests: ROUTINE_REQUESTS,
            changes: BTreeMap::new(),
            has_urgent_change: false,
            repairs: None,
        }
    }

    /// The plugin of this name has come or gone.
    pub(super) fn note_plugin(&mut self, name: &str, now: Instant) {
        let budget = self.changes.entry(name.into()).or_insert(URGENT_CHANGES);
        if budget.try_spend(now) {
            self.has_urgent_change = true;
        }
    }

    pub(super) fn has_urgent_change(&self) -> bool {
        self.has_urgent_change
    }

    /// A pass has taken all changes so far.
    pub(super) fn note_changes_taken(&mut self, now: Instant) {
        self.has_urgent_change = false;
        self.changes.retain(|_, budget| !budget.is_full(now));
    }

    /// The earliest start of a pass.
    pub(super) fn allowed_at(&self, purpose: Purpose, now: Instant) -> Instant {
        match purpose {
            Purpose::Urgent => self.urgent_requests.available_at(now),
            Purpose::Update => self.routine_requests.available_at(now),
            Purpose::Check => {
                let allowed_at = self.routine_requests.available_at(now);
                allowed_at.max(self.end_of_fight_backoff().unwrap_or(now))
            }
        }
    }

    /// A pass goes on when its budget runs out, and the next one waits the longer for it.
    pub(super) fn note_requests(&mut self, purpose: Purpose, count: u32, now: Instant) {
        match purpose {
            Purpose::Urgent => self.urgent_requests.spend(count, now),
            Purpose::Update | Purpose::Check => self.routine_requests.spend(count, now),
        }
    }

    /// A pass has read the objects, and found them as the last one left them, or not.
    pub(super) fn note_read(&mut self, needs_repair: bool, now: Instant) {
        if self
            .repairs
            .is_some_and(|repairs| now >= repairs.last_at + PEACE)
        {
            self.repairs = None;
        }
        if needs_repair {
            let earlier = self.repairs.map_or(0, |repairs| repairs.count);
            self.repairs = Some(Repairs {
                count: earlier.saturating_add(1),
                last_at: now,
            });
        }
    }

    /// Whether another writer keeps undoing what we write.
    pub(super) fn is_in_a_fight(&self) -> bool {
        self.end_of_fight_backoff().is_some()
    }

    fn end_of_fight_backoff(&self) -> Option<Instant> {
        let repairs = self.repairs?;
        let rounds = repairs.count.checked_sub(REPAIRS_IN_A_FIGHT)?;
        Some(repairs.last_at + FIGHT_BACKOFF.after_failures(rounds))
    }
}
