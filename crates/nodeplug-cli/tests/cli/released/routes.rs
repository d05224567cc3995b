//! The released HTTP routes and metrics.

use nodeplug_testkit::{Script, eventually, http_get};

use crate::fixture::{Root, metrics_address};
use crate::registrar::spawn_registrar;

#[test]
fn the_host_serves_its_released_probes() {
    let root = Root::new();
    let host = root.start_host("--metrics-address 127.0.0.1:0");
    let address = metrics_address(&host);
    for route in ["/healthz", "/readyz"] {
        assert_eq!(http_get(&address, route).0, 200, "{route}");
    }
}

#[test]
fn the_host_serves_its_released_metrics() {
    let root = Root::new();
    let host = root.start_host("--metrics-address 127.0.0.1:0");
    let (_, metrics) = http_get(&metrics_address(&host), "/metrics");
    for series in [
        r#"nodeplug_plugins{type="CSIPlugin",state="registered"}"#,
        "nodeplug_registrations_total",
        "nodeplug_deregistrations_total",
        "nodeplug_failures_total",
        "nodeplug_scans_total",
        "nodeplug_watches",
        "nodeplug_tasks",
        "nodeplug_warnings",
    ] {
        assert!(metrics.contains(&format!("\n{series} ")), "{series}");
    }
}

#[test]
fn the_registrar_serves_its_released_probes() {
    let root = Root::new();
    let _host = root.start_host("");
    let _driver = root.serve("../csi.sock", Script::csi("a"));
    let registrar = spawn_registrar(&root);
    let address = metrics_address(&registrar);
    for route in ["/healthz", "/healthz/driver", "/readyz"] {
        eventually(&format!("{route} passes"), || {
            http_get(&address, route).0 == 200
        });
    }
}
