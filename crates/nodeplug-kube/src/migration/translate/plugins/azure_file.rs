//! Azure File, whose handle is `GROUP#ACCOUNT#SHARE#VOLUME#NAMESPACE`. It has no topology.
//! *Upstream* is Kubernetes' csi-translation-lib.

use serde_json::{Value, json};

use super::{Class, CsiSource, Fields, InlineVolumePv, Result, Translator, Volume};
use crate::migration::translate::csi::{NODE_STAGE_SECRET_FIELD, SecretRef};
use crate::migration::translate::error::TranslateError;
use crate::migration::translate::volume::READ_WRITE_MANY;

const RESOURCE_GROUP_ANNOTATION: &str = "kubernetes.io/azure-file-resource-group";
/// By convention, a storage account's Secret is named with this prefix, the account name and this
/// suffix.
const SECRET_PREFIX: &str = "azure-storage-account-";
const SECRET_SUFFIX: &str = "-secret";

pub(super) struct AzureFile;

impl Translator for AzureFile {
    fn to_csi(&self, source: &Fields<'_>, volume: &mut Volume) -> Result<CsiSource> {
        let secret_name = source.required_string("secretName")?;
        let share = source.required_string("shareName")?;
        let namespace = secret_namespace(source, volume)?;
        let group = volume
            .annotation(RESOURCE_GROUP_ANNOTATION)?
            .unwrap_or_default();
        let volume_name = volume.metadata()?.string_or_empty("name")?;
        // If the Secret is not named `azure-storage-account-ACCOUNT-secret`, upstream uses its
        // whole name as the account.
        let account = parse_account_name(&secret_name).unwrap_or(&secret_name);

        let handle = format!("{group}#{account}#{share}#{volume_name}#{namespace}");
        let mut csi = CsiSource::new(handle);
        csi.read_only = source.bool_or_false("readOnly")?;
        csi.set_attribute("sharename", share);
        let secret = SecretRef {
            name: secret_name,
            namespace,
        };
        csi.add_secret(NODE_STAGE_SECRET_FIELD, secret);
        Ok(csi)
    }

    fn inline_volume_pv(&self, _: &str, _: &Fields<'_>, csi: CsiSource) -> Result<InlineVolumePv> {
        Ok(InlineVolumePv {
            name: csi.handle.clone(),
            access_mode: READ_WRITE_MANY,
            csi,
        })
    }

    fn to_in_tree(&self, csi: &CsiSource, volume: &mut Volume) -> Result<Value> {
        let mut share = csi.attribute_ignore_case("sharename").unwrap_or_default();
        let mut secret = secret_from_csi_source(csi);
        // Upstream parses the handle only if the share or the Secret's name is missing, so the
        // resource group is restored only in that case.
        if share.is_empty() || secret.name.is_empty() {
            let parts: Vec<_> = csi.handle.split('#').collect();
            let [group, account, share_in_handle, ..] = parts[..] else {
                return Err(TranslateError::bad_handle(
                    &csi.handle,
                    "GROUP#ACCOUNT#SHARE",
                ));
            };
            if share.is_empty() {
                share = share_in_handle;
            }
            if secret.name.is_empty() {
                secret.name = format!("{SECRET_PREFIX}{account}{SECRET_SUFFIX}");
            }
            if !group.is_empty() {
                volume.annotate(RESOURCE_GROUP_ANNOTATION, group);
            }
        }
        let mut source = json!({
            "shareName": share,
            "secretName": secret.name,
            "secretNamespace": secret.namespace,
        });
        if csi.read_only {
            source["readOnly"] = true.into();
        }
        Ok(source)
    }

    /// Upstream leaves the parameters unchanged.
    fn class_to_csi(&self, _: &mut Class) -> Result<()> {
        Ok(())
    }
}

/// Returns the source's `secretNamespace`, or else the namespace of the volume's claim.
fn secret_namespace(source: &Fields<'_>, volume: &Volume) -> Result<String> {
    // As in upstream, an empty `secretNamespace` counts as set. It causes the error below instead
    // of a fallback to the namespace of the PersistentVolumeClaim.
    let namespace = match source.optional("secretNamespace")? {
        Some(namespace) => namespace,
        None => volume
            .spec()?
            .child("claimRef")?
            .string_or_empty("namespace")?,
    };
    if namespace.is_empty() {
        let reason = "the secret's namespace is unknown; set this field, or bind the volume";
        return Err(source.error("secretNamespace", reason));
    }
    Ok(namespace)
}

/// Returns the Secret of a CSI source. Upstream prefers the Secret reference to the attributes.
fn secret_from_csi_source(csi: &CsiSource) -> SecretRef {
    if let Some(secret) = csi.secret(NODE_STAGE_SECRET_FIELD) {
        return secret.clone();
    }
    let name = csi.attribute_ignore_case("secretname");
    let namespace = csi.attribute_ignore_case("secretnamespace");
    SecretRef {
        name: name.unwrap_or_default().into(),
        namespace: namespace.unwrap_or("default").into(),
    }
}

/// Extracts the account from a Secret name of the form `azure-storage-account-ACCOUNT-secret`.
/// Upstream matches the pattern anywhere in the name.
fn parse_account_name(secret_name: &str) -> Option<&str> {
    let (_, rest) = secret_name.split_once(SECRET_PREFIX)?;
    let (account, _) = rest.rsplit_once(SECRET_SUFFIX)?;
    if account.is_empty() {
        return None;
    }
    Some(account)
}
