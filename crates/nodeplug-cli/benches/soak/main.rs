//! The soak test, which `scripts/soak` runs inside the lab.
//!
//! Plugins arrive, hang, die and leave at random, while the host and the API server are restarted.
//! It panics if the host ends up wrong, or has grown.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a test")]

mod host;
mod plugins;

use std::time::Duration;

use clap::Parser;
use nodeplug_testkit::{lab, within};

use host::{Host, Usage};
use plugins::Plugins;

/// Long enough for a call that hangs to time out, and for the back-off after it.
const SETTLE_DEADLINE: Duration = Duration::from_secs(120);

#[derive(Parser)]
struct Args {
    /// How many random events there are in all
    events: usize,
    /// The same seed gives the same events
    seed: u64,
}

fn main() {
    let Args { events, seed } = Args::parse();
    // The plugins are served on the runtime's threads, while this one blocks.
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _inside = runtime.enter();

    lab::create_node();
    let mut plugins = Plugins::new(host::registry(), seed);
    let mut host = Host::start();
    let tenth = events / 10;

    // The first half restarts the host twice, once while the API server is down.
    plugins.churn(tenth);
    host.restart();
    plugins.churn(tenth);
    lab::control("stop-apiserver");
    plugins.churn(tenth);
    host.restart();
    lab::control("start-apiserver");
    plugins.churn(2 * tenth);
    let early = check(&host, &mut plugins, events / 2);

    // In the second half one host lives long enough to show a leak.
    plugins.churn(tenth);
    lab::control("stop-apiserver");
    plugins.churn(tenth);
    lab::control("start-apiserver");
    plugins.churn(3 * tenth);
    let late = check(&host, &mut plugins, events);

    assert!(!has_grown(&early, &late), "it has grown");
}

/// Checks that the host has followed the plugins, and gives what it uses once they are all gone.
fn check(host: &Host, plugins: &mut Plugins, events_so_far: usize) -> Usage {
    plugins.heal();
    wait_until_followed(host, plugins);
    plugins.remove_all();
    wait_until_followed(host, plugins);

    let usage = host.usage_at_rest();
    let registrations = host.metric("nodeplug_registrations_total");
    assert_eq!(registrations, host.metric("nodeplug_deregistrations_total"));
    println!(
        "after {events_so_far} events: equal to the disk; {:.1} MiB of heap, {} descriptors, \
         {} tasks; {registrations} registrations by this host",
        usage.heap, usage.descriptors, usage.tasks
    );
    usage
}

fn wait_until_followed(host: &Host, plugins: &Plugins) {
    let paths = plugins.paths();
    let drivers = plugins.csi_drivers();
    let what = "the registry and the CSINode equal the disk";
    within(SETTLE_DEADLINE, what, || {
        host.has_registered_just(&paths) && lab::csi_drivers() == drivers
    });
}

/// The slack is for the allocator, and for connections to the API server.
fn has_grown(early: &Usage, late: &Usage) -> bool {
    late.heap >= early.heap * 1.25 + 2.0
        || late.descriptors > early.descriptors + 8
        || late.tasks > early.tasks + 8
}
