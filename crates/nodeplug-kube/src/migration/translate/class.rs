//! The working copy of a StorageClass during translation.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::error::{Result, TranslateError};
use super::fields::{Fields, MAX_STRING_LEN, StringMap, TOO_LONG_REASON};
use super::suspicious_values;
use super::topology::{BETA_KEYS, Expression, GA_KEYS};
use super::translated::Translated;

/// The parameter from which the CSI provisioner reads the file system type.
pub(super) const CSI_FS_TYPE_PARAMETER: &str = "csi.storage.k8s.io/fstype";

/// One item of `allowedTopologies`.
#[derive(Debug, Serialize, Deserialize)]
struct Term {
    #[serde(
        rename = "matchLabelExpressions",
        skip_serializing_if = "Option::is_none"
    )]
    expressions: Option<Vec<Expression>>,
    #[serde(flatten)]
    other_fields: Map<String, Value>,
}

/// A copy of a StorageClass. The parts that translators change are held in separate fields.
///
/// The methods match parameter keys case-insensitively, as upstream (csi-translation-lib) does.
pub(super) struct Class {
    object: Value,
    pub(super) parameters: StringMap,
    allowed_topologies: Vec<Term>,
    warnings: Vec<String>,
}

impl Class {
    pub(super) fn read(object: &Value) -> Result<Self> {
        let class = Fields::new(object, "")?;
        let allowed_topologies = class.optional("allowedTopologies")?.unwrap_or_default();
        let parameters = class.string_map("parameters")?;
        Ok(Self {
            object: object.clone(),
            parameters,
            allowed_topologies,
            warnings: Vec::new(),
        })
    }

    pub(super) fn has_parameter(&self, key: &str) -> bool {
        let mut names = self.parameters.keys();
        names.any(|name| name.eq_ignore_ascii_case(key))
    }

    /// Removes a parameter, however its key is capitalized, and returns its value. If several keys
    /// match, all are removed and the last value is returned.
    pub(super) fn take_parameter(&mut self, key: &str) -> Option<String> {
        let matching_entries = self
            .parameters
            .extract_if(.., |name, _| name.eq_ignore_ascii_case(key));
        let (_, value) = matching_entries.last()?;
        Some(value)
    }

    pub(super) fn set_parameter(&mut self, key: impl Into<String>, value: impl Into<String>) {
        self.parameters.insert(key.into(), value.into());
    }

    /// Renames the parameter `fstype` to [`CSI_FS_TYPE_PARAMETER`].
    pub(super) fn rename_fs_type(&mut self) {
        if let Some(fs_type) = self.take_parameter("fstype") {
            self.set_parameter(CSI_FS_TYPE_PARAMETER, fs_type);
        }
    }

    /// Returns the expressions of all allowed topologies.
    pub(super) fn expressions_mut(&mut self) -> impl Iterator<Item = &mut Expression> {
        self.allowed_topologies
            .iter_mut()
            .flat_map(|term| term.expressions.iter_mut().flatten())
    }

    /// Renames Kubernetes' zone keys in the allowed topologies to `driver_key`. Upstream does not
    /// rename the region keys.
    pub(super) fn rename_zone_keys(&mut self, driver_key: &str) {
        for expression in self.expressions_mut() {
            if expression.key == GA_KEYS.zone || expression.key == BETA_KEYS.zone {
                expression.key = driver_key.into();
            }
        }
    }

    /// Converts the parameter `zone` or `zones` into an allowed topology. If neither is set,
    /// renames the zone keys of the existing topologies.
    pub(super) fn zones_to_csi(&mut self, driver_key: &str) -> Result<()> {
        let is_too_long = |(key, value): (&String, &String)| {
            key.eq_ignore_ascii_case("zones") && value.len() > MAX_STRING_LEN
        };
        if self.parameters.iter().any(is_too_long) {
            return Err(TranslateError::new("parameters.zones", TOO_LONG_REASON));
        }
        let Some(zones) = self.take_zones() else {
            self.rename_zone_keys(driver_key);
            return Ok(());
        };
        if !self.allowed_topologies.is_empty() {
            let reason = "the parameter zone or zones is also set; keep only one";
            return Err(TranslateError::new("allowedTopologies", reason));
        }
        self.warnings.extend(
            zones
                .iter()
                .filter_map(|zone| suspicious_values::check_zone(zone)),
        );
        self.allowed_topologies.push(Term {
            expressions: Some(vec![Expression::new(driver_key, zones)]),
            other_fields: Map::new(),
        });
        Ok(())
    }

    fn take_zones(&mut self) -> Option<Vec<String>> {
        let zone = self.take_parameter("zone");
        let Some(zones) = self.take_parameter("zones") else {
            return zone.map(|zone| vec![zone]);
        };
        if zone.is_some() {
            self.warn(
                "both zone and zones are set; nodeplug uses zones, but Kubernetes picks one at \
                 random",
            );
        }
        // Upstream does not trim the zones.
        Some(zones.split(',').map(String::from).collect())
    }

    /// Adds a warning about something that the translation loses.
    pub(super) fn warn(&mut self, warning: impl Into<String>) {
        self.warnings.push(warning.into());
    }

    /// Finishes the translation and returns the result.
    pub(super) fn finish(mut self, driver: &str) -> Translated {
        // Upstream sets the provisioner only for Portworx, but every translated class must name the
        // CSI driver to be usable.
        self.object["provisioner"] = driver.into();
        if !self.parameters.is_empty() || !self.object["parameters"].is_null() {
            self.object["parameters"] = json!(self.parameters);
        }
        if !self.allowed_topologies.is_empty() {
            self.object["allowedTopologies"] = json!(self.allowed_topologies);
        }
        Translated {
            object: self.object,
            warnings: self.warnings,
            inline_name: None,
        }
    }
}
