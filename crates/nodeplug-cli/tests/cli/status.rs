//! `nodeplug status`.

use serde_json::json;

use crate::fixture::Root;

const REGISTERED: &str = r#""state":"registered""#;

#[test]
fn json_has_all_that_is_known_of_a_plugin() {
    let root = Root::new();
    let _host = root.host("--with-samples");

    let mut plugin = root.expect("csi.example.com", "registered");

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
    });
    assert_eq!(plugin, expected);
}

#[test]
fn it_prints_yaml() {
    let root = Root::new();
    let _host = root.host("--with-samples");
    root.expect("csi.example.com", "registered");

    root.run("status -o yaml")
        .ok()
        .prints("name: csi.example.com");
}

#[test]
fn a_watch_shows_a_killed_plugin_as_unreachable() {
    let root = Root::new();
    let _host = root.host("");
    let watch = root.spawn("status --watch -o json");
    let mut mock = root.spawn("mock csi --name a");
    watch.wait_for_log(REGISTERED);

    mock.kill();

    watch.wait_for_log(r#""state":"unreachable""#);
}

#[test]
fn a_killed_plugin_that_starts_again_is_registered() {
    let root = Root::new();
    let _host = root.host("");
    let mut mock = root.spawn("mock csi --name a");
    root.expect("a", "registered");
    mock.kill();
    root.expect("a", "unreachable");

    let _restarted = root.spawn("mock csi --name a");

    root.expect("a", "registered");
}

#[test]
fn a_plugin_that_stops_cleanly_is_not_listed() {
    let root = Root::new();
    let _host = root.host("");
    let mut mock = root.spawn("mock csi --name a");
    root.expect("a", "registered");

    assert_eq!(mock.terminate(), Some(0));

    root.expect_no_plugins();
}

#[test]
fn a_plugin_that_failed_does_not_fail_the_command() {
    let root = Root::new();
    let _host = root.host("");
    let _mock = root.spawn("mock csi --name a_b");
    root.expect("a_b", "failed");

    root.run("status").ok();
}

#[test]
fn with_no_host_it_could_not_look() {
    Root::new().run("status").fails(2, "no host is running");
}
