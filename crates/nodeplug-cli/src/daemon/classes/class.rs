//! Parses one StorageClass or VolumeSnapshotClass.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, anyhow, bail, ensure};
use nodeplug::volume::{ReclaimPolicy, SecretRef, SecretUse, names_data_after_claim};
use nodeplug_util::spelling::{closest_match, suggest};
use nodeplug_wire::names::check_driver_name;
use serde_json::Value;

use super::secret_keys::{self, RESERVED_PREFIX};

/// The annotation that gives a class's volumes the same names on a reinstalled host.
const HOST_ID_ANNOTATION: &str = "nodeplug/host-id";
const DEFAULT_STORAGE_ANNOTATIONS: [&str; 2] = [
    "storageclass.kubernetes.io/is-default-class",
    "storageclass.beta.kubernetes.io/is-default-class",
];
const DEFAULT_SNAPSHOT_ANNOTATION: &str = "snapshot.storage.kubernetes.io/is-default-class";
/// The last three matter only to a cluster, and are ignored.
const STORAGE_KEYS: [&str; 10] = [
    "apiVersion",
    "kind",
    "metadata",
    "provisioner",
    "parameters",
    "mountOptions",
    "reclaimPolicy",
    "allowVolumeExpansion",
    "allowedTopologies",
    "volumeBindingMode",
];
const SNAPSHOT_KEYS: [&str; 6] = [
    "apiVersion",
    "kind",
    "metadata",
    "driver",
    "parameters",
    "deletionPolicy",
];
/// The parameters that external-provisioner adds with `--extra-create-metadata`. The volume manager
/// fills in `${pv.name}`.
const METADATA: [(&str, &str); 3] = [
    ("pv/name", "${pv.name}"),
    ("pvc/name", "${pvc.name}"),
    ("pvc/namespace", "${pvc.namespace}"),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Storage,
    Snapshot,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Storage => "StorageClass",
            Self::Snapshot => "VolumeSnapshotClass",
        })
    }
}

impl Kind {
    fn default_annotations(self) -> &'static [&'static str] {
        match self {
            Self::Storage => &DEFAULT_STORAGE_ANNOTATIONS,
            Self::Snapshot => &[DEFAULT_SNAPSHOT_ANNOTATION],
        }
    }

    pub(super) fn is_marked_as_default(self, object: &Value) -> bool {
        let mut values = self
            .default_annotations()
            .iter()
            .map(|key| &object["metadata"]["annotations"][key]);
        values.any(|value| value == "true" || value == true)
    }
}

#[derive(Default)]
pub(super) struct Class {
    pub(super) name: String,
    pub(super) driver: String,
    /// The parameters, without those that name Secrets.
    pub(super) parameters: BTreeMap<String, String>,
    pub(super) mount_options: Vec<String>,
    pub(super) reclaim_policy: Option<ReclaimPolicy>,
    pub(super) host_id: Option<String>,
    /// The names may contain templates. See [`secret_keys::resolve`].
    pub(super) secrets: BTreeMap<SecretUse, SecretRef>,
    pub(super) snapshot_secret: Option<SecretRef>,
}

impl Class {
    /// No error quotes a value, because parameters and mount options may contain secrets.
    pub(super) fn parse(kind: Kind, name: &str, object: &Value) -> anyhow::Result<Self> {
        let (known_keys, driver_key): (&[&str], _) = match kind {
            Kind::Storage => (&STORAGE_KEYS, "provisioner"),
            Kind::Snapshot => (&SNAPSHOT_KEYS, "driver"),
        };
        for key in keys_of(object) {
            ensure!(
                known_keys.contains(&key),
                "unknown key {key:?}; {}",
                suggest(key, "keys", known_keys)
            );
        }
        for key in keys_of(object) {
            check_no_nested_policy(key, &object[key])?;
        }
        check_metadata(kind, &object["metadata"], known_keys)?;
        let driver = text(&object[driver_key], driver_key)?
            .with_context(|| format!("it has no {driver_key}"))?;
        check_driver_name(&driver)
            .with_context(|| format!("{driver_key} must be the name of a CSI driver"))?;

        let mut class = Self {
            name: name.to_owned(),
            driver,
            parameters: parse_parameters(&object["parameters"])?,
            ..Self::default()
        };
        match kind {
            Kind::Storage => class.parse_storage_fields(object)?,
            Kind::Snapshot => {
                class.snapshot_secret = secret_keys::take_for_snapshots(&mut class.parameters)?;
                class.reclaim_policy = parse_policy(object, "deletionPolicy")?;
            }
        }
        Ok(class)
    }

