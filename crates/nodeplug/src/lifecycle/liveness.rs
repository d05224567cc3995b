//! Telling a crash from an uninstall. A closed connection deregisters nothing: it is only a reason to probe.

use std::time::{Duration, Instant};

use nodeplug_wire::backoff::jitter;

use super::socket::Held;
use super::timers::Timer;
use super::{Action, Cause, Failure, Generation, Lifecycle, Step};

/// Each crash of a crash loop shows within a second.
const LONGEST_FIRST_DELAY: Duration = Duration::from_millis(250);
/// A connection that lasted this long was not simply accepted and dropped.
const STEADY: Duration = Duration::from_secs(1);
/// A plugin that uninstalls closes its connections just as its socket goes. Discovery gets time to say so.
const REMOVAL_GRACE: Duration = Duration::from_millis(50);

impl Lifecycle {
    pub(super) fn disconnected(&mut self, id: Generation, now: Instant) -> Step {
        let held = self
            .sockets
            .get_mut(&id)
            .filter(|socket| socket.gone.is_none())?
            .held_mut()?;
        if held
            .connected_at
            .take()
            .is_some_and(|since| now >= since + STEADY)
        {
            held.probe_backoff.reset();
        }
        held.disconnected_at = Some(now);
        self.timers.set(
            id,
            Timer::Probe,
            now + next_delay(held, &mut self.rng).min(LONGEST_FIRST_DELAY),
        );
        Some(())
    }

    pub(super) fn probed(
        &mut self,
        id: Generation,
        result: Result<(), Failure>,
        now: Instant,
    ) -> Step {
        let held = self
            .sockets
            .get_mut(&id)
            .filter(|socket| socket.gone.is_none())?
            .held_mut()?;
        let Err(failure) = result else {
            (held.unreachable, held.connected_at) = (None, Some(now));
            self.actions.push_back((id, Action::Monitor));
            return Some(());
        };
        let may_be_leaving = failure.cause == Cause::Missing
            && held
                .disconnected_at
                .is_some_and(|at| now < at + REMOVAL_GRACE);
        if !may_be_leaving && failure.cause != Cause::Waiting {
            held.unreachable = Some(failure);
        }
        self.timers
            .set(id, Timer::Probe, now + next_delay(held, &mut self.rng));
        Some(())
    }
}

fn next_delay(held: &mut Held, rng: &mut fastrand::Rng) -> Duration {
    jitter(held.probe_backoff.next_delay(), rng)
}
