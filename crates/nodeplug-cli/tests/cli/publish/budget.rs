//! How many requests reach a real API server, by its own count.

use std::thread::sleep;
use std::time::{Duration, Instant};

use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::{Script, lab};
use nodeplug_wire::proto::device::{HEALTHY, UNHEALTHY};

use super::expect_registered;
use crate::fixture::Root;

/// Long enough for a burst not to count. A slow machine only makes a rate lower.
const WINDOW: Duration = Duration::from_secs(10);
const GPU: &str = "example.com/gpu";

/// The requests a second, while `disturb` is called a hundred times a second.
fn rate_under(mut disturb: impl FnMut(usize)) -> f64 {
    let started = Instant::now();
    let before = lab::requests();
    let mut round = 0;
    while started.elapsed() < WINDOW {
        disturb(round);
        round += 1;
        sleep(Duration::from_millis(10));
    }
    (lab::requests() - before) as f64 / started.elapsed().as_secs_f64()
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn two_hosts_with_one_node_name_are_told_of_their_fight_and_slow_down() {
    in_lab(&[], || {
        lab::create_node();
        let roots = [Root::new(), Root::new()];
        let flags = "--orphan-grace 0s --resync-period 100ms";
        let _hosts = roots.each_ref().map(|root| root.node_host(flags));
        let _drivers = [
            roots[0].serve("a", Script::csi("a")),
            roots[1].serve("b", Script::csi("b")),
        ];

        for root in &roots {
            root.expect_warning("another writer keeps undoing");
        }

        let rate = rate_under(|_| {});
        assert!(rate <= 5.0, "{rate}");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_device_whose_health_flaps_makes_at_most_five_requests_a_second() {
    in_lab(&[], || {
        lab::create_node();
        let root = Root::new();
        let _host = root.node_host("");
        let plugin = root.serve("gpu", Script::device(GPU).devices(2));
        lab::expect_allocatable(GPU, "2");

        let rate = rate_under(|round| {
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
fn a_resync_period_of_zero_makes_at_most_five_requests_a_second() {
    in_lab(&[], || {
        lab::create_node();
        let root = Root::new();
        let _host = root.node_host("--resync-period 0s");
        let driver = root.serve("a", Script::csi("a"));
        expect_registered(&driver);

        let rate = rate_under(|_| {});

        assert!(0.0 < rate && rate <= 5.0, "{rate}");
    });
}
