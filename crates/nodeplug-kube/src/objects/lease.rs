//! A node's Lease.

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Metadata, seconds};

/// A kubelet renews its Lease every 10 s.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Lease {
    pub(crate) metadata: Metadata,
    spec: LeaseSpec,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct LeaseSpec {
    renew_time: Option<Timestamp>,
    lease_duration_seconds: i64,
}

impl Lease {
    /// Returns the seconds since the last renewal, if the kubelet has missed two renewals.
    pub(crate) fn age_if_stale(&self, now: Timestamp) -> Option<i64> {
        let age = seconds(self.spec.renew_time?, now);
        // A renewal is due after a quarter of the duration.
        (age > self.spec.lease_duration_seconds / 8 * 5).then_some(age)
    }
}