    fn parse_storage_fields(&mut self, object: &Value) -> anyhow::Result<()> {
        self.secrets = secret_keys::take_for_volumes(&mut self.parameters)?;
        let options = &object["mountOptions"];
        ensure!(
            options.is_null() || options.is_array(),
            "mountOptions must be a list"
        );
        for option in options.as_array().into_iter().flatten() {
            self.mount_options
                .extend(text(option, "an item of mountOptions")?);
        }

        let host_id = &object["metadata"]["annotations"][HOST_ID_ANNOTATION];
        self.host_id = text(host_id, HOST_ID_ANNOTATION)?;
        ensure!(
            keys_of(&object["metadata"]["annotations"]).all(|key| key != HOST_ID_ANNOTATION)
                || self.host_id.as_ref().is_some_and(|id| !id.is_empty()),
            "{HOST_ID_ANNOTATION} is empty; set it to a name for this host"
        );
        // Under a stable name, the host cannot know whether it was the one that created the data.
        let has_stable_name = self.host_id.is_some() || names_data_after_claim(&self.parameters);
        self.reclaim_policy = parse_policy(object, "reclaimPolicy")?
            .or(has_stable_name.then_some(ReclaimPolicy::Retain));
        Ok(())
    }

    /// Returns the parameters for the volume with this name.
    pub(super) fn parameters_for(&self, volume: &str) -> BTreeMap<String, String> {
        // A driver replaces a template such as `${pvc.metadata.name}` with the metadata. If that is
        // missing, it would give every volume the same directory.
        let uses_metadata = self.parameters.values().any(|value| {
            ["${pv", ".PVC", ".PVName", "csi.storage.k8s.io/pv"]
                .iter()
                .any(|sign| value.contains(sign))
        });
        let mut parameters = self.parameters.clone();
        for (name, template) in METADATA {
            let key = format!("{RESERVED_PREFIX}{name}");
            if uses_metadata {
                parameters
                    .entry(key.clone())
                    .or_insert_with(|| template.into());
            }
            if let Some(value) = parameters.get_mut(&key) {
                // The host ID keeps two hosts from sharing the directory `NAMESPACE/NAME`.
                if let Some(host_id) = &self.host_id {
                    *value = value.replace("${pvc.namespace}", host_id);
                }
                *value = secret_keys::fill_in_claim(value, volume);
            }
        }
        parameters
    }
}

fn parse_policy(object: &Value, key: &str) -> anyhow::Result<Option<ReclaimPolicy>> {
    ensure!(
        object.get(key) != Some(&Value::Null),
        "{key} has no value; set it to Retain or Delete"
    );
    let policy = text(&object[key], key)?.map(|policy| policy.parse());
    policy
        .transpose()
        .map_err(|reason| anyhow!("{key} is wrong: {reason}"))
}

pub(super) fn is_fs_type_key(key: &str) -> bool {
    key.strip_prefix(RESERVED_PREFIX)
        .unwrap_or(key)
        .eq_ignore_ascii_case("fstype")
}

fn keys_of(object: &Value) -> impl Iterator<Item = &str> {
    object
        .as_object()
        .into_iter()
        .flat_map(|map| map.keys().map(String::as_str))
}

/// Returns a key's letters in lower case, so that `host_id` and `hostId` are equal.
fn letters_of(key: &str) -> String {
    let letters = key.chars().filter(char::is_ascii_alphabetic);
    letters.collect::<String>().to_ascii_lowercase()
}

/// Rejects a policy anywhere below the top-level key `parent`, however it is spelled. One level of
/// indentation too many would silently turn `Retain` into `Delete`.
fn check_no_nested_policy(parent: &str, value: &Value) -> anyhow::Result<()> {
    for item in value.as_array().into_iter().flatten() {
        check_no_nested_policy(parent, item)?;
    }
    // The output of `kubectl get` may list the name of every field in `managedFields`.
    for key in keys_of(value).filter(|key| *key != "managedFields") {
        let letters = letters_of(key);
        for policy in ["reclaimPolicy", "deletionPolicy"] {
            // Comparing the first letters keeps a driver's own `retentionPolicy` valid.
            let is_similar =
                letters.get(..1) == policy.get(..1) && closest_match(&letters, [policy]).is_some();
            ensure!(
                !is_similar,
                "{key} is under {parent}, where it has no effect; spell it {policy}, and indent it \
                 like {parent} itself"
            );
        }
        check_no_nested_policy(parent, &value[key])?;
    }
    Ok(())
}

