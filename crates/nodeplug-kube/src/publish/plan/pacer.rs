//! Limits how soon a pass (one round of reconciliation) may start, so that no activity on the host
//! or in the cluster can flood the API server.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nodeplug_util::backoff::Backoff;
use nodeplug_util::token_bucket::TokenBucket;

/// The budget for plugins that register or deregister: 50 requests per second, the same as the
/// kubelet's default limit.
const URGENT_REQUEST_BUDGET: TokenBucket = TokenBucket::new(100, Duration::from_millis(20));
/// The budget for all other requests: 4 per second. Even with the burst, the average stays under 5
/// per second.
const ROUTINE_REQUEST_BUDGET: TokenBucket = TokenBucket::new(4, Duration::from_millis(250));
/// Limits how many registrations and deregistrations of one plugin name count as urgent. A plugin
/// that exceeds this is flapping, or is being refused repeatedly.
const URGENT_CHANGE_BUDGET: TokenBucket = TokenBucket::new(4, Duration::from_secs(60));

/// A *repair* is a pass that finds the publisher's previous writes undone. This many repairs, each
/// within [`REPAIR_WINDOW`] of the previous one, indicate a competing writer that keeps undoing the
/// publisher's changes.
const COMPETING_WRITER_THRESHOLD: u32 = 5;
const COMPETING_WRITER_BACKOFF: Backoff =
    Backoff::new(Duration::from_secs(2), Duration::from_secs(60));
/// Repairs that are further apart than this are unrelated. The window is long enough to cover the
/// back-off of both the publisher and the competing writer.
const REPAIR_WINDOW: Duration = Duration::from_secs(180);

/// The reason for a pass, which determines the budget that it uses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A plugin has registered or deregistered.
    Urgent,
    /// Something else has changed on the host, such as a device's health, or a pass has failed.
    Update,
    /// The cluster may have changed.
    Check,
}

#[derive(Debug)]
pub(super) struct Pacer {
    urgent_requests: TokenBucket,
    routine_requests: TokenBucket,
    /// A budget of urgent changes for each plugin name that has changed recently.
    change_budgets: BTreeMap<String, TokenBucket>,
    has_urgent_change: bool,
    repairs: Option<RepairSeries>,
}

/// The latest series of passes that found the previous write undone.
#[derive(Debug, Clone, Copy)]
struct RepairSeries {
    count: u32,
    last_at: Instant,
}

impl Pacer {
    pub(super) fn new() -> Self {
        Self {
            urgent_requests: URGENT_REQUEST_BUDGET,
            routine_requests: ROUTINE_REQUEST_BUDGET,
            change_budgets: BTreeMap::new(),
            has_urgent_change: false,
            repairs: None,
        }
    }

    /// Records that the plugin with this name has registered or deregistered.
    pub(super) fn record_plugin_change(&mut self, name: &str, now: Instant) {
        let budget = self
            .change_budgets
            .entry(name.into())
            .or_insert(URGENT_CHANGE_BUDGET);
        if budget.try_spend(now) {
            self.has_urgent_change = true;
        }
    }

    pub(super) fn has_urgent_change(&self) -> bool {
        self.has_urgent_change
    }

    /// Records that a pass has started. The pass handles every change that has been recorded so
    /// far.
    pub(super) fn record_pass_started(&mut self, now: Instant) {
        self.has_urgent_change = false;
        self.change_budgets.retain(|_, budget| !budget.is_full(now));
    }

    /// Returns the earliest time at which a pass with this purpose may start.
    pub(super) fn allowed_at(&self, purpose: Purpose, now: Instant) -> Instant {
        match purpose {
            Purpose::Urgent => self.urgent_requests.available_at(now),
            Purpose::Update => self.routine_requests.available_at(now),
            Purpose::Check => {
                let allowed_at = self.routine_requests.available_at(now);
                allowed_at.max(self.end_of_repair_backoff().unwrap_or(now))
            }
        }
    }

    /// Charges requests to a budget. A pass continues even if its budget runs out, and the next
    /// pass waits correspondingly longer.
    pub(super) fn record_requests(&mut self, purpose: Purpose, count: u32, now: Instant) {
        match purpose {
            Purpose::Urgent => self.urgent_requests.spend(count, now),
            Purpose::Update | Purpose::Check => self.routine_requests.spend(count, now),
        }
    }

    /// Records whether a pass found that the previous pass's writes had been undone.
    pub(super) fn record_repair_check(&mut self, needs_repair: bool, now: Instant) {
        if self
            .repairs
            .is_some_and(|repairs| now >= repairs.last_at + REPAIR_WINDOW)
        {
            self.repairs = None;
        }
        if needs_repair {
            let earlier_count = self.repairs.map_or(0, |repairs| repairs.count);
            self.repairs = Some(RepairSeries {
                count: earlier_count.saturating_add(1),
                last_at: now,
            });
        }
    }

    /// Returns whether another writer keeps undoing the publisher's changes.
    pub(super) fn has_competing_writer(&self) -> bool {
        self.end_of_repair_backoff().is_some()
    }

    fn end_of_repair_backoff(&self) -> Option<Instant> {
        let repairs = self.repairs?;
        let repairs_over_threshold = repairs.count.checked_sub(COMPETING_WRITER_THRESHOLD)?;
        Some(
            repairs.last_at + COMPETING_WRITER_BACKOFF.delay_after_failures(repairs_over_threshold),
        )
    }
}
