//! Tests how `migration translate` reads files and reports errors. The translation rules are tested
//! in `nodeplug-kube`.

use serde_json::{Value, json};

use crate::fixture::{CommandOutput, Root};

/// A volume whose translation loses `readOnly`.
const VOLUME: &str = r#"apiVersion: v1
kind: PersistentVolume
metadata: {name: disk}
spec:
  futureField: [kept, "yes", "010"]
  portworxVolume: {volumeID: px, readOnly: true}
"#;

const BAD_VOLUME: &str = "kind: PersistentVolume
metadata: {name: bad}
spec: {awsElasticBlockStore: {volumeID: 'aws://z/snap-1'}}
";

const CRON_JOB: &str = "kind: CronJob
spec: {jobTemplate: {spec: {template: {spec: {volumes: [{name: v, cinder: {volumeID: c}}]}}}}}
";

fn volume_as_json() -> Value {
    serde_saphyr::from_str(VOLUME).unwrap()
}

/// Writes `content` to a file named `input`, and translates it to CSI with JSON output.
fn translate(content: impl AsRef<[u8]>) -> CommandOutput {
    let root = Root::new();
    let input = root.write("input", content);
    root.run(&format!("migration translate --to csi -o json {input}"))
}

/// Asserts that `content` produces the same output as [`VOLUME`].
#[track_caller]
fn assert_same_output_as_volume(content: impl AsRef<[u8]>) {
    assert_eq!(
        translate(content).succeeds().json(),
        translate(VOLUME).succeeds().json()
    );
}

#[test]
fn the_source_is_replaced_and_unknown_fields_are_kept() {
    let expected = json!({
        "futureField": ["kept", "yes", "010"],
        "csi": {"driver": "pxd.portworx.com", "volumeHandle": "px"},
    });
    assert_eq!(translate(VOLUME).succeeds().json()["spec"], expected);
}

#[test]
fn a_lost_setting_causes_a_warning_that_names_the_object() {
    translate(VOLUME).warns("PersistentVolume disk: readOnly is dropped");
}

#[test]
fn yaml_and_json_output_contain_the_same_list() {
    let root = Root::new();
    let input = root.write("two", format!("{VOLUME}---\n{VOLUME}"));
    let command = format!("migration translate --to csi {input}");

    let yaml = root.run(&command).succeeds().stdout;
    let json = root.run(&format!("{command} -o json")).succeeds().json();

    assert_eq!(serde_saphyr::from_str::<Value>(&yaml).unwrap(), json);
}

#[test]
fn the_empty_documents_in_helms_output_are_skipped() {
    assert_same_output_as_volume(format!(
        "---\n# Source: empty.yaml\n---\n# Source: disk.yaml\n{VOLUME}---\n"
    ));
}

#[test]
fn a_directive_and_an_end_marker_are_read() {
    assert_same_output_as_volume(format!("%YAML 1.1\n---\n{VOLUME}...\n"));
}

#[test]
fn an_end_marker_may_have_a_comment() {
    let output = translate(format!("{VOLUME}... # the end\n{VOLUME}")).succeeds();

    assert_eq!(output.json()["items"].as_array().unwrap().len(), 2);
}

#[test]
fn an_item_truncated_by_a_wrong_indent_is_not_printed() {
    let list = "kind: List
items:
- apiVersion: v1
  kind: PersistentVolume
  metadata: {name: disk}
  spec:
    cinder: {volumeID: c}
 claimRef: {namespace: shop, name: data}
";

    let output = translate(list).fails(1, "line 8");

    assert!(!output.stdout.contains("disk"), "{}", output.stdout);
}

#[test]
fn a_syntax_error_in_a_large_typed_list_is_not_reported_as_too_large() {
    let item = format!("- {{spec: [{}]}}\n", "1,".repeat(1000));

    translate(format!("kind: PodList\nitems:\n{}- [", item.repeat(300))).fails(1, "line 303");
}

