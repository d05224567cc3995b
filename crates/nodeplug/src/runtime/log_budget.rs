//! Rate-limits the log lines that plugins can cause, for example in a crash loop.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use nodeplug_util::lock;
use nodeplug_util::token_bucket::TokenBucket;

/// The budget for each subject, such as a plugin. The burst covers the log lines of a few
/// consecutive updates of the plugin.
const PER_SUBJECT_BUDGET: TokenBucket = TokenBucket::new(30, Duration::from_secs(10));
/// The budget for all subjects together. It limits a plugin that uses a new name each time. The
/// burst is large enough for the log lines of a registry with the maximum number of plugins.
const TOTAL_BUDGET: TokenBucket = TokenBucket::new(10_000, Duration::from_millis(100));

/// There is one log for the process, so there is one budget.
static BUDGET: LazyLock<Mutex<LogBudget>> = LazyLock::new(|| Mutex::new(LogBudget::new()));

/// Returns whether a line about `subject` may be logged, and if so spends the budget for that line.
/// `subject` is a plugin's escaped name or path, a volume's name, or a fixed label such as
/// `discovery`.
pub(crate) fn may_log(subject: &str) -> bool {
    let decision = lock(&BUDGET).decide(subject, Instant::now());
    match decision {
        Decision::Log { suppressed: 0 } => true,
        Decision::Log { suppressed } => {
            tracing::warn!(name = subject, "{suppressed} log lines were suppressed");
            true
        }
        Decision::Suppress { is_first } => {
            if is_first {
                tracing::warn!(
                    name = subject,
                    "too many changes; suppressing most log lines for now"
                );
            }
            false
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
enum Decision {
    Log { suppressed: u64 },
    Suppress { is_first: bool },
}

struct LogBudget {
    /// Keyed by a hash of the subject. A `String` key would outlive its plugin, and keep the
    /// allocator from releasing the heap page that contains the string.
    subjects: HashMap<u64, Account>,
    /// The size of `subjects` above which the entries with a full budget are removed.
    prune_threshold: usize,
    total: Account,
}

/// A token bucket for log lines, and the number of lines that it has suppressed.
struct Account {
    budget: TokenBucket,
    suppressed: u64,
    /// Whether the warning about suppressed lines has been logged since the budget was last full.
    has_warned: bool,
}

impl Account {
    fn new(budget: TokenBucket) -> Self {
        Self {
            budget,
            suppressed: 0,
            has_warned: false,
        }
    }

    fn suppress(&mut self) -> Decision {
        self.suppressed += 1;
        let is_first = !self.has_warned;
        self.has_warned = true;
        Decision::Suppress { is_first }
    }

    /// Spends the budget for one line, and returns the number of lines suppressed before it.
    fn spend(&mut self, now: Instant) -> u64 {
        if self.budget.is_full(now) {
            self.has_warned = false;
        }
        self.budget.spend(1, now);
        std::mem::take(&mut self.suppressed)
    }
}

impl LogBudget {
    fn new() -> Self {
        Self {
            subjects: HashMap::new(),
            prune_threshold: 0,
            total: Account::new(TOTAL_BUDGET),
        }
    }

    fn decide(&mut self, subject: &str, now: Instant) -> Decision {
        if self.total.budget.available_at(now) > now {
            return self.total.suppress();
        }
        if self.subjects.len() > self.prune_threshold {
            self.subjects
                .retain(|_, account| !account.budget.is_full(now));
            self.prune_threshold = 2 * self.subjects.len();
        }

        let key = self.subjects.hasher().hash_one(subject);
        let account = self.subjects.entry(key);
        let account = account.or_insert_with(|| Account::new(PER_SUBJECT_BUDGET));
        if account.budget.available_at(now) > now {
            return account.suppress();
        }
        Decision::Log {
            suppressed: account.spend(now) + self.total.spend(now),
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
    fn a_flapping_plugin_does_not_suppress_the_lines_of_others() {
        let now = Instant::now();
        let mut budget = LogBudget::new();

        assert_eq!(count_logged(&mut budget, vec!["a".into(); 20_000], now), 30);

        assert_eq!(budget.decide("b", now), Decision::Log { suppressed: 0 });
    }

    #[test]
    fn the_next_line_reports_how_many_were_suppressed() {
        let now = Instant::now();
        let mut budget = LogBudget::new();
        count_logged(&mut budget, vec!["a".into(); 100], now);

        let later = now + Duration::from_secs(10);

        assert_eq!(budget.decide("a", later), Decision::Log { suppressed: 70 });
    }

    #[test]
    fn constantly_changing_names_are_limited_by_the_total_budget() {
        let names = (0..20_000).map(|n| n.to_string()).collect();

        assert_eq!(
            count_logged(&mut LogBudget::new(), names, Instant::now()),
            10_000
        );
    }
}
