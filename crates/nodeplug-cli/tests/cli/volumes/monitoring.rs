//! Tests of the log lines, the usage and the metrics of volumes.

use nodeplug_testkit::http_get;
use serde_json::json;

use super::engines::{node_with_engine_socket, node_with_engine_socket_and_flags};
use super::*;
use crate::fixture::metrics_address;

#[test]
fn each_change_and_each_failure_is_logged_once_with_its_caller() {
    let node = node_with_engine_socket();
    node.engine_call_ok("Mount", "a");
    node.engine_call_ok("Unmount", "a");
    node.engine_call("Remove", &json!({"Name": "data"}))
        .unwrap();
    node.engine_call("Mount", &json!({"Name": "absent", "ID": "a"}))
        .unwrap_err();

    node.host.wait_for_log("absent");

    let log = node.host.log();
    for event in [
        "created data",
        " mounted data",
        "unmounted data",
        "deleted data",
        "absent",
    ] {
        let lines = Vec::from_iter(log.lines().filter(|line| line.contains(event)));
        let caller = format!("pid {}", std::process::id());
        assert!(
            matches!(lines[..], [line] if line.contains(&caller)),
            "{event}: {log}"
        );
    }
}

#[test]
fn usage_and_health_reach_the_list_the_engine_and_the_metrics() {
    let node = node_with_engine_socket_and_flags("--metrics-address 127.0.0.1:0");
    node.engine_call_ok("Mount", "a");
    let used = node
        .run_volume_command("stats data -o json")
        .succeeds()
        .json()["bytes"]["used"]
        .take();
    assert!(used.is_u64());

    eventually("the usage is listed", || {
        node.list_entry()["usage"]["bytes"]["used"] == used
    });

    assert_eq!(node.list_entry()["health"], "healthy");
    let volume = node.engine_call("Get", &json!({"Name": "data"})).unwrap()["Volume"].take();
    assert_eq!(volume["Status"]["usedBytes"], used);
    humantime::parse_rfc3339(volume["CreatedAt"].as_str().unwrap()).unwrap();
    let (_, metrics) = http_get(&metrics_address(&node.host), "/metrics");
    for line in [
        format!("volume_used_bytes{{volume=\"data\"}} {used}"),
        "volume_healthy{volume=\"data\"} 1".into(),
    ] {
        assert!(metrics.contains(&line), "{metrics}");
    }
}

#[test]
fn a_hung_measurement_blocks_neither_get_nor_an_unmount() {
    let node = node_with_engine_socket();
    node.engine_call_ok("Mount", "a");
    node.hang_call("NodeGetVolumeStats");

    node.engine_call("Get", &json!({"Name": "data"})).unwrap();
    node.expect_call("NodeGetVolumeStats");
    node.run_volume_command("unmount data --owner container-engines")
        .succeeds();

    assert!(node.storage().is_idle());
}

#[test]
fn a_volume_whose_driver_does_not_answer_is_not_called_healthy() {
    let node = Node::with_volume();
    node.mount("a");
    eventually("the volume is healthy", || {
        node.list_entry()["health"] == "healthy"
    });

    node.hang_call("NodeGetVolumeStats");

    eventually("the health is unknown", || {
        node.list_entry()["health"] == "unknown"
    });
}
