//! Compares nodeplug's translation between in-tree and CSI volumes with Kubernetes' own.
//!
//! `translation.jsonl` contains test vectors. Each is a generated manifest with the output of
//! csi-translation-lib v0.36.1. A vector has no `output` if that library rejects its manifest.
#![allow(clippy::unwrap_used, reason = "tests")]

use nodeplug_kube::migration::{
    InTreePlugin, TranslateError, manifest_to_csi, manifest_to_in_tree, repair_volume_handle,
};
use serde_json::{Map, Value, json};

/// The maps that users fill in. In these maps, an empty value is not the same as a missing one.
const USER_DEFINED_MAPS: [&str; 4] = ["volumeAttributes", "parameters", "labels", "annotations"];

fn load_vectors() -> Vec<Value> {
    include_str!("translation.jsonl")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// Removes each field that has its zero value, since Go does not distinguish a zero value from a
/// missing field.
fn normalize(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(normalize).collect(),
        Value::Object(fields) => Value::Object(normalize_fields(fields)),
        other => other.clone(),
    }
}

fn normalize_fields(fields: &Map<String, Value>) -> Map<String, Value> {
    let zero_values = [json!(null), json!(""), json!(false), json!([]), json!({})];
    let mut kept = Map::new();
    for (key, value) in fields {
        let value = if USER_DEFINED_MAPS.contains(&key.as_str()) {
            value.clone()
        } else {
            normalize(value)
        };
        if !zero_values.contains(&value) {
            kept.insert(key.clone(), value);
        }
    }
    kept
}

#[test]
fn every_vector_agrees_with_upstream() {
    let vectors = load_vectors();
    assert_eq!(vectors.len(), 196);
    for vector in vectors {
        let input = &vector["input"];
        let result = if vector["to"] == "csi" {
            manifest_to_csi(input).pop().unwrap()
        } else {
            manifest_to_in_tree(input).unwrap()
        };
        let output = match result {
            Ok(translated) => Some(normalize(&translated.into_object())),
            Err(_) => None,
        };
        assert_eq!(output, vector.get("output").map(normalize), "{input}");
    }
}

/// Returns `pointer`, which is the JSON pointer of `value`, and the pointers of everything inside
/// `value`.
fn json_pointers(value: &Value, pointer: &str) -> Vec<String> {
    let mut found = vec![pointer.to_owned()];
    match value {
        Value::Object(fields) => {
            for (key, field) in fields {
                let key = key.replace('/', "~1");
                found.extend(json_pointers(field, &format!("{pointer}/{key}")));
            }
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                found.extend(json_pointers(item, &format!("{pointer}/{index}")));
            }
        }
        _ => {}
    }
    found
}

/// Translates in both directions, and asserts that any error names a field.
fn assert_errors_name_a_field(input: &Value) {
    let mut results = manifest_to_csi(input);
    if let Some(result) = manifest_to_in_tree(input) {
        results.push(result);
    }
    for error in results.into_iter().filter_map(Result::err) {
        assert!(!error.field().is_empty(), "{input}");
    }
}

#[test]
fn a_wrong_value_anywhere_is_translated_or_causes_an_error_that_names_a_field() {
    for vector in load_vectors() {
        for pointer in json_pointers(&vector["input"], "") {
            for wrong_value in [json!(null), json!(7), json!("é-é-é"), json!([1]), json!({})] {
                let mut input = vector["input"].clone();
                *input.pointer_mut(&pointer).unwrap() = wrong_value;
                assert_errors_name_a_field(&input);
            }
        }
    }
}

#[test]
fn an_inline_vsphere_storage_policy_is_translated_as_for_a_pv() {
    let source = json!({"volumePath": "p", "storagePolicyName": "gold"});
    let pod = json!({"kind": "Pod", "spec": {"volumes": [{"name": "v", "vsphereVolume": source}]}});
    let volume = manifest_to_csi(&pod).remove(0).unwrap().into_object();
    assert_eq!(
        volume["spec"]["csi"]["volumeAttributes"],
        json!({"storagepolicyname": "gold"})
    );
}

fn repair_gce(handle: &str) -> Result<String, TranslateError> {
    let node_id = "projects/p/zones/us-east1-b/instances/n";
    repair_volume_handle(InTreePlugin::GcePd, handle, node_id)
}

#[test]
fn a_gce_handle_gets_the_project_and_the_zone_of_the_node() {
    let repaired = repair_gce("projects/UNSPECIFIED/zones/UNSPECIFIED/disks/d");
    assert_eq!(repaired.unwrap(), "projects/p/zones/us-east1-b/disks/d");
}

#[test]
fn a_regional_gce_handle_gets_the_region_of_the_node() {
    let repaired = repair_gce("projects/UNSPECIFIED/regions/UNSPECIFIED/disks/d");
    assert_eq!(repaired.unwrap(), "projects/p/regions/us-east1/disks/d");
}

#[test]
fn a_gce_handle_keeps_its_existing_zone() {
    let repaired = repair_gce("projects/UNSPECIFIED/zones/z/disks/d");
    assert_eq!(repaired.unwrap(), "projects/p/zones/z/disks/d");
}

#[test]
fn a_gce_handle_that_has_a_project_is_not_repaired() {
    let handle = "projects/q/zones/UNSPECIFIED/disks/d";
    assert_eq!(repair_gce(handle).unwrap(), handle);
}

#[test]
fn a_malformed_gce_handle_is_rejected() {
    assert!(repair_gce("projects/UNSPECIFIED/planets/z/disks/d").is_err());
    assert!(repair_gce("d").is_err());
}

#[test]
fn the_handle_of_another_plugin_is_not_repaired() {
    let repaired = repair_volume_handle(InTreePlugin::AwsEbs, "d", "");
    assert_eq!(repaired.unwrap(), "d");
}
