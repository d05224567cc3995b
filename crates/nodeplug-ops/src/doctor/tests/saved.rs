//! Tests of the file's format.

use super::*;

#[test]
fn a_file_that_is_not_saved_facts_is_refused_with_the_reason() {
    let file = Cluster::healthy()
        .to_file(&json!("allNamespaces"))
        .to_string();
    for (text, reason) in [
        (&file[..file.len() / 2], "not a complete file"),
        (r#"{"kind": "List"}"#, "not a file from"),
        (
            &file.replace(r#"Facts":1"#, r#"Facts":2"#),
            "upgrade nodeplug",
        ),
    ] {
        let error = examine_text(text).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn a_resource_that_the_file_lacks_is_skipped_and_not_taken_for_empty() {
    let mut file =
        Cluster::healthy().to_file(&json!({"pod": {"namespace": "shop", "name": "web"}}));
    file["objects"]
        .as_object_mut()
        .unwrap()
        .remove("persistentvolumes");

    let report = examine_text(&file.to_string()).unwrap();

    assert!(
        report.findings.is_empty() && report.is_inconclusive(),
        "{report:#?}"
    );
}

#[test]
fn a_file_of_version_1_still_gives_its_finding() {
    let report = examine_text(include_str!("saved-facts-v1.json")).unwrap();

    assert_only_error(&report, "pod-stuck", &["subPath", "Is a directory"]);
    assert!(!report.is_inconclusive(), "{report:#?}");
}
