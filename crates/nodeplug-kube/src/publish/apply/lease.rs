use k8s_openapi::jiff::Timestamp;

use super::api::{Api, Fault};

#[derive(Default)]
pub(super) struct Guard {
    warned: bool,
}

impl Guard {
    /// How long the node's Lease is still held, if it is.
    pub(super) async fn seconds_left(&mut self, api: &Api) -> Result<Option<i64>, Fault> {
        let lease = match api
            .get("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases")
            .await
        {
            Err(Fault::Rejected(reason)) => {
                if !std::mem::replace(&mut self.warned, true) {
                    tracing::warn!("cannot tell whether a kubelet runs this node: {reason}");
                }
                None
            }
            result => result?,
        };
        Ok(lease.and_then(|lease| {
            let renewed: Timestamp = lease["spec"]["renewTime"].as_str()?.parse().ok()?;
            let ends = renewed
                .as_second()
                .saturating_add(lease["spec"]["leaseDurationSeconds"].as_i64()?);
            Some(ends.saturating_sub(Timestamp::now().as_second())).filter(|&left| left > 0)
        }))
    }
}
