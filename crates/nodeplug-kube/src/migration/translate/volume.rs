//! A PersistentVolume while it is translated, and its CSI source.

use serde_json::{Value, json};

use super::fields::{Fields, Strings, without_zeros};
use super::topology::Topology;
use super::{Result, TranslateError, Translated};

pub(super) struct Volume {
    object: Value,
    pub(super) topology: Topology,
    pub(super) warnings: Vec<String>,
}

impl Volume {
    /// Checks the shape of every part that is later assigned to.
    pub(super) fn read(object: &Value) -> Result<Self> {
        let root = Fields::new(object, "")?;
        let (metadata, spec) = (root.child("metadata")?, root.child("spec")?);
        metadata.child("annotations")?;
        Ok(Self {
            topology: Topology::read(&metadata, &spec)?,
            object: object.clone(),
            warnings: Vec::new(),
        })
    }

    pub(super) fn metadata(&self) -> Result<Fields<'_>> {
        Fields::new(&self.object["metadata"], "metadata")
    }

    pub(super) fn spec(&self) -> Result<Fields<'_>> {
        Fields::new(&self.object["spec"], "spec")
    }

    pub(super) fn annotation(&self, key: &str) -> Result<Option<String>> {
        self.metadata()?.child("annotations")?.optional(key)
    }

    pub(super) fn annotate(&mut self, key: &str, value: &str) {
        self.object["metadata"]["annotations"][key] = value.into();
    }

    pub(super) fn set_access_mode(&mut self, mode: &str) {
        self.object["spec"]["accessModes"] = json!([mode]);
    }

    pub(super) fn warn_if(&mut self, lost: bool, warning: &str) {
        self.warnings.extend(lost.then(|| warning.into()));
    }

    pub(super) fn finish(mut self, old_field: &str, new_field: &str, source: Value) -> Translated {
        self.topology.write(&mut self.object);
        self.object["spec"][new_field] = source;
        self.object["spec"]
            .as_object_mut()
            .map(|spec| spec.remove(old_field));
        Translated {
            object: self.object,
            warnings: self.warnings,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Csi {
    pub(super) handle: String,
    pub(super) fs_type: String,
    pub(super) read_only: bool,
    pub(super) attributes: Strings,
    /// By field, such as `nodeStageSecretRef`.
    pub(super) secrets: Vec<(&'static str, Secret)>,
}

#[derive(Debug, Clone)]
pub(super) struct Secret {
    pub(super) name: String,
    pub(super) namespace: String,
}

pub(super) const NODE_STAGE_SECRET: &str = "nodeStageSecretRef";

impl Csi {
    /// With the source's `fsType` and `readOnly`.
    pub(super) fn like(source: &Fields<'_>, handle: String) -> Result<Self> {
        Ok(Self {
            handle,
            fs_type: source.text("fsType")?,
            read_only: source.flag("readOnly")?,
            ..Self::default()
        })
    }

    pub(super) fn read(csi: &Fields<'_>) -> Result<Self> {
        let secret = csi.child(NODE_STAGE_SECRET)?;
        let secret = Secret {
            name: secret.text("name")?,
            namespace: secret.text("namespace")?,
        };
        let secrets =
            Vec::from_iter((!secret.name.is_empty()).then_some((NODE_STAGE_SECRET, secret)));
        Ok(Self {
            attributes: csi.strings("volumeAttributes")?,
            secrets,
            ..Self::like(csi, csi.required("volumeHandle")?)?
        })
    }

    pub(super) fn with(mut self, attribute: &str, value: impl Into<String>) -> Self {
        self.attributes.insert(attribute.into(), value.into());
        self
    }

    pub(super) fn attribute_in_any_case(&self, key: &str) -> Option<&str> {
        self.attributes
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(key))
            .map(|(_, value)| value.as_str())
    }

    /// The in-tree source of a plain disk, whose ID is in `id_field`.
    pub(super) fn disk(
        &self,
        id_field: &str,
        id: &str,
        partition: Option<&String>,
    ) -> Result<Value> {
        let not_a_number = |_| {
            TranslateError::new(
                "spec.csi.volumeAttributes.partition",
                "it must be a whole number",
            )
        };
        let partition = partition
            .map(|text| text.parse::<i32>().map_err(not_a_number))
            .transpose()?;
        let mut source = without_zeros(
            json!({"fsType": self.fs_type, "readOnly": self.read_only, "partition": partition}),
        );
        source[id_field] = id.into();
        Ok(source)
    }

    pub(super) fn write(self, driver: &str) -> Value {
        let reference = |secret: Secret| {
            without_zeros(json!({"name": secret.name, "namespace": secret.namespace}))
        };
        let mut csi = without_zeros(
            json!({"driver": driver, "fsType": self.fs_type, "readOnly": self.read_only, "volumeAttributes": self.attributes}),
        );
        csi["volumeHandle"] = self.handle.into();
        self.secrets
            .into_iter()
            .for_each(|(field, secret)| csi[field] = reference(secret));
        csi
    }
}

pub(super) fn bad_handle(handle: &str, expected: &str) -> TranslateError {
    TranslateError::new(
        "spec.csi.volumeHandle",
        format!("{handle:?} is not of the form {expected}"),
    )
}
