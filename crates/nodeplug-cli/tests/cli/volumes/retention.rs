//! Tests of the reclaim policy `Retain`.

use serde_json::json;

use super::classes::{CLASS, node_with_classes};
use super::*;

fn engine_create(node: &Node, options: &Value) -> Result<Value, String> {
    node.engine_call("Create", &json!({"Name": "data", "Opts": options}))
}

fn engine_remove(node: &Node) {
    node.engine_call("Remove", &json!({"Name": "data"}))
        .unwrap();
}

/// Returns a node whose engine has created and removed `data`, with an empty call log.
fn node_with_retained_volume() -> Node {
    let node = node_with_classes(&format!("{CLASS}reclaimPolicy: Retain\n"));
    engine_create(&node, &json!({"class": "nas", "size": "1g"})).unwrap();
    engine_remove(&node);
    assert_eq!(node.take_calls(), [CREATE]);
    node
}

#[test]
fn a_retained_volume_is_hidden_from_the_engine_and_survives_a_restart() {
    let mut node = node_with_retained_volume();

    node.restart_host();

    assert_eq!(node.list_entry()["state"], "retained");
    node.engine_call("Get", &json!({"Name": "data"}))
        .unwrap_err();
}

#[test]
fn recreating_a_retained_volume_with_a_larger_size_expands_the_same_volume() {
    let node = node_with_retained_volume();
    let handle = node.inspect("data")["handle"].take();

    engine_create(&node, &json!({"class": "nas", "size": "2g"})).unwrap();

    assert_eq!(node.take_calls(), ["ControllerExpandVolume"]);
    let volume = node.inspect("data");
    assert_eq!(
        (&volume["handle"], &volume["capacity"]),
        (&handle, &json!(2_u64 << 30))
    );
}

#[test]
fn recreating_a_retained_volume_with_other_options_never_lowers_its_policy() {
    let node = node_with_retained_volume();

    engine_create(&node, &json!({"driver": DRIVER})).unwrap();
    engine_remove(&node);

    assert_eq!(node.take_calls(), [""; 0]);
}

#[test]
fn a_change_that_the_retained_data_cannot_follow_is_refused() {
    let node = node_with_retained_volume();

    let error = engine_create(&node, &json!({"class": "nas", "fs-type": "xfs"})).unwrap_err();

    assert!(error.contains("--delete-data"), "{error}");
    assert_eq!(node.list_entry()["state"], "retained");
}

#[test]
fn retained_data_is_deleted_only_on_request() {
    let node = node_with_retained_volume();

    node.run_volume_command("remove data");
    assert_eq!(node.take_calls(), [""; 0]);

    node.run_volume_command("remove data --delete-data")
        .succeeds();
    assert_eq!(node.take_calls(), [DELETE]);
}

#[test]
fn update_protects_an_existing_volume() {
    let node = Node::with_volume();

    node.run_volume_command("update data --reclaim-policy Retain")
        .succeeds();
    node.run_volume_command("remove data").succeeds();

    assert_eq!(node.take_calls(), [""; 0]);
}

#[test]
fn a_restore_into_a_retained_volume_is_refused_instead_of_returning_the_old_data() {
    let node = Node::with_volume();
    node.root
        .run("snapshot create monday --volume data")
        .succeeds();
    let restore = "create copy --from-snapshot monday --reclaim-policy Retain";
    node.run_volume_command(restore).succeeds();
    node.run_volume_command("remove copy").succeeds();

    node.run_volume_command(restore)
        .fails(1, "nothing would be copied");

    node.run_volume_command("create copy")
        .succeeds()
        .prints("reused the retained data");
}

#[test]
fn a_retained_volume_does_not_move_to_a_class_for_another_server() {
    let node = node_with_retained_volume();
    node.root.write(
        "classes/other.yaml",
        CLASS.replace("nas", "other") + "parameters: {server: b}\n",
    );

    let error = engine_create(&node, &json!({"class": "other"})).unwrap_err();

    assert!(error.contains("its class cannot change"), "{error}");
}

#[test]
fn a_retained_volume_without_a_size_is_expanded_and_the_request_can_be_repeated() {
    let node = Node::new();
    node.create("data", "--reclaim-policy Retain");
    node.run_volume_command("remove data").succeeds();

    node.create("data", "--size 1Gi");
    node.create("data", "--size 1Gi");

    assert_eq!(node.take_calls(), [CREATE, "ControllerExpandVolume"]);
}

#[test]
fn an_engine_may_retain_a_volume_that_the_cli_created() {
    let node = node_with_classes(CLASS);
    node.create("data", "--reclaim-policy Retain");

    engine_remove(&node);

    assert_eq!(node.list_entry()["state"], "retained");
}

#[test]
fn an_engine_recreates_a_restored_volume_only_if_another_option_has_changed() {
    let node = node_with_classes(&format!("{CLASS}reclaimPolicy: Retain\n"));
    node.create("source", "--size 1Gi");
    let options = |size: &str| json!({"class": "nas", "from-volume": "source", "size": size});
    engine_create(&node, &options("1g")).unwrap();
    engine_remove(&node);
    node.take_calls();

    let error = engine_create(&node, &options("1g")).unwrap_err();
    assert!(error.contains("nothing would be copied"), "{error}");

    engine_create(&node, &options("2g")).unwrap();
    assert_eq!(node.take_calls(), ["ControllerExpandVolume"]);
}

#[test]
fn an_engines_repeated_restore_is_refused_even_if_the_class_has_changed() {
    let class = format!("{CLASS}reclaimPolicy: Retain\n");
    let node = node_with_classes(&class);
    node.create("source", "--size 1Gi");
    let options = json!({"class": "nas", "from-volume": "source"});
    engine_create(&node, &options).unwrap();
    engine_remove(&node);
    node.root
        .write("classes/nas.yaml", class + "parameters: {tier: fast}\n");

    let error = engine_create(&node, &options).unwrap_err();

    assert!(error.contains("nothing would be copied"), "{error}");
}

#[test]
fn an_engine_recreates_a_restored_volume_with_the_size_that_it_was_expanded_to() {
    let node = node_with_classes(&format!("{CLASS}reclaimPolicy: Retain\n"));
    node.create("source", "--size 1Gi");
    let options = |size: &str| json!({"class": "nas", "from-volume": "source", "size": size});
    engine_create(&node, &options("1g")).unwrap();
    node.run_volume_command("expand data --size 2Gi").succeeds();
    engine_remove(&node);
    node.take_calls();

    engine_create(&node, &options("2g")).unwrap();

    assert_eq!(node.take_calls(), [""; 0]);
}

#[test]
fn a_reclaim_policy_that_is_given_as_a_parameter_is_refused() {
    Node::new()
        .run_volume_command("create data --parameter reclaimPolicy=Retain")
        .fails(1, "set the volume's reclaim policy");
}
