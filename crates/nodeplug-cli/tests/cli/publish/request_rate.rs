//! Tests of the request rate, as counted by a real API server.

use std::thread::sleep;
use std::time::{Duration, Instant};

use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::{Script, lab};
use nodeplug_wire::proto::device::{HEALTHY, UNHEALTHY};

use super::expect_registered;
use crate::fixture::Root;

/// How long the rate is measured. It is long enough to average out the initial burst of requests. A
/// slow machine can only lower the rate.
const WINDOW: Duration = Duration::from_secs(10);
const GPU: &str = "example.com/gpu";

/// Calls `disturb` 100 times per second, and returns the number of requests per second.
fn request_rate_under(mut disturb: impl FnMut(usize)) -> f64 {
    let started = Instant::now();
    let before = lab::request_count();
    let mut round = 0;
    while started.elapsed() < WINDOW {
        disturb(round);
        round += 1;
        sleep(Duration::from_millis(10));
    }
    (lab::request_count() - before) as f64 / started.elapsed().as_secs_f64()
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn two_hosts_with_the_same_node_name_warn_and_slow_down() {
    in_lab(&[], || {
        lab::create_node();
        let roots = [Root::new(), Root::new()];
        let flags = "--orphan-grace 0s --resync-period 100ms";
        let _hosts = roots.each_ref().map(|root| root.start_host_as_node(flags));
        let _drivers = [
            roots[0].serve("a", Script::csi("a")),
            roots[1].serve("b", Script::csi("b")),
        ];

        for root in &roots {
            root.wait_for_warning("another writer keeps undoing");
        }

        let rate = request_rate_under(|_| {});
        assert!(rate <= 5.0, "{rate}");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_device_whose_health_flaps_causes_at_most_five_requests_a_second() {
    in_lab(&[], || {
        lab::create_node();
        let root = Root::new();
        let _host = root.start_host_as_node("");
        let plugin = root.serve("gpu", Script::device(GPU).devices(2));
        lab::expect_allocatable(GPU, "2");

        let rate = request_rate_under(|round| {
            let health = [UNHEALTHY, HEALTHY][round % 2];
            plugin.edit(|script| script.devices[0].health = health.into());
        });

        assert!(0.0 < rate && rate <= 5.0, "{rate}");
        plugin.edit(|script| script.devices.clear());
        lab::expect_allocatable(GPU, "0");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_resync_period_of_zero_causes_at_most_five_requests_a_second() {
    in_lab(&[], || {
        lab::create_node();
        let root = Root::new();
        let _host = root.start_host_as_node("--resync-period 0s");
        let driver = root.serve("a", Script::csi("a"));
        expect_registered(&driver);

        let rate = request_rate_under(|_| {});

        assert!(0.0 < rate && rate <= 5.0, "{rate}");
    });
}
