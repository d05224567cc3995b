//! The in-tree plugins that Kubernetes has dropped with no translation to CSI.

use std::fmt;

use serde_json::Value;

/// An in-tree volume plugin that newer releases do not have. The API server still stores such
/// volumes, but nothing attaches or mounts them.
///
/// ```
/// use nodeplug_kube::migration::{Controller, RemovedPlugin};
///
/// assert_eq!(RemovedPlugin::Rbd.removed_in(), 31);
/// assert!(Controller::of_release(34).has_removed(RemovedPlugin::Rbd));
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum RemovedPlugin {
    /// CephFS.
    CephFs,
    /// Flocker.
    Flocker,
    /// GlusterFS.
    GlusterFs,
    /// Photon Controller's persistent disks.
    Photon,
    /// Quobyte.
    Quobyte,
    /// Ceph RBD.
    Rbd,
    /// ScaleIO.
    ScaleIo,
    /// StorageOS.
    StorageOs,
}

impl RemovedPlugin {
    /// Every one, ordered by name.
    pub const ALL: &[Self] = &[
        Self::CephFs,
        Self::Flocker,
        Self::GlusterFs,
        Self::Photon,
        Self::Quobyte,
        Self::Rbd,
        Self::ScaleIo,
        Self::StorageOs,
    ];

    /// Its full name, such as `kubernetes.io/rbd`.
    pub fn name(self) -> &'static str {
        match self {
            Self::CephFs => "kubernetes.io/cephfs",
            Self::Flocker => "kubernetes.io/flocker",
            Self::GlusterFs => "kubernetes.io/glusterfs",
            Self::Photon => "kubernetes.io/photon-pd",
            Self::Quobyte => "kubernetes.io/quobyte",
            Self::Rbd => "kubernetes.io/rbd",
            Self::ScaleIo => "kubernetes.io/scaleio",
            Self::StorageOs => "kubernetes.io/storageos",
        }
    }

    /// The field of a volume that selects it, such as `rbd`.
    pub fn volume_field(self) -> &'static str {
        match self {
            Self::CephFs => "cephfs",
            Self::Flocker => "flocker",
            Self::GlusterFs => "glusterfs",
            Self::Photon => "photonPersistentDisk",
            Self::Quobyte => "quobyte",
            Self::Rbd => "rbd",
            Self::ScaleIo => "scaleIO",
            Self::StorageOs => "storageos",
        }
    }

    /// The first minor release of Kubernetes that lacks it, as the API server's warnings give that.
    pub fn removed_in(self) -> u32 {
        match self {
            Self::Photon => 16,
            Self::ScaleIo => 22,
            Self::Flocker | Self::Quobyte | Self::StorageOs => 25,
            Self::GlusterFs => 26,
            Self::CephFs | Self::Rbd => 31,
        }
    }

    /// The usual CSI driver for the same storage, if there is one. It takes a volume only as a new
    /// PersistentVolume.
    #[doc(hidden)]
    pub fn successor(self) -> Option<&'static str> {
        match self {
            Self::CephFs => Some("cephfs.csi.ceph.com"),
            Self::Rbd => Some("rbd.csi.ceph.com"),
            _ => None,
        }
    }

    /// What to do about its volumes, as a phrase.
    #[doc(hidden)]
    pub fn way_out(self) -> String {
        match self.successor() {
            Some(driver) => format!("install {driver}, and make each volume anew for it"),
            None => "move the data to a volume of a CSI driver".into(),
        }
    }

    /// The plugin whose source is set in a PV's spec, or in a pod's volume.
    #[doc(hidden)]
    pub fn of(sources: &Value) -> Option<Self> {
        let mut all = Self::ALL.iter().copied();
        all.find(|plugin| !sources[plugin.volume_field()].is_null())
    }
}

impl fmt::Display for RemovedPlugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
