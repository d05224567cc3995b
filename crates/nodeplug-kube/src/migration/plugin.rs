//! The in-tree plugins whose volumes can be translated to CSI, and their names.

use std::fmt;
use std::str::FromStr;

/// An in-tree volume plugin that can be migrated to CSI.
///
/// It can be parsed from its full name, or from the part after `kubernetes.io/`.
///
/// ```
/// use nodeplug_kube::migration::{InTreePlugin, UnknownPluginError};
///
/// let plugin: InTreePlugin = "aws-ebs".parse()?;
/// assert_eq!(plugin.name(), "kubernetes.io/aws-ebs");
/// assert_eq!(plugin.driver(), "ebs.csi.aws.com");
/// # Ok::<(), UnknownPluginError>(())
/// ```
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

/// One plugin's names, and the minor release that turned its migration on by default.
struct Definition {
    name: &'static str,
    volume_field: &'static str,
    driver: &'static str,
    migrated_by_default_from: u32,
}

impl InTreePlugin {
    /// All migratable plugins, ordered by name.
    pub const ALL: &[Self] = &[
        Self::AwsEbs,
        Self::AzureDisk,
        Self::AzureFile,
        Self::Cinder,
        Self::GcePd,
        Self::Portworx,
        Self::Vsphere,
    ];

    const fn definition(self) -> Definition {
        match self {
            Self::AwsEbs => Definition {
                name: "kubernetes.io/aws-ebs",
                volume_field: "awsElasticBlockStore",
                driver: "ebs.csi.aws.com",
                migrated_by_default_from: 23,
            },
            Self::AzureDisk => Definition {
                name: "kubernetes.io/azure-disk",
                volume_field: "azureDisk",
                driver: "disk.csi.azure.com",
                migrated_by_default_from: 23,
            },
            Self::AzureFile => Definition {
                name: "kubernetes.io/azure-file",
                volume_field: "azureFile",
                driver: "file.csi.azure.com",
                migrated_by_default_from: 24,
            },
            Self::Cinder => Definition {
                name: "kubernetes.io/cinder",
                volume_field: "cinder",
                driver: "cinder.csi.openstack.org",
                migrated_by_default_from: 21,
            },
            Self::GcePd => Definition {
                name: "kubernetes.io/gce-pd",
                volume_field: "gcePersistentDisk",
                driver: "pd.csi.storage.gke.io",
                migrated_by_default_from: 23,
            },
            Self::Portworx => Definition {
                name: "kubernetes.io/portworx-volume",
                volume_field: "portworxVolume",
                driver: "pxd.portworx.com",
                migrated_by_default_from: 31,
            },
            Self::Vsphere => Definition {
                name: "kubernetes.io/vsphere-volume",
                volume_field: "vsphereVolume",
                driver: "csi.vsphere.vmware.com",
                migrated_by_default_from: 25,
            },
        }
    }

    /// Returns the plugin's full name, such as `kubernetes.io/aws-ebs`.
    pub fn name(self) -> &'static str {
        self.definition().name
    }

    /// Returns the name of the plugin's volume source field, such as `awsElasticBlockStore`.
    pub fn volume_field(self) -> &'static str {
        self.definition().volume_field
    }

    /// Returns the name of the CSI driver that replaces the plugin.
    pub fn driver(self) -> &'static str {
        self.definition().driver
    }

    /// Returns the first minor release of Kubernetes in which the plugin's migration is on by
    /// default.
    pub(super) fn migrated_by_default_from(self) -> u32 {
        self.definition().migrated_by_default_from
    }

    /// Returns the first plugin, in name order, for which `matches` is true.
    pub(crate) fn find(matches: impl Fn(Self) -> bool) -> Option<Self> {
        Self::ALL.iter().copied().find(|&plugin| matches(plugin))
    }
}

impl fmt::Display for InTreePlugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for InTreePlugin {
    type Err = UnknownPluginError;

    /// # Errors
    ///
    /// Returns an error if the name is not that of a migratable plugin.
    fn from_str(name: &str) -> Result<Self, UnknownPluginError> {
        let plugin = Self::find(|plugin| {
            plugin.name() == name || plugin.name().strip_prefix("kubernetes.io/") == Some(name)
        });
        plugin.ok_or_else(|| UnknownPluginError(name.into()))
    }
}

/// The error for a name that is not an [`InTreePlugin`]. The message lists the valid names.
///
/// ```
/// use nodeplug_kube::migration::{InTreePlugin, UnknownPluginError};
///
/// let error: UnknownPluginError = "nfs".parse::<InTreePlugin>().unwrap_err();
/// assert!(error.to_string().contains("kubernetes.io/aws-ebs"));
/// ```
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0:?} is not migratable; use {known}", known = known_names())]
pub struct UnknownPluginError(String);

fn known_names() -> String {
    let names: Vec<_> = InTreePlugin::ALL
        .iter()
        .map(|plugin| plugin.name())
        .collect();
    names.join(", ")
}
