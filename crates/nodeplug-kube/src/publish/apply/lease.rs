//! Reads the node's Lease to determine whether a kubelet is running the node.

use jiff::Timestamp;
use serde_json::Value;

use super::api::Api;
use crate::publish::plan::ApiError;

/// Returns the number of seconds until the Lease expires, or `None` if it is not held.
pub(super) async fn seconds_left(api: &Api) -> Result<Option<i64>, ApiError> {
    let Some(lease) = api.get_lease().await? else {
        return Ok(None);
    };
    Ok(seconds_left_at(&lease, Timestamp::now()))
}

fn seconds_left_at(lease: &Value, now: Timestamp) -> Option<i64> {
    let renewed: Timestamp = lease["spec"]["renewTime"].as_str()?.parse().ok()?;
    let duration = lease["spec"]["leaseDurationSeconds"].as_i64()?;
    let end = renewed.as_second().saturating_add(duration);
    match end.saturating_sub(now.as_second()) {
        left @ 1.. => Some(left),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_lease_is_held_until_its_duration_has_passed() {
        let spec = json!({"renewTime": "2026-01-01T00:00:00.000000Z", "leaseDurationSeconds": 40});
        let lease = json!({"spec": spec});
        let left_at = |time: &str| seconds_left_at(&lease, time.parse().unwrap());
        assert_eq!(left_at("2026-01-01T00:00:39Z"), Some(1));
        assert_eq!(left_at("2026-01-01T00:00:40Z"), None);
    }

    #[test]
    fn a_lease_that_was_never_renewed_is_not_held() {
        let lease = json!({"spec": {"leaseDurationSeconds": 40}});
        assert_eq!(seconds_left_at(&lease, Timestamp::UNIX_EPOCH), None);
    }
}
