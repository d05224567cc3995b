use serde_json::Value;

use super::volume::{NODE_STAGE_SECRET, Secret};
use super::{Class, Csi, Fields, Result, Translator, Volume, access_mode};

const AUTH_SECRET: &str = "openstorage.io/auth-secret";
const SECRET_FIELDS: [&str; 5] = [
    "controllerPublishSecretRef",
    NODE_STAGE_SECRET,
    "nodePublishSecretRef",
    "controllerExpandSecretRef",
    "nodeExpandSecretRef",
];
const OPERATIONS: [&str; 6] = [
    "provisioner",
    "controller-publish",
    "node-stage",
    "node-publish",
    "controller-expand",
    "node-expand",
];

pub(in super::super) struct Portworx;

impl Translator for Portworx {
    fn to_csi(&self, source: &Fields<'_>, volume: &mut Volume) -> Result<Csi> {
        let mut csi = Csi::like(source, source.required("volumeID")?)?;
        volume.warn_if(
            std::mem::take(&mut csi.read_only),
            "readOnly is dropped; set it on the pod's volume mount instead",
        );
        let annotation = |part| volume.annotation(&format!("{AUTH_SECRET}-{part}"));
        if let Some((name, namespace)) = annotation("name")?.zip(annotation("namespace")?) {
            let secret = Secret { name, namespace };
            csi.secrets = SECRET_FIELDS.map(|field| (field, secret.clone())).into();
        }
        Ok(csi)
    }

    fn inline(
        &self,
        driver: &str,
        source: &Fields<'_>,
        csi: &mut Csi,
    ) -> Result<(String, &'static str)> {
        Ok((format!("{driver}-{}", csi.handle), access_mode(source)?))
    }

    fn to_in_tree(&self, csi: &Csi, _: &mut Volume) -> Result<Value> {
        csi.disk("volumeID", &csi.handle, None)
    }

    fn class(&self, class: &mut Class) -> Result<()> {
        for part in ["name", "namespace"] {
            if let Some(value) = class.take(&format!("{AUTH_SECRET}-{part}")) {
                class.parameters.extend(OPERATIONS.map(|operation| {
                    (
                        format!("csi.storage.k8s.io/{operation}-secret-{part}"),
                        value.clone(),
                    )
                }));
            }
        }
        Ok(())
    }
}
