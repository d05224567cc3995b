//! The `nodeplug run` under test, and what it shows of itself.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use nodeplug_testkit::isolation::own_program;
use nodeplug_testkit::{Process, eventually, http_get, lab, usage};
use serde_json::Value;

// The lab has a `/var/lib` and a network of its own.
pub(crate) const ROOT: &str = "/var/lib/nodeplug";
const METRICS_ADDRESS: &str = "127.0.0.1:9810";

/// A host that has no plugins, and no call under way, has fewer tasks than this.
const TASKS_AT_REST: u64 = 25;
/// The host does that every 30 s.
const UNTIL_MEMORY_IS_GIVEN_BACK: Duration = Duration::from_secs(31);

pub(crate) fn registry() -> String {
    format!("{ROOT}/plugins_registry")
}

/// It is a small file system of its own, so that it can be filled.
pub(crate) fn records_dir() -> PathBuf {
    Path::new(ROOT).join("volumes")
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
        self.restart_after(|| {});
    }

    /// Like `restart`, with something done while no host runs.
    pub(crate) fn restart_after(&mut self, meanwhile: impl FnOnce()) {
        check_has_not_crashed(&mut self.process);
        self.process.kill();
        meanwhile();
        *self = Self::start();
    }

    /// Whether it lists just these sockets, each as registered under the name that is given for it.
    pub(crate) fn has_registered_just(&self, names_by_path: &BTreeMap<String, String>) -> bool {
        let output = nodeplug().args(["status", "-o", "json"]).output().unwrap();
        // A host that is still starting gives no answer.
        let Ok(status) = serde_json::from_slice::<Value>(&output.stdout) else {
            return false;
        };

        let plugins = status["plugins"].as_array().unwrap();
        let is_as_given = |plugin: &Value| {
            let name = names_by_path.get(plugin["path"].as_str().unwrap());
            plugin["state"] == "registered" && name.is_some_and(|name| plugin["name"] == *name)
        };
        plugins.len() == names_by_path.len() && plugins.iter().all(is_as_given)
    }

    pub(crate) fn metric(&self, name: &str) -> u64 {
        let (_, metrics) = http_get(METRICS_ADDRESS, "/metrics");
        let prefix = format!("{name} ");
        let value = metrics.lines().find_map(|line| line.strip_prefix(&prefix));
        value.unwrap().parse().unwrap()
    }

    /// Waits until its last calls have ended, and gives what it uses then.
    pub(crate) fn usage_at_rest(&mut self) -> Usage {
        eventually("the last calls have ended", || {
            self.metric("nodeplug_tasks") < TASKS_AT_REST
        });
        std::thread::sleep(UNTIL_MEMORY_IS_GIVEN_BACK);
        check_has_not_crashed(&mut self.process);
        Usage {
            heap: usage::memory(self.process.id()).heap,
            descriptors: usage::descriptors(self.process.id()),
            tasks: self.metric("nodeplug_tasks"),
        }
    }
}

/// A task that panics does not end its process.
pub(crate) fn check_has_not_crashed(process: &mut Process) {
    assert!(process.is_running(), "it has ended by itself");
    assert!(!process.log().contains("panicked"), "it has panicked");
}

pub(crate) fn nodeplug() -> Command {
    let mut command = Command::new(own_program("nodeplug"));
    command.args(["--root-dir", ROOT]);
    command
}
