use std::fmt;
use std::str::FromStr;

/// An in-tree volume plugin that is migratable. It parses from `kubernetes.io/aws-ebs`, or just `aws-ebs`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum InTreePlugin {
    /// AWS Elastic Block Store.
    AwsEbs,
    /// Azure Disk.
    AzureDisk,
    /// Azure File.
    AzureFile,
    /// OpenStack Cinder.
    Cinder,
    /// GCE Persistent Disk.
    GcePd,
    /// Portworx.
    Portworx,
    /// vSphere.
    Vsphere,
}

impl InTreePlugin {
    /// Every one, ordered by name.
    pub const ALL: &[Self] = &[
        Self::AwsEbs,
        Self::AzureDisk,
        Self::AzureFile,
        Self::Cinder,
        Self::GcePd,
        Self::Portworx,
        Self::Vsphere,
    ];

    /// Its name, its volume field, its driver, and the minor release from which it is migrated by default.
    const fn facts(self) -> (&'static str, &'static str, &'static str, u32) {
        match self {
            Self::AwsEbs => (
                "kubernetes.io/aws-ebs",
                "awsElasticBlockStore",
                "ebs.csi.aws.com",
                23,
            ),
            Self::AzureDisk => (
                "kubernetes.io/azure-disk",
                "azureDisk",
                "disk.csi.azure.com",
                23,
            ),
            Self::AzureFile => (
                "kubernetes.io/azure-file",
                "azureFile",
                "file.csi.azure.com",
                24,
            ),
            Self::Cinder => (
                "kubernetes.io/cinder",
                "cinder",
                "cinder.csi.openstack.org",
                18,
            ),
            Self::GcePd => (
                "kubernetes.io/gce-pd",
                "gcePersistentDisk",
                "pd.csi.storage.gke.io",
                23,
            ),
            Self::Portworx => (
                "kubernetes.io/portworx-volume",
                "portworxVolume",
                "pxd.portworx.com",
                31,
            ),
            Self::Vsphere => (
                "kubernetes.io/vsphere-volume",
                "vsphereVolume",
                "csi.vsphere.vmware.com",
                25,
            ),
        }
    }

    /// Its full name, such as `kubernetes.io/aws-ebs`.
    pub fn name(self) -> &'static str {
        self.facts().0
    }

    /// The field of a volume that selects it, such as `awsElasticBlockStore`.
    pub fn volume_field(self) -> &'static str {
        self.facts().1
    }

    /// The CSI driver that takes its place.
    pub fn driver(self) -> &'static str {
        self.facts().2
    }

    pub(super) fn migrated_by_default_from(self) -> u32 {
        self.facts().3
    }

    pub(super) fn find(matches: impl Fn(Self) -> bool) -> Option<Self> {
        Self::ALL.iter().copied().find(|&plugin| matches(plugin))
    }
}

impl fmt::Display for InTreePlugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for InTreePlugin {
    type Err = UnknownPlugin;

    fn from_str(name: &str) -> Result<Self, UnknownPlugin> {
        Self::find(|plugin| {
            plugin.name() == name || plugin.name().strip_prefix("kubernetes.io/") == Some(name)
        })
        .ok_or_else(|| UnknownPlugin(name.into()))
    }
}

/// A name that is no [`InTreePlugin`]'s.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0:?} is not migratable; use {known}", known = Vec::from_iter(InTreePlugin::ALL.iter().map(|p| p.name())).join(", "))]
pub struct UnknownPlugin(String);
