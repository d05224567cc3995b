//! The requests and answers of `volume mount-pod` and `volume unmount-pod`.

use std::path::PathBuf;
use std::time::Duration;

use nodeplug_kube::pods;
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

/// Each volume of a pod, in one of three lists.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Volumes {
    #[serde(rename = "volumes")]
    pub(crate) mounted: Vec<Mounted>,
    pub(crate) failed: Vec<Failed>,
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
    pub(crate) retry: bool,
}

impl Volumes {
    pub(crate) fn of(volumes: &pods::Volumes) -> Self {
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
    /// `NAMESPACE/NAME`.
    pub(crate) pod: String,
    /// The pods of that name that had volumes.
    pub(crate) uids: Vec<String>,
}
