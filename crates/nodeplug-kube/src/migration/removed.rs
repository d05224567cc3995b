//! The in-tree plugins that Kubernetes has removed without a translation to CSI.

use std::fmt;

use serde_json::Value;

/// An in-tree volume plugin that has been removed from newer releases. The API server still stores
/// its volumes, but nothing attaches or mounts them.
///
/// ```
/// use nodeplug_kube::migration::{Controller, RemovedPlugin};
///
/// assert_eq!(RemovedPlugin::Rbd.removed_in(), 31);
/// assert!(Controller::for_release(34).has_removed(RemovedPlugin::Rbd));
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
    /// All removed plugins, ordered by name.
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

    /// Returns the plugin's full name, such as `kubernetes.io/rbd`.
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

    /// Returns the name of the plugin's volume source field, such as `rbd`.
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

    /// Returns the first minor release of Kubernetes without the plugin, according to the API
    /// server's warnings.
    pub fn removed_in(self) -> u32 {
        match self {
            Self::Photon => 16,
            Self::ScaleIo => 22,
            Self::Flocker | Self::Quobyte | Self::StorageOs => 25,
            Self::GlusterFs => 26,
            Self::CephFs | Self::Rbd => 31,
        }
    }

    /// Returns the usual CSI driver for the same storage, if there is one. That driver can use an
    /// existing volume only through a new PersistentVolume.
    pub fn replacement_driver(self) -> Option<&'static str> {
        match self {
            Self::CephFs => Some("cephfs.csi.ceph.com"),
            Self::Rbd => Some("rbd.csi.ceph.com"),
            _ => None,
        }
    }

    /// Returns advice on what to do about the plugin's volumes, as a phrase for use in messages.
    pub fn advice(self) -> String {
        match self.replacement_driver() {
            Some(driver) => format!("install {driver}, and recreate each volume for that driver"),
            None => "move the data to a volume of a CSI driver".into(),
        }
    }

    /// Returns the removed plugin whose volume source is set in `sources`, which is a PV's spec or
    /// a pod's volume.
    pub fn find_in_sources(sources: &Value) -> Option<Self> {
        let mut all = Self::ALL.iter().copied();
        all.find(|plugin| !sources[plugin.volume_field()].is_null())
    }
}

impl fmt::Display for RemovedPlugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
