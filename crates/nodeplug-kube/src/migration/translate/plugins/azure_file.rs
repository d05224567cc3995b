use serde_json::{Value, json};

use super::volume::{NODE_STAGE_SECRET, Secret, bad_handle};
use super::{Class, Csi, Fields, READ_WRITE_MANY, Result, Translator, Volume};

const RESOURCE_GROUP: &str = "kubernetes.io/azure-file-resource-group";
const SECRET_PREFIX: &str = "azure-storage-account-";
const SECRET_SUFFIX: &str = "-secret";

pub(in super::super) struct AzureFile;

impl Translator for AzureFile {
    fn to_csi(&self, source: &Fields<'_>, volume: &mut Volume) -> Result<Csi> {
        let (secret, share) = (
            source.required("secretName")?,
            source.required("shareName")?,
        );
        let namespace = match source.optional("secretNamespace")? {
            Some(namespace) => namespace,
            None => volume.spec()?.child("claimRef")?.text("namespace")?,
        };
        if namespace.is_empty() {
            return Err(source.error(
                "secretNamespace",
                "the secret's namespace is unknown; set this, or bind the volume",
            ));
        }
        let (group, name) = (
            volume.annotation(RESOURCE_GROUP)?.unwrap_or_default(),
            volume.metadata()?.text("name")?,
        );
        let handle = format!(
            "{group}#{}#{share}#{name}#{namespace}",
            account(&secret).unwrap_or(&secret)
        );
        let secrets = vec![(
            NODE_STAGE_SECRET,
            Secret {
                name: secret,
                namespace,
            },
        )];
        Ok(Csi {
            handle,
            read_only: source.flag("readOnly")?,
            secrets,
            ..Csi::default()
        }
        .with("sharename", share))
    }

    fn inline(&self, _: &str, _: &Fields<'_>, csi: &mut Csi) -> Result<(String, &'static str)> {
        Ok((csi.handle.clone(), READ_WRITE_MANY))
    }

    fn to_in_tree(&self, csi: &Csi, volume: &mut Volume) -> Result<Value> {
        let attribute = |key| csi.attribute_in_any_case(key);
        let mut share = attribute("sharename").unwrap_or_default();
        let (mut secret, namespace) = match csi.secrets.first() {
            Some((_, secret)) => (secret.name.clone(), secret.namespace.as_str()),
            None => (
                attribute("secretname").unwrap_or_default().into(),
                attribute("secretnamespace").unwrap_or("default"),
            ),
        };
        if share.is_empty() || secret.is_empty() {
            let [group, account, share_in_handle, ..] = Vec::from_iter(csi.handle.split('#'))[..]
            else {
                return Err(bad_handle(&csi.handle, "GROUP#ACCOUNT#SHARE"));
            };
            if share.is_empty() {
                share = share_in_handle;
            }
            if secret.is_empty() {
                secret = format!("{SECRET_PREFIX}{account}{SECRET_SUFFIX}");
            }
            if !group.is_empty() {
                volume.annotate(RESOURCE_GROUP, group);
            }
        }
        let mut source =
            json!({"shareName": share, "secretName": secret, "secretNamespace": namespace});
        if csi.read_only {
            source["readOnly"] = true.into();
        }
        Ok(source)
    }

    fn class(&self, _: &mut Class) -> Result<()> {
        Ok(())
    }
}

fn account(secret: &str) -> Option<&str> {
    Some(
        secret
            .split_once(SECRET_PREFIX)?
            .1
            .rsplit_once(SECRET_SUFFIX)?
            .0,
    )
    .filter(|account| !account.is_empty())
}
