//! `translation.jsonl` has generated manifests, each with the answer of csi-translation-lib v0.36.1.
#![allow(clippy::unwrap_used, reason = "tests")]

use nodeplug_kube::migration::{
    InTreePlugin, manifest_to_csi, manifest_to_in_tree, repair_volume_handle,
};
use serde_json::{Value, json};

fn vectors() -> Vec<Value> {
    include_str!("translation.jsonl")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// An absent field equals its zero value, except inside the maps that users fill.
fn normal(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(normal).collect(),
        Value::Object(fields) => {
            let is_map = |key: &str| {
                ["volumeAttributes", "parameters", "labels", "annotations"].contains(&key)
            };
            let fields = fields.iter().map(|(key, value)| {
                (
                    key.clone(),
                    if is_map(key) {
                        value.clone()
                    } else {
                        normal(value)
                    },
                )
            });
            fields
                .filter(|(_, value)| {
                    ![json!(null), json!(""), json!(false), json!([]), json!({})].contains(value)
                })
                .collect()
        }
        other => other.clone(),
    }
}

#[test]
fn every_vector_agrees_with_upstream() {
    assert_eq!(vectors().len(), 196);
    for vector in vectors() {
        let input = &vector["input"];
        let result = if vector["to"] == "csi" {
            manifest_to_csi(input).pop()
        } else {
            manifest_to_in_tree(input)
        };
        let output = result
            .unwrap()
            .ok()
            .map(|translated| normal(&translated.into_object()));
        assert_eq!(output, vector.get("output").map(normal), "{input}");
    }
}

fn pointers(value: &Value, path: String, found: &mut Vec<String>) {
    let children: Vec<_> = match value {
        Value::Object(fields) => fields
            .iter()
            .map(|(key, child)| (key.replace('/', "~1"), child))
            .collect(),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .map(|(index, child)| (index.to_string(), child))
            .collect(),
        _ => Vec::new(),
    };
    children
        .into_iter()
        .for_each(|(key, child)| pointers(child, format!("{path}/{key}"), found));
    found.push(path);
}

#[test]
fn a_wrong_value_anywhere_gives_a_result_or_names_a_field() {
    for vector in vectors() {
        let mut places = Vec::new();
        pointers(&vector["input"], String::new(), &mut places);
        for place in places {
            for wrong in [json!(null), json!(7), json!("é-é-é"), json!([1]), json!({})] {
                let mut input = vector["input"].clone();
                *input.pointer_mut(&place).unwrap() = wrong;
                for error in manifest_to_csi(&input)
                    .into_iter()
                    .chain(manifest_to_in_tree(&input))
                    .filter_map(Result::err)
                {
                    assert!(!error.field().is_empty(), "{input}");
                }
            }
        }
    }
}

#[test]
fn an_inline_vsphere_policy_follows_the_rule_for_a_pv() {
    let pod = json!({"kind": "Pod", "spec": {"volumes": [{"name": "v", "vsphereVolume": {"volumePath": "p", "storagePolicyName": "gold"}}]}});
    let volume = manifest_to_csi(&pod).remove(0).unwrap().into_object();
    assert_eq!(
        volume["spec"]["csi"]["volumeAttributes"],
        json!({"storagepolicyname": "gold"})
    );
}

#[test]
fn a_gce_handle_is_repaired_from_the_node() {
    let repair = |handle| {
        repair_volume_handle(
            InTreePlugin::GcePd,
            handle,
            "projects/p/zones/us-east1-b/instances/n",
        )
    };
    assert_eq!(
        repair("projects/UNSPECIFIED/zones/UNSPECIFIED/disks/d").unwrap(),
        "projects/p/zones/us-east1-b/disks/d"
    );
    assert_eq!(
        repair("projects/UNSPECIFIED/regions/UNSPECIFIED/disks/d").unwrap(),
        "projects/p/regions/us-east1/disks/d"
    );
    assert_eq!(
        repair("projects/UNSPECIFIED/zones/z/disks/d").unwrap(),
        "projects/p/zones/z/disks/d"
    );
    assert_eq!(
        repair("projects/q/zones/UNSPECIFIED/disks/d").unwrap(),
        "projects/q/zones/UNSPECIFIED/disks/d"
    );
    assert!(repair("projects/UNSPECIFIED/planets/z/disks/d").is_err() && repair("d").is_err());
    assert_eq!(
        repair_volume_handle(InTreePlugin::AwsEbs, "d", "").unwrap(),
        "d"
    );
}
