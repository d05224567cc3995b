//! `nodeplug status`.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::{fs, thread};

use nodeplug_testkit::{Script, eventually};
use serde_json::json;

use crate::fixture::Root;

const REGISTERED: &str = r#""state":"registered""#;

#[test]
fn json_output_has_every_field_of_a_plugin() {
    let root = Root::new();
    let _host = root.start_host("--with-samples");

    let mut plugin = root.wait_for_state("csi.example.com", "registered");

    let since = plugin["since"].take();
    humantime::parse_rfc3339(since.as_str().unwrap()).unwrap();
    let expected = json!({
        "type": "CSIPlugin",
        "name": "csi.example.com",
        "versions": ["1.0.0"],
        "state": "registered",
        "active": true,
        "path": root.path("plugins_registry/sample-csi.sock"),
        "endpoint": root.path("plugins/sample-csi.sock"),
        "since": null,
        "error": null,
        "nodeId": "mock-node",
        "topology": {},
        "maxVolumes": null,
    });
    assert_eq!(plugin, expected);
}

#[test]
fn it_prints_yaml() {
    let root = Root::new();
    let _host = root.start_host("--with-samples");
    root.wait_for_state("csi.example.com", "registered");

    root.run("status -o yaml")
        .succeeds()
        .prints("name: csi.example.com");
}

#[test]
fn a_watch_shows_a_killed_plugin_as_unreachable() {
    let root = Root::new();
    let _host = root.start_host("");
    let watch = root.spawn("status --watch -o json");
    let mut mock = root.spawn("mock csi --name a");
    watch.wait_for_log(REGISTERED);

    mock.kill();

    watch.wait_for_log(r#""state":"unreachable""#);
}

#[test]
fn a_killed_plugin_that_starts_again_is_registered() {
    let root = Root::new();
    let _host = root.start_host("");
    let mut mock = root.spawn("mock csi --name a");
    root.wait_for_state("a", "registered");
    mock.kill();
    root.wait_for_state("a", "unreachable");

    let _restarted = root.spawn("mock csi --name a");

    root.wait_for_state("a", "registered");
}

#[test]
fn a_plugin_that_stops_cleanly_is_not_listed() {
    let root = Root::new();
    let _host = root.start_host("");
    let mut mock = root.spawn("mock csi --name a");
    root.wait_for_state("a", "registered");

    assert_eq!(mock.terminate(), Some(0));

    root.wait_for_no_plugins();
}

#[test]
fn a_plugin_that_failed_does_not_fail_the_command() {
    let root = Root::new();
    let _host = root.start_host("");
    let _mock = root.spawn("mock csi --name a_b");
    root.wait_for_state("a_b", "failed");

    root.run("status").succeeds();
}

#[test]
fn it_exits_with_2_if_no_host_is_running() {
    Root::new().run("status").fails(2, "no host is running");
}

#[test]
fn it_suggests_doctor_if_the_root_belongs_to_a_kubelet() {
    let root = Root::new();
    fs::create_dir(root.path("pod-resources")).unwrap();

    root.run("status").fails(2, "nodeplug doctor --root-dir");
}

#[test]
fn it_shows_the_node_info_of_a_csi_driver() {
    let root = Root::new();
    let _host = root.start_host("");
    let script = Script::csi("a")
        .node_id("i-123")
        .topology("zone", "b")
        .max_volumes(7);
    let _driver = root.serve("a", script);
    root.wait_for_state("a", "registered");

    root.run("status")
        .succeeds()
        .prints("a:\n  node ID:  i-123\n  topology: zone=b\n  limit:    7 volumes\n");
}

#[test]
fn it_fits_80_columns() {
    let root = Root::new();
    let _host = root.start_host("--with-samples");
    let name = "secrets-store.csi.storage.example.com";
    let _long = root.serve(&format!("{name}-reg.sock"), Script::csi(name));
    let _refused = root.serve("refused", Script::csi("a_b"));
    root.wait_for_state(name, "registered");
    root.wait_for_state("a_b", "failed");
    let longest_name = "n".repeat(63);
    let _longest = root.serve("longest", Script::csi(&longest_name));
    root.wait_for_state(&longest_name, "registered");

    let text = root.run("status").succeeds().prints(name).stdout;

    assert!(
        text.lines().all(|line| line.chars().count() <= 80),
        "{text}"
    );
}

#[test]
fn an_api_server_outage_is_reported_once_for_all_drivers() {
    let root = Root::new();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", server.local_addr().unwrap());
    // The server reads each request before it closes the connection. Otherwise the error would
    // depend on timing, and `status` would correctly show two different errors.
    thread::spawn(move || {
        for stream in server.incoming().flatten() {
            thread::spawn(move || {
                let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
                lines.any(|line| line.is_empty())
            });
        }
    });
    let kubeconfig = root.write_kubeconfig(json!({"server": url}), json!({}));
    let _host = root.start_host(&format!("--node-name a --kubeconfig {kubeconfig}"));
    let _drivers = ["a", "b"].map(|name| root.serve(name, Script::csi(name)));
    eventually("both drivers have an error", || {
        let plugins = root.plugins();
        plugins
            .iter()
            .filter(|plugin| plugin["error"].is_string())
            .count()
            == 2
    });

    let text = root.run("status").succeeds().stdout;

    assert_eq!(text.matches("the API server is not").count(), 1, "{text}");
}
