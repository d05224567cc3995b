//! Follows what the kubelet says of a registration, and tells the operator.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use nodeplug_sdk::{Status, StatusStream};
use tokio::time::{Instant, timeout, timeout_at};
use tracing::{info, warn};

use crate::options::Options;
use crate::state::SharedState;

/// How long refusals are retried. After that, an exit puts the reason in the pod's status.
pub(super) const REFUSAL_LIMIT: Duration = Duration::from_secs(120);
/// How long a kubelet gets to call. One that runs needs about a second to notice a socket.
const FIRST_CALL_LIMIT: Duration = Duration::from_secs(10);

/// A run of refusals with no other status between them.
struct Refusals {
    since: Instant,
    latest_reason: String,
}

/// Logs and records each status. Returns the reason once refusals have lasted [`REFUSAL_LIMIT`].
pub(super) async fn follow_until_lasting_refusal(
    mut statuses: StatusStream,
    driver_name: &str,
    state: &SharedState,
) -> String {
    let mut refusals: Option<Refusals> = None;
    loop {
        let next = match &refusals {
            None => statuses.next().await,
            Some(run) => match timeout_at(run.since + REFUSAL_LIMIT, statuses.next()).await {
                Ok(next) => next,
                Err(_) => return run.latest_reason.clone(),
            },
        };
        let Some(status) = next else {
            // The stream ends only with the registration, which then drops this future.
            return pending().await;
        };

        if let Status::Refused(reason) = &status {
            warn!("{status}; trying again");
            let since = match refusals {
                Some(run) => run.since,
                None => Instant::now(),
            };
            refusals = Some(Refusals {
                since,
                latest_reason: reason.clone(),
            });
        } else {
            info!("{status}");
            refusals = None;
        }
        state.set(driver_name, status);
    }
}

/// Warns once if no kubelet calls, since a wrong mount has no other symptom.
pub(super) async fn warn_if_never_called(
    called: impl Future<Output = ()>,
    options: &Options,
    state: &SharedState,
) -> Infallible {
    let was_called = timeout(FIRST_CALL_LIMIT, called).await.is_ok();
    // An instance that stands by has no socket to be called on.
    if !was_called && state.status() == Some(Status::Waiting) {
        warn!(
            "no kubelet has called in {} s, so {} is probably not the kubelet's plugins_registry. \
             Mount the one under the kubelet's --root-dir; `nodeplug doctor` on the node finds it",
            FIRST_CALL_LIMIT.as_secs(),
            options.registry.display()
        );
    }
    pending().await
}
