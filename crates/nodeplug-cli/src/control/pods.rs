//! The requests and answers of `volume mount-pod` and `volume unmount-pod`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Something to do with the volumes of one pod.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Request {
    pub(crate) namespace: String,
    pub(crate) name: String,
    /// Which of the pods that have had this name to unmount, if not all of them.
    #[serde(default)]
    pub(crate) uid: Option<String>,
    /// How long to keep trying while a failure can pass.
    #[serde(default)]
    pub(crate) wait: Duration,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Unmounted {
    /// `NAMESPACE/NAME`.
    pub(crate) pod: String,
    /// The pods of that name that had volumes.
    pub(crate) uids: Vec<String>,
}
