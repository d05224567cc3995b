//! Finds misspelled fields in the in-tree volume sources of a manifest. Translation ignores such
//! fields, so a volume with `readonly: true` instead of `readOnly: true` would become writable.

use serde_json::Value;

/// The fields of each volume source, except for `readOnly`, which all sources have.
const KNOWN_FIELDS: [(&str, &[&str]); 7] = [
    ("awsElasticBlockStore", &["volumeID", "fsType", "partition"]),
    (
        "azureDisk",
        &["diskName", "diskURI", "cachingMode", "fsType", "kind"],
    ),
    ("azureFile", &["secretName", "secretNamespace", "shareName"]),
    ("cinder", &["volumeID", "fsType", "secretRef"]),
    ("gcePersistentDisk", &["pdName", "fsType", "partition"]),
    ("portworxVolume", &["volumeID", "fsType"]),
    (
        "vsphereVolume",
        &[
            "volumePath",
            "fsType",
            "storagePolicyName",
            "storagePolicyID",
        ],
    ),
];

/// Returns the first unknown field of a volume source at any depth of `spec`, as `SOURCE.FIELD`.
pub(super) fn first_unknown(spec: &Value) -> Option<String> {
    if let Value::Array(items) = spec {
        return items.iter().find_map(first_unknown);
    }
    spec.as_object()?.iter().find_map(|(key, value)| {
        let Some((_, known)) = KNOWN_FIELDS.iter().find(|(source, _)| source == key) else {
            return first_unknown(value);
        };
        let is_unknown = |field: &&String| *field != "readOnly" && !known.contains(&field.as_str());
        let field = value.as_object()?.keys().find(is_unknown)?;
        Some(format!("{key}.{field}"))
    })
}
