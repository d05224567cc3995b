//! The requests that are queued or running, so that a pod's teardown can cancel them.

use std::collections::BTreeSet;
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
    uids: Mutex<Uids>,
    pub(super) cancellation: CancellationToken,
}

#[derive(Debug)]
struct Uids {
    /// `None` until a request by name has read its pod.
    own: Option<String>,
    /// The other pods of this name that have been unmounted since the request began. A read that
    /// is in flight may yet return one of them.
    unmounted: BTreeSet<String>,
}

#[derive(Debug)]
pub(super) struct PendingRequests {
    /// Cancels every request when the node stops.
    stopped: CancellationToken,
    requests: Mutex<Vec<Weak<PendingRequest>>>,
}

impl PendingRequest {
    /// Cancels the request if the pod of this UID has been unmounted meanwhile.
    pub(super) fn set_uid(&self, uid: &str) {
        let mut uids = lock(&self.uids);
        uids.own = Some(uid.to_owned());
        if uids.unmounted.contains(uid) {
            self.cancellation.cancel();
        }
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
            uids: Mutex::new(Uids {
                own: uid.map(String::from),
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
        for request in self.of_purpose(purpose) {
            if lock(&request.uids).own.as_deref() == Some(uid) {
                request.cancellation.cancel();
            }
        }
    }

    /// Cancels the mounts of the pods that have this `NAMESPACE/NAME`, and returns their UIDs.
    ///
    /// With `only_uid`, a mount that has not read its pod yet is cancelled once it reads that UID.
    pub(super) fn cancel_mounts_named(&self, pod: &str, only_uid: Option<&str>) -> Vec<String> {
        let mut uids = Vec::new();
        for request in self.of_purpose(Purpose::Volumes) {
            if request.pod != pod {
                continue;
            }
            let mut known = lock(&request.uids);
            match only_uid {
                Some(uid) if known.own.as_deref() != Some(uid) => {
                    known.unmounted.insert(uid.to_owned());
                }
                _ => {
                    request.cancellation.cancel();
                    uids.extend(known.own.clone());
                }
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
