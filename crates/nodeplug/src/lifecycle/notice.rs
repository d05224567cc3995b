//! Telling a plugin how its registration went, one notice at a time.

use std::time::Instant;

use nodeplug_wire::backoff::jitter;

use super::timers::Timer;
use super::{Action, Failure, Generation, Lifecycle, Step, Verdict};

impl Lifecycle {
    pub(super) fn tell(&mut self, id: Generation, verdict: Verdict) -> Step {
        self.sockets
            .get_mut(&id)
            .filter(|socket| socket.gone.is_none())?
            .notice
            .due = Some(verdict);
        self.send_notice(id)
    }

    pub(super) fn send_notice(&mut self, id: Generation) -> Step {
        let notice = &mut self.sockets.get_mut(&id)?.notice;
        if notice.sending.is_some() {
            return None;
        }
        let verdict = notice.due.take()?;
        if notice
            .heard
            .as_ref()
            .is_none_or(|heard| heard.is_err() && verdict.is_ok())
        {
            notice.sending = Some(verdict.clone());
            self.actions.push_back((id, Action::Notify(verdict)));
        }
        Some(())
    }

    pub(super) fn notified(
        &mut self,
        id: Generation,
        result: Result<(), Failure>,
        now: Instant,
    ) -> Step {
        let socket = self.sockets.get_mut(&id)?;
        let notice = &mut socket.notice;
        let verdict = notice.sending.take()?;
        match result {
            Ok(()) => (notice.heard, notice.failure) = (Some(verdict), None),
            Err(failure) if verdict.is_ok() && notice.due.is_none() && socket.gone.is_none() => {
                (notice.due, notice.failure) = (Some(verdict), Some(failure));
                self.timers.set(
                    id,
                    Timer::Notify,
                    now + jitter(notice.backoff.next_delay(), &mut self.rng),
                );
                return Some(());
            }
            // Upstream's registrar exits on bad news without a reply. The next failure sends it again.
            Err(_) => {}
        }
        self.send_notice(id)
    }
}
