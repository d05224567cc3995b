//! A node's Lease.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::meta::Metadata;

/// The Lease that a kubelet renews every 10 s to show that it is running.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Lease {
    /// The standard metadata. The name is the node's name.
    pub metadata: Metadata,
    spec: LeaseSpec,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct LeaseSpec {
    renew_time: Option<Timestamp>,
    lease_duration_seconds: i64,
}

impl Lease {
    /// Returns the number of seconds until the Lease expires, or `None` if it is not held.
    pub fn seconds_left(&self, now: Timestamp) -> Option<i64> {
        let renewed_at = self.spec.renew_time?.as_second();
        let expires_at = renewed_at.saturating_add(self.spec.lease_duration_seconds);
        Some(expires_at.saturating_sub(now.as_second())).filter(|&left| left > 0)
    }

    /// Returns the seconds since the last renewal, if the kubelet has missed two renewals.
    pub fn age_if_stale(&self, now: Timestamp) -> Option<i64> {
        let age = now.duration_since(self.spec.renew_time?).as_secs();
        // The kubelet renews the Lease after each quarter of its duration. Five eighths is
        // therefore halfway between the second missed renewal and the third.
        (age > self.spec.lease_duration_seconds.saturating_mul(5) / 8).then_some(age)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_lease_is_held_until_its_duration_has_passed() {
        let spec = json!({"renewTime": "2026-01-01T00:00:00.000000Z", "leaseDurationSeconds": 40});
        let lease = Lease::deserialize(json!({"spec": spec})).unwrap();
        let seconds_left_at = |time: &str| lease.seconds_left(time.parse().unwrap());
        assert_eq!(seconds_left_at("2026-01-01T00:00:39Z"), Some(1));
        assert_eq!(seconds_left_at("2026-01-01T00:00:40Z"), None);
    }

    #[test]
    fn a_short_lease_is_stale_only_after_two_missed_renewals() {
        let spec = json!({"renewTime": "2026-01-01T00:00:00.000000Z", "leaseDurationSeconds": 15});
        let lease = Lease::deserialize(json!({"spec": spec})).unwrap();
        let age_at = |time: &str| lease.age_if_stale(time.parse().unwrap());
        assert_eq!(age_at("2026-01-01T00:00:07Z"), None);
        assert_eq!(age_at("2026-01-01T00:00:10Z"), Some(10));
    }

    #[test]
    fn a_lease_that_was_never_renewed_is_not_held() {
        let lease = Lease::deserialize(json!({"spec": {"leaseDurationSeconds": 40}})).unwrap();
        assert_eq!(lease.seconds_left(Timestamp::UNIX_EPOCH), None);
    }
}