/// Rejects the mistakes in `metadata` that would silently disable a setting.
fn check_metadata(kind: Kind, metadata: &Value, top_level_keys: &[&str]) -> anyhow::Result<()> {
    ensure!(
        metadata["annotations"].is_null() || metadata["annotations"].is_object(),
        "metadata.annotations must be a map, with a line `KEY: VALUE` for each and a space after the colon"
    );
    for key in keys_of(&metadata["annotations"]) {
        ensure!(
            !top_level_keys
                .iter()
                .any(|known| known.eq_ignore_ascii_case(key)),
            "{key} is under annotations; indent it like metadata"
        );
        ensure!(
            !(key.ends_with("is-default-class") || key.ends_with("is-default"))
                || kind.default_annotations().contains(&key),
            "unknown annotation {key:?}; did you mean {}?",
            kind.default_annotations()[0]
        );
    }
    let [default, beta_default] = DEFAULT_STORAGE_ANNOTATIONS;
    let annotations = [
        HOST_ID_ANNOTATION,
        default,
        beta_default,
        DEFAULT_SNAPSHOT_ANNOTATION,
    ];
    for key in keys_of(metadata).chain(keys_of(&metadata["labels"])) {
        ensure!(
            !top_level_keys.contains(&key),
            "{key} is under metadata; indent it like metadata itself"
        );
        ensure!(
            !annotations.contains(&key),
            "{key} belongs under metadata.annotations"
        );
        ensure!(
            !letters_of(key).ends_with("hostid"),
            "{key} has no effect there; put {HOST_ID_ANNOTATION} under metadata.annotations"
        );
    }
    for key in [default, beta_default, DEFAULT_SNAPSHOT_ANNOTATION] {
        let value = metadata["annotations"].get(key);
        ensure!(
            value.is_none_or(|value| value.is_boolean() || value == "true" || value == "false"),
            "{key} must be \"true\" or \"false\""
        );
    }
    if let Some(key) = keys_of(metadata).find(|key| closest_match(key, ["annotations"]).is_some()) {
        bail!("unknown key metadata.{key}; did you mean annotations?");
    }
    for key in keys_of(&metadata["annotations"]).filter(|key| !annotations.contains(key)) {
        if let Some(closest) = closest_match(key, annotations).or((key.starts_with("nodeplug")
            || letters_of(key).ends_with("hostid"))
        .then_some(HOST_ID_ANNOTATION))
        {
            bail!("unknown annotation {key:?}; did you mean {closest}?");
        }
    }
    Ok(())
}

fn parse_parameters(parameters: &Value) -> anyhow::Result<BTreeMap<String, String>> {
    ensure!(
        parameters.is_null() || parameters.is_object(),
        "parameters must be a map, with a line `KEY: VALUE` for each"
    );
    let mut parsed = BTreeMap::new();
    for key in keys_of(parameters) {
        // Some drivers have a parameter `mountOptions`, whose value is text.
        ensure!(
            key != "mountOptions" || parameters[key].is_string(),
            "{key} is under parameters; indent it like parameters itself"
        );
        ensure!(
            key != HOST_ID_ANNOTATION && !key.ends_with("/is-default-class"),
            "{key} belongs under metadata.annotations"
        );
        let value = text(&parameters[key], &format!("the parameter {key}"))?;
        parsed.insert(key.to_owned(), value.unwrap_or_default());
    }
    Ok(parsed)
}

/// Returns the text of a field, or `None` if it is absent. As in Kubernetes, a number or a boolean
/// is refused, because YAML may have changed it: `0755` becomes 493, and `no` becomes false.
fn text(value: &Value, what: &str) -> anyhow::Result<Option<String>> {
    match value {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text.clone())),
        _ => bail!("{what} must be text; put its value in quotes"),
    }
}
