//! The time before which the API server has asked us to make no request.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::HeaderMap;
use http::header::RETRY_AFTER;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use nodeplug_wire::lock;
use tokio::time::{Instant, sleep};

/// For a 429 that names no time. It is what the API server asks for at the least.
const DEFAULT_DELAY: Duration = Duration::from_secs(1);
/// A year is as good as never, and cannot overflow when it is added to the time.
const LONGEST_DELAY: Duration = Duration::from_secs(365 * 86_400);

/// Clones share it, so that all requests of one program keep to it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Throttle(Arc<Mutex<Option<Instant>>>);

impl Throttle {
    /// Notes a 429, and gives the delay that it asks for.
    pub(crate) fn hold_for(&self, delay: Option<Duration>) -> Duration {
        let delay = delay.unwrap_or(DEFAULT_DELAY).min(LONGEST_DELAY);
        let mut until = lock(&self.0);
        *until = (*until).max(Some(Instant::now() + delay));
        delay
    }

    /// How much longer requests are to wait, if at all.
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

/// The API server sends seconds. A proxy in front of it may send a date.
pub(crate) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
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
        retry_after(&HeaderMap::from_iter([(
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
}
