//! Portworx. It has no topology. The rules for its Secret are those of upstream
//! (csi-translation-lib) in Kubernetes 1.33 and later.

use serde_json::Value;

use super::{
    Class, CsiSource, Fields, InlineVolumePv, Result, Translator, Volume, disk_access_mode,
};
use crate::migration::translate::csi::{NODE_STAGE_SECRET_FIELD, SecretRef};
use crate::migration::translate::translated::READ_ONLY_DROPPED_WARNING;

/// The prefix of the PV annotations and StorageClass parameters that identify the in-tree plugin's
/// single Secret. The suffixes are `-name` and `-namespace`.
const AUTH_SECRET_PREFIX: &str = "openstorage.io/auth-secret";
/// CSI has a separate Secret for each operation. These are the PV fields that refer to them.
const SECRET_FIELDS: [&str; 5] = [
    "controllerPublishSecretRef",
    NODE_STAGE_SECRET_FIELD,
    "nodePublishSecretRef",
    "controllerExpandSecretRef",
    "nodeExpandSecretRef",
];
/// The operations that have a Secret, as they are named in StorageClass parameters.
const OPERATIONS: [&str; 6] = [
    "provisioner",
    "controller-publish",
    "node-stage",
    "node-publish",
    "controller-expand",
    "node-expand",
];

pub(super) struct Portworx;

impl Translator for Portworx {
    fn to_csi(&self, source: &Fields<'_>, volume: &mut Volume) -> Result<CsiSource> {
        let mut csi = CsiSource::from_disk(source, source.required_string("volumeID")?)?;
        // Upstream drops `readOnly`, but only when translating to CSI.
        if csi.read_only {
            csi.read_only = false;
            volume.warn(READ_ONLY_DROPPED_WARNING);
        }
        let name = volume.annotation(&format!("{AUTH_SECRET_PREFIX}-name"))?;
        let namespace = volume.annotation(&format!("{AUTH_SECRET_PREFIX}-namespace"))?;
        if let (Some(name), Some(namespace)) = (name, namespace) {
            let secret = SecretRef { name, namespace };
            for field in SECRET_FIELDS {
                csi.add_secret(field, secret.clone());
            }
        }
        Ok(csi)
    }

    fn inline_volume_pv(
        &self,
        driver: &str,
        source: &Fields<'_>,
        csi: CsiSource,
    ) -> Result<InlineVolumePv> {
        Ok(InlineVolumePv {
            name: format!("{driver}-{}", csi.handle),
            access_mode: disk_access_mode(source.bool_or_false("readOnly")?),
            csi,
        })
    }

    fn to_in_tree(&self, csi: &CsiSource, _: &mut Volume) -> Result<Value> {
        csi.to_in_tree_disk("volumeID", &csi.handle, None)
    }

    /// Translates only the parameters that identify the Secret. Upstream leaves all other
    /// parameters unchanged, including `fstype`.
    fn class_to_csi(&self, class: &mut Class) -> Result<()> {
        for part in ["name", "namespace"] {
            let Some(value) = class.take_parameter(&format!("{AUTH_SECRET_PREFIX}-{part}")) else {
                continue;
            };
            for operation in OPERATIONS {
                let key = format!("csi.storage.k8s.io/{operation}-secret-{part}");
                class.set_parameter(key, &value);
            }
        }
        Ok(())
    }
}