#[test]
fn json_is_read() {
    assert_same_output_as_volume(format!("{:#}", volume_as_json()));
}

#[test]
fn a_list_is_flattened() {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [volume_as_json()]});
    assert_same_output_as_volume(list.to_string());
}

#[test]
fn the_items_of_a_typed_list_get_its_type() {
    let volume = volume_as_json();
    let item = json!({"metadata": volume["metadata"], "spec": volume["spec"]});
    let list = json!({"apiVersion": "v1", "kind": "PersistentVolumeList", "items": [item]});
    assert_same_output_as_volume(list.to_string());
}

#[test]
fn a_typed_list_may_state_its_type_after_its_items() {
    let volume = volume_as_json();
    let item = json!({"metadata": volume["metadata"], "spec": volume["spec"]});
    assert_same_output_as_volume(format!(
        "items:\n- {item}\nkind: PersistentVolumeList\napiVersion: v1\n"
    ));
}

#[test]
fn arrays_and_nested_lists_are_flattened() {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [volume_as_json()]});
    assert_same_output_as_volume(json!([list, null]).to_string());
}

#[test]
fn an_object_that_is_not_a_list_keeps_its_items_field() {
    let translated = translate(format!("{VOLUME}items: [1, {{a: b}}]")).succeeds();
    assert_eq!(translated.json()["items"], json!([1, {"a": "b"}]));
}

