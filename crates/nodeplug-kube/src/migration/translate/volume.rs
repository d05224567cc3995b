//! The working copy of a PersistentVolume during translation.

use serde_json::{Value, json};

use super::error::Result;
use super::fields::Fields;
use super::topology::Topology;
use super::translated::Translated;

pub(super) const READ_WRITE_ONCE: &str = "ReadWriteOnce";
pub(super) const READ_ONLY_MANY: &str = "ReadOnlyMany";
pub(super) const READ_WRITE_MANY: &str = "ReadWriteMany";

/// A copy of a PersistentVolume, through which a translator changes the fields outside the volume
/// source.
pub(super) struct Volume {
    object: Value,
    /// The topology is written back into the object when the translation finishes.
    pub(super) topology: Topology,
    warnings: Vec<String>,
}

impl Volume {
    pub(super) fn read(object: &Value) -> Result<Self> {
        // serde_json panics on an indexed assignment into anything but an object or null. So this
        // function and `Topology::read` check the type of every part that is assigned to later.
        let root = Fields::new(object, "")?;
        let metadata = root.child("metadata")?;
        let spec = root.child("spec")?;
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

    /// Replaces all access modes with this one.
    pub(super) fn set_access_mode(&mut self, mode: &str) {
        self.object["spec"]["accessModes"] = json!([mode]);
    }

    /// Adds a warning about something that the translation loses.
    pub(super) fn warn(&mut self, warning: impl Into<String>) {
        self.warnings.push(warning.into());
    }

    pub(super) fn warn_if_some(&mut self, warning: Option<String>) {
        self.warnings.extend(warning);
    }

    pub(super) fn into_warnings(self) -> Vec<String> {
        self.warnings
    }

    /// Finishes the translation. In the spec, `old_field` is removed and `new_field` is set to
    /// `source`.
    pub(super) fn replace_source(
        mut self,
        old_field: &str,
        new_field: &str,
        source: Value,
    ) -> Translated {
        self.topology.write_to(&mut self.object);
        self.object["spec"][new_field] = source;
        if let Value::Object(spec) = &mut self.object["spec"] {
            spec.remove(old_field);
        }
        Translated {
            object: self.object,
            warnings: self.warnings,
            inline_name: None,
        }
    }
}
