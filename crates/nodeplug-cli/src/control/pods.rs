//! The requests and responses of `volume mount-pod` and `volume unmount-pod`.

use std::path::PathBuf;
use std::time::Duration;

use nodeplug_kube::pods;
use serde::{Deserialize, Serialize};

/// A request for the volumes of one pod.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Request {
    pub(crate) namespace: String,
    pub(crate) name: String,
    /// The UID of the pod to unmount. Without it, every pod that has had this name is unmounted.
    #[serde(default)]
    pub(crate) uid: Option<String>,
    /// How long to retry after a transient failure.
    #[serde(default)]
    pub(crate) wait: Duration,
}

/// The volumes of a pod. Each is in exactly one of the three lists.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Volumes {
    #[serde(rename = "volumes")]
    pub(crate) mounted: Vec<Mounted>,
    pub(crate) failed: Vec<Failed>,
    /// The names of the volumes that no plugin handles, such as an `emptyDir`.
    pub(crate) others: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Mounted {
    pub(crate) name: String,
    pub(crate) driver: String,
    pub(crate) path: PathBuf,
    read_only: bool,
    block: bool,
    pub(crate) warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Failed {
    pub(crate) name: String,
    pub(crate) error: String,
    /// Whether retrying may help.
    pub(crate) retry: bool,
}

impl Volumes {
    pub(crate) fn new(volumes: &pods::Volumes) -> Self {
        let mounted = volumes.mounted().iter().map(|volume| Mounted {
            name: volume.name().into(),
            driver: volume.driver().into(),
            path: volume.path().into(),
            read_only: volume.is_read_only(),
            block: volume.is_block(),
            warnings: volume.warnings().into(),
        });
        let failed = volumes.failed().iter().map(|volume| Failed {
            name: volume.name().into(),
            error: volume.error().to_string(),
            retry: volume.error().should_retry(),
        });
        Self {
            mounted: mounted.collect(),
            failed: failed.collect(),
            others: volumes.others().into(),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Unmounted {
    /// The pod, as `NAMESPACE/NAME`.
    pub(crate) pod: String,
    /// The UIDs of the pods whose volumes were unmounted. Several pods may have had the same name.
    pub(crate) uids: Vec<String>,
}