#[test]
fn yaml_that_starts_like_json_is_read() {
    let json = volume_as_json().to_string();
    assert_same_output_as_volume(format!("{json}\n# The end.\n"));
    assert_same_output_as_volume(json.replace(r#""kind":"#, "kind: "));
}

#[test]
fn a_key_beside_a_merge_key_overrides_the_merged_one() {
    let translated =
        translate(format!("{VOLUME}x: &x {{a: 1, b: 1}}\nz: {{a: 2, <<: *x}}")).succeeds();
    assert_eq!(translated.json()["z"], json!({"a": 2, "b": 1}));
}

#[test]
fn a_file_from_windows_is_read_in_each_encoding() {
    let text = format!("\u{feff}{}", VOLUME.replace('\n', "\r\n"));
    let little_endian: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big_endian: Vec<_> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();

    assert_same_output_as_volume(text);
    assert_same_output_as_volume(little_endian);
    assert_same_output_as_volume(big_endian);
}

#[test]
fn the_last_duplicate_key_wins_as_with_kubectl() {
    let translated = translate(format!("{VOLUME}x: {{a: 1, a: 2}}"))
        .succeeds()
        .json();
    assert_eq!(translated["x"], json!({"a": 2}));
}

/// Translates five documents, of which only the first and the last can be translated.
fn translate_good_and_bad() -> CommandOutput {
    let documents = [VOLUME, BAD_VOLUME, "kind: Service\n", "a: b: c\n", CRON_JOB];
    translate(documents.join("---\n"))
}

#[test]
fn an_untranslatable_object_is_named_with_its_file_and_field() {
    let location = "input: PersistentVolume bad: spec.awsElasticBlockStore.volumeID";
    translate_good_and_bad().fails(1, location);
}

#[test]
fn objects_with_nothing_to_translate_are_counted() {
    translate_good_and_bad().fails(1, "skipped 1 object");
}

#[test]
fn a_syntax_error_reports_its_line_number_in_the_whole_file() {
    translate_good_and_bad().fails(1, "line 14");
}

#[test]
fn objects_after_bad_documents_are_translated() {
    let list = translate_good_and_bad().json();
    assert_eq!(
        list["items"][1]["metadata"]["name"],
        "cinder.csi.openstack.org-c"
    );
}

#[test]
fn a_bad_list_item_does_not_affect_the_other_items() {
    let list = json!({"kind": "List", "items": [{"metadata": {"name": "x"}}, volume_as_json()]});

    let output = translate(list.to_string()).fails(1, "x is not a Kubernetes object");

    assert_eq!(output.json()["kind"], "PersistentVolume");
}

#[test]
fn the_object_before_invalid_json_is_still_translated() {
    let output = translate(format!("{}\n{{\"kind\":}}", volume_as_json())).fails(1, "line 2");

    assert_eq!(output.json()["kind"], "PersistentVolume");
}

#[test]
fn a_hash_that_parses_as_a_huge_number_gets_a_hint_to_quote_it() {
    translate("sha: 12e03456").fails(1, "put it in quotes");
}

#[test]
fn a_missing_file_exits_with_status_2() {
    let output = Root::new().run("migration translate --to csi /no/such/file");
    output.fails(2, "/no/such/file");
}

#[test]
fn aliases_that_multiply_at_each_level_are_refused() {
    let mut yaml = String::from("a0: &a0 x\n");
    for level in 1..12 {
        let aliases = format!("*a{},", level - 1).repeat(9);
        yaml += &format!("a{level}: &a{level} [{aliases}]\n");
    }
    translate(yaml).fails(1, "aliases expand too far");
}

#[test]
fn many_aliases_of_a_long_string_are_refused() {
    let string = "x".repeat(100_000);
    let aliases = "*a,".repeat(10_000);
    translate(format!("a: &a {string}\nb: [{aliases}]")).fails(1, "aliases expand too far");
}

#[test]
fn deep_nesting_is_refused() {
    for depth in [101, 100_000] {
        translate("[".repeat(depth) + &"]".repeat(depth)).fails(1, "nested over 100");
        translate("- ".repeat(depth) + "a").fails(1, "nested over 100");
    }
}

#[test]
fn a_file_that_never_ends_is_refused() {
    let output = Root::new().run("migration translate --to csi /dev/zero");
    output.fails(1, "over 256 MiB");
}

#[test]
fn a_volume_of_a_removed_type_causes_a_warning() {
    let class = "kind: StorageClass\nmetadata: {name: ceph}\nprovisioner: kubernetes.io/rbd";
    translate(class)
        .succeeds()
        .warns("StorageClass ceph: it is not translated: kubernetes.io/rbd");

    let pod =
        "kind: Pod\nspec: {volumes: [{name: a, cinder: {volumeID: c}}, {name: b, glusterfs: {}}]}";
    let output = translate(pod)
        .succeeds()
        .warns("spec.volumes[1] is not translated: kubernetes.io/glusterfs");
    assert!(!output.stderr.contains("volumes[0]"), "{output:?}");
}

#[test]
fn a_volume_inside_another_object_causes_a_warning() {
    let template = json!({"kind": "Template", "objects": [volume_as_json()]});
    translate(template.to_string())
        .succeeds()
        .warns("PersistentVolume disk at objects[0].spec is not translated");

    let custom = "kind: Database\nspec: {storage: {volumes: [{name: v, cinder: {volumeID: c}}]}}";
    translate(custom)
        .succeeds()
        .warns("spec.storage.volumes[0] is not translated");
}

#[test]
fn a_field_that_is_merely_named_like_a_plugin_is_not_treated_as_a_volume() {
    let output = translate("kind: Config\nsettings: {rbd: {enabled: true}}").succeeds();
    assert!(!output.stderr.contains("warning"), "{output:?}");
}

#[test]
fn a_zone_with_a_space_is_kept_with_a_warning() {
    let class =
        "kind: StorageClass\nprovisioner: kubernetes.io/gce-pd\nparameters: {zones: 'a, b'}";

    let output = translate(class)
        .succeeds()
        .warns("the zone \" b\" contains whitespace");

    assert_eq!(
        output.json()["allowedTopologies"][0]["matchLabelExpressions"][0]["values"],
        json!(["a", " b"])
    );
}

#[test]
fn an_azure_id_is_matched_case_insensitively() {
    let root = Root::new();
    let handle = "/SUBSCRIPTIONS/0/resourcegroups/g/providers/microsoft.compute/disks/Disk-1";
    let csi = json!({"driver": "disk.csi.azure.com", "volumeHandle": handle});
    let input = root.write(
        "input",
        json!({"kind": "PersistentVolume", "spec": {"csi": csi}}).to_string(),
    );

    let output = root
        .run(&format!("migration translate --to in-tree -o json {input}"))
        .succeeds();

    assert_eq!(output.json()["spec"]["azureDisk"]["diskName"], "Disk-1");
}

#[test]
fn a_directory_is_read_file_by_file() {
    let root = Root::new();
    std::fs::create_dir_all(root.path("all/inner")).unwrap();
    root.write("all/a.yaml", VOLUME);
    root.write("all/inner/b.YML", CRON_JOB);
    root.write("all/notes.txt", "not: [a manifest");

    let output = root.run(&format!(
        "migration translate --to csi -o json {}",
        root.path("all").display()
    ));

    let output = output
        .succeeds()
        .warns("notes.txt; pass it as an argument to read it");
    assert_eq!(output.json()["items"].as_array().unwrap().len(), 2);
}

#[test]
fn a_file_that_is_not_utf_8_text_is_refused() {
    let gzip = b"\x1f\x8b\x08\x00".to_vec();
    let tar = [&[0; 257][..], b"ustar"].concat();
    let latin_1 = b"kind: Caf\xe9".to_vec();
    let utf_16_without_bom = VOLUME.encode_utf16().flat_map(u16::to_le_bytes).collect();

    for content in [gzip, tar, latin_1, utf_16_without_bom] {
        translate(content).fails(1, "save it as UTF-8, or unpack it");
    }
}

#[test]
fn output_that_cannot_be_applied_comes_with_a_note() {
    translate(CRON_JOB).warns("Converting a volume");
    translate(VOLUME).warns("cannot be applied");
    assert!(
        !translate("kind: Service")
            .stderr
            .contains("cannot be applied")
    );
}

#[test]
fn for_apply_fails_and_prints_nothing_if_the_volume_is_not_translated() {
    let root = Root::new();
    for source in ["csi: {driver: d}", "rbd: {image: a}"] {
        let input = root.write(
            "input",
            format!("kind: PersistentVolume\nspec: {{{source}}}"),
        );
        let output = root.run(&format!("migration translate --to csi --for-apply {input}"));
        assert_eq!(output.fails(1, "").stdout, "");
    }
}

#[test]
fn for_apply_removes_duplicate_zones() {
    let root = Root::new();
    let class = "kind: StorageClass\nmetadata: {name: a}\nprovisioner: kubernetes.io/azure-disk\nparameters: {zones: '0,1'}";
    let input = root.write("input", class);

    let output = root
        .run(&format!(
            "migration translate --to csi --for-apply -o json {input}"
        ))
        .succeeds();

    assert_eq!(
        output.json()["allowedTopologies"][0]["matchLabelExpressions"][0]["values"],
        json!([""])
    );
}

#[test]
fn for_apply_needs_a_valid_and_distinct_claim_for_each_inline_volume() {
    let root = Root::new();
    let input = root.write("input", CRON_JOB);
    let for_apply =
        |rest: &str| root.run(&format!("migration translate --to csi --for-apply {rest}"));

    for_apply(&input).fails(1, "add --claim v=CLAIM:SIZE");
    for_apply(&format!("--claim w=c:1Gi {input}")).fails(1, "is named w");
    for_apply(&format!("--claim v=c:1Gi {input} {input}")).fails(1, "one workload at a time");
    for_apply(&format!("--claim v=c:1Gi --claim w=c:1Gi {input}")).fails(1, "for two volumes");
    for_apply(&format!("--claim v=c:10 {input}")).fails(2, "its unit");
    for_apply(&format!("--claim v=C:1Gi {input}")).fails(2, "lower-case");
}
