//! Tracks the requests that are queued or running, so that a pod's teardown can cancel them.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, Weak};

use nodeplug_util::lock;
use tokio_util::sync::CancellationToken;

use super::error::{Error, ErrorKind};

/// What a request sets up. Volumes and devices are torn down separately.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Volumes,
    Devices,
}

/// A request that a teardown can cancel. It is tracked until the last reference to it is dropped.
#[derive(Debug)]
pub(super) struct PendingRequest {
    purpose: Purpose,
    /// The pod's `NAMESPACE/NAME`.
    pod: String,
    uids: Mutex<Uids>,
    pub(super) cancellation: CancellationToken,
}

#[derive(Debug)]
struct Uids {
    /// The UID of the request's pod. For a request by name, it is `None` until the pod has been
    /// read.
    pod_uid: Option<String>,
    /// The UIDs of other pods with this name that have been unmounted since the request began. A
    /// read that is still in flight may return one of those pods.
    unmounted: BTreeSet<String>,
}

#[derive(Debug)]
pub(super) struct PendingRequests {
    /// Cancels every request when the [`Node`](crate::Node) stops running.
    stopped: CancellationToken,
    requests: Mutex<Vec<Weak<PendingRequest>>>,
}

impl PendingRequest {
    /// Sets the pod's UID, and cancels the request if that pod has been unmounted in the meantime.
    pub(super) fn set_uid(&self, uid: &str) {
        let mut uids = lock(&self.uids);
        uids.pod_uid = Some(uid.to_owned());
        if uids.unmounted.contains(uid) {
            self.cancellation.cancel();
        }
    }

    /// Returns an error if the request has been cancelled.
    pub(super) fn check_not_cancelled(&self) -> Result<(), Error> {
        if self.cancellation.is_cancelled() {
            return Err(self.cancelled_error());
        }
        Ok(())
    }

    /// Runs `work`, and drops it if the request is cancelled. `work` must be cancel-safe.
    pub(super) async fn run_until_cancelled<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let result = self.cancellation.run_until_cancelled(work).await;
        result.unwrap_or_else(|| Err(self.cancelled_error()))
    }

    fn cancelled_error(&self) -> Error {
        let message = match self.purpose {
            Purpose::Volumes => {
                "the mount was cancelled, since the pod is being unmounted or the node is stopping"
            }
            Purpose::Devices => {
                "the request was cancelled, since the pod's devices are being released or the node \
                 is stopping"
            }
        };
        Error::new(ErrorKind::Cancelled, message)
    }
}

impl PendingRequests {
    pub(super) fn new(stopped: CancellationToken) -> Self {
        Self {
            stopped,
            requests: Mutex::default(),
        }
    }

    /// Registers a new request. `pod` is the pod's `NAMESPACE/NAME`.
    pub(super) fn add(
        &self,
        purpose: Purpose,
        pod: String,
        uid: Option<&str>,
    ) -> Arc<PendingRequest> {
        let request = Arc::new(PendingRequest {
            purpose,
            pod,
            uids: Mutex::new(Uids {
                pod_uid: uid.map(String::from),
                unmounted: BTreeSet::new(),
            }),
            cancellation: self.stopped.child_token(),
        });
        let mut requests = lock(&self.requests);
        requests.retain(|request| request.strong_count() > 0);
        requests.push(Arc::downgrade(&request));
        request
    }

    pub(super) fn cancel(&self, purpose: Purpose, uid: &str) {
        for request in self.live_requests(purpose) {
            if lock(&request.uids).pod_uid.as_deref() == Some(uid) {
                request.cancellation.cancel();
            }
        }
    }

    /// Cancels the mounts of the pods with this `NAMESPACE/NAME`, and returns their UIDs.
    ///
    /// If `only_uid` is given, only the mounts of that pod are cancelled. A mount that has not read
    /// its pod yet is cancelled later, if the pod turns out to have that UID.
    pub(super) fn cancel_mounts_by_name(&self, pod: &str, only_uid: Option<&str>) -> Vec<String> {
        let mut cancelled_uids = Vec::new();
        for request in self.live_requests(Purpose::Volumes) {
            if request.pod != pod {
                continue;
            }
            let mut request_uids = lock(&request.uids);
            match only_uid {
                Some(uid) if request_uids.pod_uid.as_deref() != Some(uid) => {
                    request_uids.unmounted.insert(uid.to_owned());
                }
                _ => {
                    request.cancellation.cancel();
                    cancelled_uids.extend(request_uids.pod_uid.clone());
                }
            }
        }
        cancelled_uids
    }

    fn live_requests(&self, purpose: Purpose) -> Vec<Arc<PendingRequest>> {
        let requests = lock(&self.requests);
        let alive = requests.iter().filter_map(Weak::upgrade);
        alive.filter(|request| request.purpose == purpose).collect()
    }
}
