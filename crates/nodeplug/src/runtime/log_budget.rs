//! Bounds the log lines that plugins can cause, as one does that comes and goes without end.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use nodeplug_wire::budget::Budget;
use nodeplug_wire::lock;

/// Enough for a few updates of one plugin in a row.
const FOR_EACH: Budget = Budget::new(30, Duration::from_secs(10));
/// For plugins that take a new name each time. The burst lets a full registry in.
const FOR_ALL: Budget = Budget::new(10_000, Duration::from_millis(100));

/// There is one log for the process, so there is one budget.
static BUDGET: LazyLock<Mutex<LogBudget>> = LazyLock::new(|| Mutex::new(LogBudget::new()));

/// Whether to log a line about `subject`, which is a plugin's printable name or path.
pub(crate) fn may_log(subject: &str) -> bool {
    let decision = lock(&BUDGET).decide(subject, Instant::now());
    match decision {
        Decision::Log { left_out: 0 } => true,
        Decision::Log { left_out } => {
            tracing::warn!(name = subject, "{left_out} lines were left out of the log");
            true
        }
        Decision::LeaveOut { is_first } => {
            if is_first {
                tracing::warn!(
                    name = subject,
                    "too many changes; most are not logged for now"
                );
            }
            false
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
enum Decision {
    Log { left_out: u64 },
    LeaveOut { is_first: bool },
}

struct LogBudget {
    /// By a hash of the subject. Its text would outlive its plugin, and pin a page of the heap.
    subjects: HashMap<u64, Account>,
    /// The size of `subjects` at which the quiet ones are cleared out.
    clear_at: usize,
    all: Account,
}

struct Account {
    budget: Budget,
    left_out: u64,
    /// Whether the log has said that lines are left out, since the budget was last full.
    has_warned: bool,
}

impl Account {
    fn new(budget: Budget) -> Self {
        Self {
            budget,
            left_out: 0,
            has_warned: false,
        }
    }

    fn leave_out(&mut self) -> Decision {
        self.left_out += 1;
        let is_first = !self.has_warned;
        self.has_warned = true;
        Decision::LeaveOut { is_first }
    }

    /// Pays for a line, and gives the count of those that were left out before it.
    fn spend(&mut self, now: Instant) -> u64 {
        if self.budget.is_full(now) {
            self.has_warned = false;
        }
        self.budget.spend(1, now);
        std::mem::take(&mut self.left_out)
    }
}

impl LogBudget {
    fn new() -> Self {
        Self {
            subjects: HashMap::new(),
            clear_at: 0,
            all: Account::new(FOR_ALL),
        }
    }

    fn decide(&mut self, subject: &str, now: Instant) -> Decision {
        if self.all.budget.available_at(now) > now {
            return self.all.leave_out();
        }
        if self.subjects.len() > self.clear_at {
            self.subjects
                .retain(|_, account| !account.budget.is_full(now));
            self.clear_at = 2 * self.subjects.len();
        }

        let key = self.subjects.hasher().hash_one(subject);
        let account = self.subjects.entry(key);
        let account = account.or_insert_with(|| Account::new(FOR_EACH));
        if account.budget.available_at(now) > now {
            return account.leave_out();
        }
        Decision::Log {
            left_out: account.spend(now) + self.all.spend(now),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count_logged(budget: &mut LogBudget, subjects: Vec<String>, now: Instant) -> usize {
        let decisions = subjects.iter().map(|subject| budget.decide(subject, now));
        decisions
            .filter(|decision| matches!(decision, Decision::Log { .. }))
            .count()
    }

    #[test]
    fn a_plugin_that_flaps_silences_no_other() {
        let now = Instant::now();
        let mut budget = LogBudget::new();

        assert_eq!(count_logged(&mut budget, vec!["a".into(); 20_000], now), 30);

        assert_eq!(budget.decide("b", now), Decision::Log { left_out: 0 });
    }

    #[test]
    fn the_next_line_says_how_many_were_left_out() {
        let now = Instant::now();
        let mut budget = LogBudget::new();
        count_logged(&mut budget, vec!["a".into(); 100], now);

        let later = now + Duration::from_secs(10);

        assert_eq!(budget.decide("a", later), Decision::Log { left_out: 70 });
    }

    #[test]
    fn ever_new_names_are_bounded_too() {
        let names = (0..20_000).map(|n| n.to_string()).collect();

        assert_eq!(
            count_logged(&mut LogBudget::new(), names, Instant::now()),
            10_000
        );
    }
}
