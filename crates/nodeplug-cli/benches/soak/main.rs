//! The soak test, which `scripts/soak` runs inside the lab (an isolated test cluster).
//!
//! Plugins start, hang, crash and exit at random, while simulated users mount and unmount volumes,
//! and allocate and release devices. Meanwhile the host, the users' drivers and the API server are
//! killed. Disks fail or fill up, a mount hangs, a volume record is restored from a backup, and a
//! driver changes its node ID and capabilities. The test panics if the host ends in a wrong state,
//! or if its resource usage has grown.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a test")]

mod drivers;
mod faults;
mod host;
mod plugins;
mod user;
mod users;

use std::time::Duration;

use clap::Parser;
use nodeplug_testkit::{disks, eventually_within, lab};

use drivers::Drivers;
use host::{Host, Usage};
use plugins::Plugins;
use users::Users;

/// Long enough for a call that hangs to time out, and for the back-off after it.
const SETTLE_DEADLINE: Duration = Duration::from_secs(120);
/// The pauses between events are about as long as a handshake, so that some events interrupt one.
const MAX_PAUSE_MICROS: u64 = 1500;

// On average, one event in this many is of the given kind. All other events are plugin events.
const EVENTS_PER_REQUEST: u32 = 25;
const EVENTS_PER_DRIVER_KILL: u32 = 2000;
const EVENTS_PER_HOST_KILL: u32 = 5000;

#[derive(Parser)]
struct Args {
    /// The total number of random events
    events: usize,
    /// The random seed; the same seed produces the same events
    seed: u64,
}

struct Soak {
    rng: fastrand::Rng,
    host: Host,
    plugins: Plugins,
    drivers: Drivers,
    users: Users,
    may_kill_host: bool,
    host_kills: usize,
    driver_kills: usize,
}

fn main() {
    let Args { events, seed } = Args::parse();
    // The plugins are served on the runtime's threads, while the main thread blocks.
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _runtime_guard = runtime.enter();

    lab::create_node();
    disks::mount_small_disk(&host::records_dir());
    let mut soak = Soak::start(seed);
    let tenth = events / 10;

    // Even in a short run the host is killed twice, once while the API server is down.
    soak.churn(tenth);
    soak.kill_and_restart_host();
    soak.inject_faults(tenth);
    lab::run_command("stop-apiserver");
    soak.churn(tenth);
    soak.kill_and_restart_host();
    lab::run_command("start-apiserver");
    soak.churn(tenth);

    // From here on, a single host process runs long enough to reveal a leak.
    soak.may_kill_host = false;
    soak.churn(tenth);
    let early_usage = soak.verify_and_clean_up(events / 2);

    soak.drivers = Drivers::start();
    soak.churn(tenth);
    soak.kill_and_restart_driver();
    lab::run_command("stop-apiserver");
    soak.churn(tenth);
    lab::run_command("start-apiserver");
    soak.churn(3 * tenth);
    let late_usage = soak.verify_and_clean_up(events);

    assert!(
        !has_grown(&early_usage, &late_usage),
        "the host's resource usage has grown"
    );
}

impl Soak {
    fn start(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self {
            plugins: Plugins::new(host::registry_dir(), rng.u64(..)),
            host: Host::start(),
            drivers: Drivers::start(),
            users: Users::start(),
            rng,
            may_kill_host: true,
            host_kills: 0,
            driver_kills: 0,
        }
    }

    /// Generates random events, with a pause after every second one.
    fn churn(&mut self, events: usize) {
        for event in 0..events {
            if self.one_in(EVENTS_PER_HOST_KILL) && self.may_kill_host {
                self.kill_and_restart_host();
            } else if self.one_in(EVENTS_PER_DRIVER_KILL) {
                self.kill_and_restart_driver();
            } else if self.one_in(EVENTS_PER_REQUEST) {
                self.users.send_random_request(&mut self.rng);
            } else {
                self.plugins.apply_random_event();
            }
            if event % 2 == 0 {
                std::thread::sleep(Duration::from_micros(self.rng.u64(..MAX_PAUSE_MICROS)));
            }
        }
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    fn kill_and_restart_host(&mut self) {
        self.host.restart();
        self.host_kills += 1;
    }

    fn kill_and_restart_driver(&mut self) {
        self.drivers.restart_one(&mut self.rng);
        self.driver_kills += 1;
    }

    /// Checks that the host's state reflects all events so far. Then removes the users' volumes and
    /// allocations, the drivers and the plugins, and returns the host's resource usage.
    fn verify_and_clean_up(&mut self, events_so_far: usize) -> Usage {
        self.plugins.clear_faults();
        self.wait_until_converged();
        self.users.check_and_release_everything();

        self.drivers.stop();
        self.plugins.remove_all();
        self.wait_until_converged();

        let usage = self.host.measure_idle_usage();
        let registrations = self.host.metric("nodeplug_registrations_total");
        let deregistrations = self.host.metric("nodeplug_deregistrations_total");
        assert_eq!(registrations, deregistrations);

        println!("After {events_so_far} events the host matches the disk, and no mount is left.");
        println!(
            "  It has {:.1} MiB of heap, {} descriptors and {} tasks, after {registrations} \
             registrations.",
            usage.heap, usage.descriptors, usage.tasks
        );
        println!(
            "  Kills so far: {} of the host, {} of a driver.",
            self.host_kills, self.driver_kills
        );
        println!(
            "  Requests so far: {}.",
            self.users.check_and_summarise_requests()
        );
        usage
    }

    fn wait_until_converged(&self) {
        let mut names = self.plugins.names_by_path();
        names.extend(self.drivers.names_by_path());
        let mut drivers = [self.plugins.csi_drivers(), self.drivers.csi_drivers()].concat();
        drivers.sort();
        let what = "the registry and the CSINode match the sockets on disk";
        eventually_within(SETTLE_DEADLINE, what, || {
            self.host.has_registered_exactly(&names) && lab::csi_drivers() == drivers
        });
    }
}

/// Returns whether resource usage has grown. The margins allow for the allocator, and for
/// connections to the API server.
fn has_grown(early: &Usage, late: &Usage) -> bool {
    late.heap >= early.heap * 1.25 + 2.0
        || late.descriptors > early.descriptors + 8
        || late.tasks > early.tasks + 8
}
