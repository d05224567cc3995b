//! The requests that are queued or running, so that a pod's teardown can cancel them.

use std::sync::{Arc, Mutex, Weak};

use nodeplug_wire::lock;
use tokio_util::sync::CancellationToken;

use super::error::Error;

/// What a request sets up. Each has its own teardown.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Volumes,
    Devices,
}

/// A request that a teardown can cancel, until the last reference to it is dropped.
#[derive(Debug)]
pub(super) struct PendingRequest {
    purpose: Purpose,
    /// `NAMESPACE/NAME`.
    pod: String,
    /// `None` until a request by name has read its pod.
    uid: Mutex<Option<String>>,
    pub(super) cancellation: CancellationToken,
}

#[derive(Debug)]
pub(super) struct PendingRequests {
    /// Cancels every request when the node stops.
    stopped: CancellationToken,
    requests: Mutex<Vec<Weak<PendingRequest>>>,
}

impl PendingRequest {
    pub(super) fn set_uid(&self, uid: &str) {
        *lock(&self.uid) = Some(uid.to_owned());
    }

    fn uid(&self) -> Option<String> {
        lock(&self.uid).clone()
    }

    /// Returns an error if the request has been cancelled.
    pub(super) fn check(&self) -> Result<(), Error> {
        if self.cancellation.is_cancelled() {
            return Err(self.cancelled());
        }
        Ok(())
    }

    /// Runs work that is safe to drop at any point, and drops it if the request is cancelled.
    pub(super) async fn cancellable<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let result = self.cancellation.run_until_cancelled(work).await;
        result.unwrap_or_else(|| Err(self.cancelled()))
    }

    fn cancelled(&self) -> Error {
        Error::retryable(match self.purpose {
            Purpose::Volumes => {
                "the mount was cancelled, since the pod is being unmounted or the node is stopping"
            }
            Purpose::Devices => {
                "the request was cancelled, since the pod's devices are being released or the node \
                 is stopping"
            }
        })
    }
}

impl PendingRequests {
    pub(super) fn new(stopped: CancellationToken) -> Self {
        Self {
            stopped,
            requests: Mutex::default(),
        }
    }

    /// `pod` is `NAMESPACE/NAME`.
    pub(super) fn add(
        &self,
        purpose: Purpose,
        pod: String,
        uid: Option<&str>,
    ) -> Arc<PendingRequest> {
        let request = Arc::new(PendingRequest {
            purpose,
            pod,
            uid: Mutex::new(uid.map(String::from)),
            cancellation: self.stopped.child_token(),
        });
        let mut requests = lock(&self.requests);
        requests.retain(|request| request.strong_count() > 0);
        requests.push(Arc::downgrade(&request));
        request
    }

    pub(super) fn cancel(&self, purpose: Purpose, uid: &str) {
        for request in self.of_purpose(purpose) {
            if lock(&request.uid).as_deref() == Some(uid) {
                request.cancellation.cancel();
            }
        }
    }

    /// Cancels the mounts of the pods that have this `NAMESPACE/NAME`, and returns their UIDs.
    ///
    /// With `only_uid`, a mount that is known to be for another pod of that name continues.
    pub(super) fn cancel_mounts_named(&self, pod: &str, only_uid: Option<&str>) -> Vec<String> {
        let mut uids = Vec::new();
        for request in self.of_purpose(Purpose::Volumes) {
            let is_of_other_uid = matches!((request.uid(), only_uid), (Some(a), Some(b)) if a != b);
            if request.pod == pod && !is_of_other_uid {
                request.cancellation.cancel();
                // The UID is read again, since the mount may have started just before that.
                uids.extend(request.uid());
            }
        }
        uids
    }

    fn of_purpose(&self, purpose: Purpose) -> Vec<Arc<PendingRequest>> {
        let requests = lock(&self.requests);
        let alive = requests.iter().filter_map(Weak::upgrade);
        alive.filter(|request| request.purpose == purpose).collect()
    }
}
