//! Tracks the registration status that the kubelet reports, and logs it for the operator.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use nodeplug_sdk::{Status, StatusStream};
use nodeplug_util::text::printable;
use tokio::time::{Instant, timeout, timeout_at};
use tracing::{info, warn};

use crate::registrar::Options;
use crate::registrar::state::SharedState;

/// How long to retry while the kubelet refuses the driver. The program then exits, which puts the
/// reason in the pod's status.
pub(super) const MAX_REFUSAL_DURATION: Duration = Duration::from_secs(120);
/// How long to wait for the kubelet's first call. A running kubelet notices a socket in about a
/// second.
const FIRST_CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// A series of consecutive refusals.
struct Refusals {
    since: Instant,
    latest_reason: String,
}

/// Logs and records each status. Once refusals have lasted for [`MAX_REFUSAL_DURATION`], returns
/// the reason for the latest one.
///
/// The stream reports only changes. If it has already reported a refusal that still applies, pass
/// that reason as `ongoing_refusal`.
pub(super) async fn watch_until_persistent_refusal(
    statuses: &mut StatusStream,
    ongoing_refusal: Option<String>,
    driver_name: &str,
    options: &Options,
    state: &SharedState,
) -> String {
    let mut refusals = ongoing_refusal.map(|latest_reason| Refusals {
        since: Instant::now(),
        latest_reason,
    });
    loop {
        let next = match &refusals {
            None => statuses.next().await,
            Some(series) => {
                match timeout_at(series.since + MAX_REFUSAL_DURATION, statuses.next()).await {
                    Ok(next) => next,
                    Err(_) => return series.latest_reason.clone(),
                }
            }
        };
        let Some(status) = next else {
            // The stream ends only when the registration has stopped, and this future is dropped at
            // that point.
            return pending().await;
        };

        if let Status::Refused(reason) = &status {
            let advice = registration_path_hint(reason, &options.endpoint);
            warn!("{status}; trying again{advice}");
            let since = match refusals {
                Some(series) => series.since,
                None => Instant::now(),
            };
            refusals = Some(Refusals {
                since,
                latest_reason: format!("{reason}{advice}"),
            });
        } else {
            info!("{status}");
            refusals = None;
        }
        state.set(driver_name, status);
    }
}

/// Returns a hint to append to a refusal. The kubelet's message names the endpoint's path, but not
/// the flag that sets it.
fn registration_path_hint(reason: &str, endpoint: &str) -> String {
    // Add no hint unless the refusal names the endpoint. Other refusals may quote an error from the
    // driver itself, such as a failure to connect to another address.
    if !reason.contains(endpoint) {
        return String::new();
    }
    format!(
        ". If the driver is running, then --kubelet-registration-path={} is wrong: it must be the \
         driver's socket as the node sees it, in the hostPath that is mounted at --csi-address",
        printable(endpoint)
    )
}

/// Warns once if no kubelet calls the registration socket. If the wrong directory is mounted as the
/// registry, the missing call is the only symptom.
pub(super) async fn warn_if_never_called(
    first_call: impl Future<Output = ()>,
    options: &Options,
    state: &SharedState,
) -> Infallible {
    let was_called = timeout(FIRST_CALL_TIMEOUT, first_call).await.is_ok();
    // An instance on standby does not own the socket, so it receives no calls.
    if !was_called && state.status() == Some(Status::Waiting) {
        warn!(
            "no kubelet has called in {} s, so {} is probably not the kubelet's plugins_registry. \
             Mount the plugins_registry under the kubelet's --root-dir; `nodeplug doctor` on the \
             node finds it",
            FIRST_CALL_TIMEOUT.as_secs(),
            options.registry_dir.display()
        );
    }
    pending().await
}

#[cfg(test)]
mod tests {
    use super::registration_path_hint;

    #[test]
    fn the_flag_hint_is_added_only_if_the_refusal_names_the_endpoint() {
        assert!(
            registration_path_hint("dial unix /a.sock: no such file", "/a.sock")
                .contains("-path=/a.sock")
        );
        assert_eq!(
            registration_path_hint("dial tcp 192.0.2.1:443: i/o timeout", "/a.sock"),
            ""
        );
    }
}
