//! Tracks the pause that the API server asks for with "429 Too Many Requests".

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::HeaderMap;
use http::header::RETRY_AFTER;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use nodeplug_util::lock;
use tokio::time::{Instant, sleep};

/// The delay after a 429 without a `Retry-After`. The API server never asks for a shorter delay.
/// This is also the minimum delay, because a proxy may ask for zero, which would cause a tight
/// loop.
const DEFAULT_DELAY: Duration = Duration::from_secs(1);
/// The upper limit on any delay or timeout. One year is effectively forever, and cannot overflow
/// when it is added to an `Instant`.
pub(super) const LONGEST_DELAY: Duration = Duration::from_secs(365 * 86_400);

/// The time until which no request may be sent. Clones share it, so that all requests of a program
/// honour the same pause.
#[derive(Debug, Clone, Default)]
pub(crate) struct Throttle(Arc<Mutex<Option<Instant>>>);

impl Throttle {
    /// Records a 429 with its `Retry-After` value, and returns the delay that applies.
    pub(crate) fn pause_for(&self, delay: Option<Duration>) -> Duration {
        let delay = delay
            .unwrap_or_default()
            .clamp(DEFAULT_DELAY, LONGEST_DELAY);
        let mut until = lock(&self.0);
        *until = (*until).max(Some(Instant::now() + delay));
        delay
    }

    /// Returns how much longer requests must wait, or `None` if they may be sent now.
    pub(crate) fn remaining(&self) -> Option<Duration> {
        let remaining = (*lock(&self.0))?.saturating_duration_since(Instant::now());
        if remaining.is_zero() {
            None
        } else {
            Some(remaining)
        }
    }

    pub(crate) async fn wait(&self) {
        while let Some(remaining) = self.remaining() {
            sleep(remaining).await;
        }
    }
}

/// Parses the `Retry-After` header. The API server sends a number of seconds, but a proxy in front
/// of it may send a date.
pub(crate) fn parse_retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    if let Ok(seconds) = value.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = DateTimeParser::new().parse_timestamp(value).ok()?;
    date.duration_since(Timestamp::now()).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(value: &str) -> Option<Duration> {
        parse_retry_after(&HeaderMap::from_iter([(
            RETRY_AFTER,
            value.parse().unwrap(),
        )]))
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        assert_eq!(parse("30"), Some(Duration::from_secs(30)));
        assert!(parse("Fri, 01 Jan 2100 00:00:00 GMT").unwrap() > LONGEST_DELAY);
        assert_eq!(parse("soon"), None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_retry_after_of_zero_still_causes_a_pause() {
        let throttle = Throttle::default();
        throttle.pause_for(parse("0"));
        assert_eq!(throttle.remaining(), Some(DEFAULT_DELAY));
    }
}
