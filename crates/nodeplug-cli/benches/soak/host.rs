//! The `nodeplug run` under test, and what it shows of itself.

use std::process::Command;

use nodeplug_testkit::isolation::own_program;
use nodeplug_testkit::{Process, eventually, http_get, lab, usage};
use serde_json::Value;

// The lab has a `/var/lib` and a network of its own.
pub(crate) const ROOT: &str = "/var/lib/nodeplug";
const METRICS_ADDRESS: &str = "127.0.0.1:9810";

/// A host that has no plugins, and no call under way, has fewer tasks than this.
const TASKS_AT_REST: u64 = 25;

pub(crate) fn registry() -> String {
    format!("{ROOT}/plugins_registry")
}

pub(crate) struct Host {
    process: Process,
}

/// What a leak would show in.
pub(crate) struct Usage {
    /// In MiB.
    pub(crate) heap: f64,
    pub(crate) descriptors: usize,
    pub(crate) tasks: u64,
}

impl Host {
    pub(crate) fn start() -> Self {
        let process = Process::spawn(
            nodeplug()
                .arg("run")
                .args(["--node-name", lab::NODE])
                .args(["--kubeconfig", &lab::node_kubeconfig()])
                .args(["--orphan-grace", "2s"])
                .args(["--resync-period", "2s"])
                .args(["--metrics-address", METRICS_ADDRESS]),
        );
        Self { process }
    }

    /// Kills it, and starts another.
    pub(crate) fn restart(&mut self) {
        self.process.kill();
        *self = Self::start();
    }

    /// Whether it lists the sockets at these sorted paths and no others, each as registered.
    pub(crate) fn has_registered_just(&self, paths: &[String]) -> bool {
        let output = nodeplug().args(["status", "-o", "json"]).output().unwrap();
        // A host that is still starting gives no answer.
        let Ok(status) = serde_json::from_slice::<Value>(&output.stdout) else {
            return false;
        };

        let plugins = status["plugins"].as_array().unwrap();
        let listed: Vec<_> = plugins
            .iter()
            .map(|plugin| plugin["path"].clone())
            .collect();
        listed == paths && plugins.iter().all(|plugin| plugin["state"] == "registered")
    }

    pub(crate) fn metric(&self, name: &str) -> u64 {
        let (_, metrics) = http_get(METRICS_ADDRESS, "/metrics");
        let prefix = format!("{name} ");
        let value = metrics.lines().find_map(|line| line.strip_prefix(&prefix));
        value.unwrap().parse().unwrap()
    }

    /// Waits until its last calls have ended, and gives what it uses then.
    pub(crate) fn usage_at_rest(&self) -> Usage {
        eventually("the last calls have ended", || {
            self.metric("nodeplug_tasks") < TASKS_AT_REST
        });
        Usage {
            heap: usage::memory(self.process.id()).heap,
            descriptors: usage::descriptors(self.process.id()),
            tasks: self.metric("nodeplug_tasks"),
        }
    }
}

pub(crate) fn nodeplug() -> Command {
    let mut command = Command::new(own_program("nodeplug"));
    command.args(["--root-dir", ROOT]);
    command
}
