//! The CSI source of a PersistentVolume, which is its `spec.csi`.

use serde_json::{Value, json};

use super::error::{Result, TranslateError};
use super::fields::{Fields, StringMap, omit_empty};

pub(super) const NODE_STAGE_SECRET_FIELD: &str = "nodeStageSecretRef";

/// The fields of `spec.csi` that some translator reads or writes.
#[derive(Debug, Default)]
pub(super) struct CsiSource {
    pub(super) handle: String,
    pub(super) fs_type: String,
    pub(super) read_only: bool,
    pub(super) attributes: StringMap,
    /// The Secret references, each with the name of its field, such as [`NODE_STAGE_SECRET_FIELD`].
    secrets: Vec<(&'static str, SecretRef)>,
}

#[derive(Debug, Clone)]
pub(super) struct SecretRef {
    pub(super) name: String,
    pub(super) namespace: String,
}

impl CsiSource {
    pub(super) fn new(handle: String) -> Self {
        Self {
            handle,
            ..Self::default()
        }
    }

    /// Creates a source with the `fsType` and `readOnly` of `disk`, which is an in-tree or CSI
    /// source.
    pub(super) fn from_disk(disk: &Fields<'_>, handle: String) -> Result<Self> {
        Ok(Self {
            fs_type: disk.string_or_empty("fsType")?,
            read_only: disk.bool_or_false("readOnly")?,
            ..Self::new(handle)
        })
    }

    /// Reads `spec.csi`. Of its Secret references, only `nodeStageSecretRef` is read, because the
    /// others have no in-tree equivalent.
    pub(super) fn read(fields: &Fields<'_>) -> Result<Self> {
        let secret = fields.child(NODE_STAGE_SECRET_FIELD)?;
        let secret = SecretRef {
            name: secret.string_or_empty("name")?,
            namespace: secret.string_or_empty("namespace")?,
        };
        let attributes = fields.string_map("volumeAttributes")?;
        let mut csi = Self::from_disk(fields, fields.required_string("volumeHandle")?)?;
        csi.attributes = attributes;
        if !secret.name.is_empty() {
            csi.add_secret(NODE_STAGE_SECRET_FIELD, secret);
        }
        Ok(csi)
    }

    pub(super) fn attribute(&self, key: &str) -> Option<&str> {
        self.attributes.get(key).map(String::as_str)
    }

    pub(super) fn attribute_ignore_case(&self, key: &str) -> Option<&str> {
        self.attributes
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(key))
            .map(|(_, value)| value.as_str())
    }

    pub(super) fn set_attribute(&mut self, key: &str, value: impl Into<String>) {
        self.attributes.insert(key.into(), value.into());
    }

    pub(super) fn secret(&self, field: &str) -> Option<&SecretRef> {
        let (_, secret) = self.secrets.iter().find(|(name, _)| *name == field)?;
        Some(secret)
    }

    pub(super) fn add_secret(&mut self, field: &'static str, secret: SecretRef) {
        self.secrets.push((field, secret));
    }

    /// Returns an in-tree source that has `id` in the field `id_field`. Its `fsType`, `readOnly`
    /// and `partition` are omitted if they have their zero values.
    pub(super) fn to_in_tree_disk(
        &self,
        id_field: &str,
        id: &str,
        partition: Option<&str>,
    ) -> Result<Value> {
        let partition = match partition {
            Some(text) => parse_partition(text)?,
            None => 0,
        };
        let mut source = omit_empty(json!({
            "fsType": self.fs_type,
            "readOnly": self.read_only,
            "partition": partition,
        }));
        source[id_field] = id.into();
        Ok(source)
    }

    pub(super) fn into_json(self, driver: &str) -> Value {
        let mut csi = omit_empty(json!({
            "driver": driver,
            "fsType": self.fs_type,
            "readOnly": self.read_only,
            "volumeAttributes": self.attributes,
        }));
        // The handle is written even when it is empty.
        csi["volumeHandle"] = self.handle.into();
        for (field, secret) in self.secrets {
            csi[field] = omit_empty(json!({"name": secret.name, "namespace": secret.namespace}));
        }
        csi
    }
}

fn parse_partition(text: &str) -> Result<i32> {
    let field = "spec.csi.volumeAttributes.partition";
    text.parse()
        .map_err(|_| TranslateError::new(field, "it must be an integer"))
}
