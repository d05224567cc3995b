//! Tests `migration translate` under a memory limit of 1 GiB, with input at the size limits.

use std::process::Command;

use serde_json::json;

use crate::fixture::{CommandOutput, NODEPLUG, Root};

const MAX_LIST_BYTES: usize = 255 << 20;

fn translate_with_memory_limit(content: String) -> CommandOutput {
    let root = Root::new();
    let input = root.write("input", content);
    let script = r#"ulimit -v 1048576 && exec "$0" migration translate --to csi -o json <"$1""#;
    CommandOutput::run(Command::new("sh").args(["-c", script, NODEPLUG, &input]))
}

/// Returns an object that is cheap to parse per byte, so that a test can use the largest allowed
/// file.
fn object_with_long_string() -> String {
    let numbers = [r#"{"a":0}"#; 20].join(",");
    format!(
        r#"{{"kind":"A","text":"{}","spec":[{numbers}]}}"#,
        "x".repeat(8000)
    )
}

#[test]
fn a_typed_list_does_not_copy_a_long_api_version_into_each_item() {
    let (version, items) = ("v".repeat(200_000), ["{}"; 30_000].join(","));
    let list = format!(r#"{{"kind":"PodList","apiVersion":"{version}","items":[{items}]}}"#);

    translate_with_memory_limit(list).fails(1, "apiVersion is too long");
}

#[test]
fn the_largest_list_is_read() {
    let item = object_with_long_string() + ",";
    let count = MAX_LIST_BYTES / item.len();
    let list = format!(r#"{{"items":[{}null],"kind":"List"}}"#, item.repeat(count));

    translate_with_memory_limit(list)
        .succeeds()
        .warns(&format!("skipped {count} objects"));
}

/// If the list were parsed as a whole, it would exceed the memory limit.
#[test]
fn a_list_of_small_objects_is_read_one_item_at_a_time() {
    let item = format!(
        r#"{{"kind":"A","spec":[{}]}},"#,
        [r#"{"a":0}"#; 1000].join(",")
    );
    let list = format!(r#"{{"items":[{}null],"kind":"List"}}"#, item.repeat(3000));

    translate_with_memory_limit(list)
        .succeeds()
        .warns("skipped 3000 objects");
}

/// Together, the items exceed the size limit for one object, and the list's `kind` appears only
/// after them.
#[test]
fn a_typed_list_in_yaml_is_read_one_item_at_a_time() {
    let item = format!("- spec: [{}]\n", ["0"; 1000].join(","));
    let list = format!("items:\n{}kind: PodList\n", item.repeat(300));

    translate_with_memory_limit(list)
        .succeeds()
        .warns("skipped 300 objects");
}

#[test]
fn one_huge_object_is_refused() {
    let object = format!(
        r#"{{"kind":"A","spec":[{}0]}}"#,
        r#"{"a":0},"#.repeat(3_000_000)
    );
    translate_with_memory_limit(object).fails(1, "one object has over 250,000 values");
}

#[test]
fn a_long_string_is_not_copied_for_each_volume_or_selector_term() {
    let long = "a__".repeat(30_000);
    let volumes = vec![json!({"name": "v", "rbd": {}}); 30_000];
    let pod = json!({"kind": "Pod", "metadata": {"name": long}, "spec": {"volumes": volumes}});
    translate_with_memory_limit(json!({"kind": "Template", "objects": [pod]}).to_string())
        .succeeds()
        .warns("further volumes");

    let volumes = vec![json!({"azureFile": {"secretName": "s", "shareName": "f"}}); 10_000];
    let pod = json!({"kind": "Pod", "metadata": {"namespace": long}, "spec": {"volumes": volumes}});
    translate_with_memory_limit(pod.to_string()).fails(1, "metadata.namespace: it is longer than");

    let affinity = json!({"required": {"nodeSelectorTerms": vec![json!({}); 100_000]}});
    let spec = json!({"cinder": {"volumeID": "a"}, "nodeAffinity": affinity});
    translate_with_memory_limit(json!({"kind": "PersistentVolume", "spec": spec}).to_string())
        .fails(1, "more than 1000 terms");
}
