//! `soak EVENTS SEED`, inside the lab. It panics if the host ends up wrong, or has grown.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a test")]

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::time::Duration;

use nodeplug_testkit::isolation::own_program;
use nodeplug_testkit::{Fake, Process, Script, eventually, http_get, lab, usage, within};
use serde_json::Value;

const ROOT: &str = "/var/lib/nodeplug";
const METRICS: &str = "127.0.0.1:9810";
const PATHS: usize = 60;

fn nodeplug(args: &str) -> Command {
    let mut command = Command::new(own_program("nodeplug"));
    command.args(args.split(' ')).args(["--root-dir", ROOT]);
    command
}

fn start_host() -> Process {
    let cluster = format!(
        "--node-name {} --kubeconfig {}",
        lab::NODE,
        std::env::var("NODE_KUBECONFIG").unwrap()
    );
    Process::spawn(&mut nodeplug(&format!(
        "run {cluster} --orphan-grace 2s --resync-period 2s --metrics-address {METRICS}"
    )))
}

fn metric(name: &str) -> u64 {
    http_get(METRICS, "/metrics")
        .1
        .lines()
        .find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
        .unwrap()
}

struct Node {
    rng: fastrand::Rng,
    /// By path. `None` is the socket of a plugin that was killed.
    sockets: BTreeMap<String, Option<Fake>>,
}

impl Node {
    fn random_event(&mut self) {
        let path = format!("{ROOT}/plugins_registry/{}", self.rng.usize(..PATHS));
        let name = self.rng.u8(..12);
        let script = match self.rng.u8(..3) {
            0 => Script::csi(&format!("d{name}")).max_volumes(self.rng.i64(1..=2)),
            1 => Script::dra(&format!("d{name}")),
            _ => Script::device(&format!("example.com/d{name}")).devices(2),
        };
        match self.rng.u8(..10) {
            0..5 => drop(self.sockets.insert(path.clone(), Some(script.serve(path)))),
            5 => {
                let method = self
                    .rng
                    .choice([
                        "GetInfo",
                        "NodeGetInfo",
                        "ListAndWatch",
                        "NotifyRegistrationStatus",
                    ])
                    .unwrap();
                self.sockets
                    .insert(path.clone(), Some(script.hanging(method).serve(path)));
            }
            6 => drop(self.sockets.get_mut(&path).map(Option::take)),
            _ => drop(
                self.sockets
                    .remove(&path)
                    .map(|_fake| std::fs::remove_file(path).unwrap()),
            ),
        }
    }

    /// Ends the hangs and clears away the dead, then waits until the host and the cluster equal the disk.
    fn settle(&mut self) {
        self.sockets
            .extract_if(.., |_, fake| fake.is_none())
            .for_each(|(path, _)| std::fs::remove_file(path).unwrap());
        self.sockets
            .values()
            .flatten()
            .for_each(|fake| fake.edit(|script| script.hanging.clear()));
        let infos = self
            .sockets
            .values()
            .flatten()
            .map(|fake| fake.script().info);
        let drivers = BTreeSet::from_iter(
            infos
                .filter(|info| info.r#type == "CSIPlugin")
                .map(|info| info.name),
        );
        within(
            Duration::from_secs(120),
            "the registry and the CSINode equal the disk",
            || {
                let status: Value =
                    serde_json::from_slice(&nodeplug("status -o json").output().unwrap().stdout)
                        .unwrap_or_default();
                let Some(listed) = status["plugins"].as_array() else {
                    return false;
                };
                listed.iter().all(|plugin| plugin["state"] == "registered")
                    && listed
                        .iter()
                        .map(|plugin| plugin["path"].as_str().unwrap())
                        .eq(self.sockets.keys())
                    && lab::csi_drivers().iter().eq(&drivers)
            },
        );
    }

    /// What the host uses with no plugins: MiB, descriptors and tasks.
    fn measure(&mut self, host: &Process, done: usize) -> (f64, usize, u64) {
        self.settle();
        self.sockets.values_mut().for_each(|fake| *fake = None);
        self.settle();
        eventually("the last calls have ended", || {
            metric("nodeplug_tasks") < 25
        });
        let usage = (
            usage::memory(host.id(), "RssAnon:"),
            usage::descriptors(host.id()),
            metric("nodeplug_tasks"),
        );
        let registrations = metric("nodeplug_registrations_total");
        assert_eq!(registrations, metric("nodeplug_deregistrations_total"));
        println!(
            "after {done} events: equal to the disk; {:.1} MiB of heap, {} descriptors, {} tasks; {registrations} registrations by this host",
            usage.0, usage.1, usage.2
        );
        usage
    }
}

fn main() {
    let [events, seed] = [1, 2].map(|index| {
        std::env::args()
            .nth(index)
            .unwrap()
            .parse::<usize>()
            .unwrap()
    });
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _inside = runtime.enter();
    lab::create_node();
    std::fs::create_dir_all(format!("{ROOT}/plugins_registry")).unwrap();
    let mut node = Node {
        rng: fastrand::Rng::with_seed(seed as u64),
        sockets: BTreeMap::new(),
    };
    let (mut host, mut early) = (start_host(), None);
    for tenth in 1..=10 {
        for event in 0..events / 10 {
            node.random_event();
            if event % 2 == 0 {
                std::thread::sleep(Duration::from_micros(node.rng.u64(..1500)));
            }
        }
        // The last host lives long enough to show a leak.
        match tenth {
            1 | 3 => {
                host.kill();
                host = start_host();
            }
            2 | 6 => lab::control("stop-apiserver"),
            5 => early = Some(node.measure(&host, events / 2)),
            _ => {}
        }
        if [3, 7].contains(&tenth) {
            lab::control("start-apiserver");
        }
    }
    let (early, late) = (early.unwrap(), node.measure(&host, events));
    // The slack is for connections to the API server, and for the allocator.
    assert!(
        late.0 < early.0 * 1.25 + 2.0 && late.1 <= early.1 + 8 && late.2 <= early.2 + 8,
        "it has grown"
    );
}
