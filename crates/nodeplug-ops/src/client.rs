//! The API client of the commands that read a cluster once and then exit.

use std::time::Duration;

use nodeplug_kube::{ApiClient, api};

/// Matches the API server's own request timeout. A page of a large list can be slow.
const REQUEST_DEADLINE: Duration = Duration::from_secs(60);
/// Each request in flight takes a connection of its own.
const MAX_IN_FLIGHT: u16 = 16;
/// A user is waiting for the result, so the rate limit is high. `MAX_IN_FLIGHT` is usually the
/// tighter limit.
const REQUESTS_PER_SECOND: u32 = 1000;
/// Without retries, one failed page among hundreds would end the command.
const MAX_RETRIES: u8 = 3;

/// Returns a client with the limits for a short command. After a 429 response, the client waits and
/// then retries. It also retries a read or a deletion after a 503 or a 504.
pub fn command_client(transport: impl ApiClient) -> api::Client {
    api::Client::new(transport)
        .deadline(REQUEST_DEADLINE)
        .throttle_deadline(REQUEST_DEADLINE)
        .retry_when_unavailable(MAX_RETRIES)
        .max_in_flight(MAX_IN_FLIGHT)
        .rate_limited(REQUESTS_PER_SECOND)
}
