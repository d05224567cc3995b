//! Parses `/proc/PID/stat`.

use std::time::Duration;

const TICK_MILLIS: u64 = 10;

/// The status of a process. `parent`, `group` and `session` are PIDs, and each is 0 if that process
/// is outside our PID namespace.
#[derive(Debug, PartialEq, Eq)]
pub struct Stat {
    /// Whether all threads have exited, so that the process only waits to be reaped.
    pub has_exited: bool,
    /// The parent process.
    pub parent: u32,
    /// The leader of the process group.
    pub group: u32,
    /// The leader of the session.
    pub session: u32,
    /// How long after boot the process started, rounded down to a whole [`TICK`](Self::TICK).
    pub start_time: Duration,
}

impl Stat {
    /// The unit of the times in `/proc`.
    pub const TICK: Duration = Duration::from_millis(TICK_MILLIS);

    /// Parses a line that starts with `PID (NAME) STATE PARENT GROUP SESSION`.
    pub(super) fn parse(line: &str) -> Option<Self> {
        // The name may itself contain spaces and parentheses.
        let (_, after_name) = line.rsplit_once(") ")?;
        let fields: Vec<&str> = after_name.split(' ').collect();
        let [state, parent, group, session, .., threads, _, ticks] = *fields.first_chunk::<20>()?;

        Some(Self {
            // The main thread may exit before the other threads, which keep the files open.
            has_exited: matches!(state, "Z" | "X") && threads == "1",
            parent: parent.parse().ok()?,
            group: group.parse().ok()?,
            session: session.parse().ok()?,
            start_time: Duration::from_millis(TICK_MILLIS * ticks.parse::<u64>().ok()?),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Builds a whole line from its first six fields and a thread count, and parses it.
    fn parse(start: &str, threads: u32) -> Stat {
        let line = format!("{start} 0 -1 4 9 0 0 0 0 0 0 0 20 0 {threads} 0 250 4096 1\n");
        Stat::parse(&line).unwrap()
    }

    #[test]
    fn a_name_with_spaces_and_parentheses_is_parsed() {
        let expected = Stat {
            has_exited: true,
            parent: 34,
            group: 12,
            session: 7,
            start_time: Duration::from_millis(2500),
        };
        assert_eq!(parse("12 (a) S 99 (b) Z 34 12 7", 1), expected);
    }

    #[test]
    fn the_first_process_has_no_parent() {
        assert_eq!(parse("1 (init) S 0 1 1", 1).parent, 0);
    }

    #[test]
    fn a_zombie_with_other_threads_has_not_exited() {
        assert!(!parse("12 (a) Z 1 12 12", 2).has_exited);
    }
}
