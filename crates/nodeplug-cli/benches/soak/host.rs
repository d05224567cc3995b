//! The `nodeplug run` process under test, with access to its status and metrics.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use nodeplug_testkit::isolation::workspace_binary_path;
use nodeplug_testkit::{Process, eventually, http_get, lab, usage};
use serde_json::Value;

// Fixed paths and ports are safe, because the lab (the isolated test cluster) has a private
// `/var/lib` and a private network.
pub(crate) const ROOT: &str = "/var/lib/nodeplug";
const METRICS_ADDRESS: &str = "127.0.0.1:9810";

/// A host with no plugins and no call in progress has fewer tasks than this.
const IDLE_TASK_LIMIT: u64 = 25;
/// Long enough for the host to return freed memory to the operating system, as it does every 30 s.
const MEMORY_RELEASE_WAIT: Duration = Duration::from_secs(31);

pub(crate) fn registry_dir() -> String {
    format!("{ROOT}/plugins_registry")
}

/// Returns the directory of the volume records. It is a small separate file system, so that the
/// test can fill it.
pub(crate) fn records_dir() -> PathBuf {
    Path::new(ROOT).join("volumes")
}

pub(crate) struct Host {
    process: Process,
}

/// The resource usage in which a leak would show.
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

    /// Kills the host, and starts a new one.
    pub(crate) fn restart(&mut self) {
        self.restart_with(|| {});
    }

    /// Like `restart`, but calls `while_stopped` while no host is running.
    pub(crate) fn restart_with(&mut self, while_stopped: impl FnOnce()) {
        assert_has_not_crashed(&mut self.process);
        self.process.kill();
        while_stopped();
        *self = Self::start();
    }

    /// Returns whether the host lists exactly these sockets, each registered under the given name.
    pub(crate) fn has_registered_exactly(&self, names_by_path: &BTreeMap<String, String>) -> bool {
        let output = nodeplug().args(["status", "-o", "json"]).output().unwrap();
        // A host that is still starting does not respond.
        let Ok(status) = serde_json::from_slice::<Value>(&output.stdout) else {
            return false;
        };

        let plugins = status["plugins"].as_array().unwrap();
        let is_registered_as_expected = |plugin: &Value| {
            let name = names_by_path.get(plugin["path"].as_str().unwrap());
            plugin["state"] == "registered" && name.is_some_and(|name| plugin["name"] == *name)
        };
        plugins.len() == names_by_path.len() && plugins.iter().all(is_registered_as_expected)
    }

    pub(crate) fn metric(&self, name: &str) -> u64 {
        let (_, metrics) = http_get(METRICS_ADDRESS, "/metrics");
        let prefix = format!("{name} ");
        let value = metrics.lines().find_map(|line| line.strip_prefix(&prefix));
        value.unwrap().parse().unwrap()
    }

    /// Waits until the host's last calls have finished, and returns its resource usage.
    pub(crate) fn measure_idle_usage(&mut self) -> Usage {
        eventually("the last calls have ended", || {
            self.metric("nodeplug_tasks") < IDLE_TASK_LIMIT
        });
        std::thread::sleep(MEMORY_RELEASE_WAIT);
        assert_has_not_crashed(&mut self.process);
        Usage {
            heap: usage::memory(self.process.id()).heap,
            descriptors: usage::descriptor_count(self.process.id()),
            tasks: self.metric("nodeplug_tasks"),
        }
    }
}

/// Asserts that a process is running and has not panicked. The log is checked because a panic in a
/// task does not end the process.
pub(crate) fn assert_has_not_crashed(process: &mut Process) {
    assert!(process.is_running(), "the process has exited unexpectedly");
    assert!(
        !process.log().contains("panicked"),
        "the process has panicked"
    );
}

pub(crate) fn nodeplug() -> Command {
    let mut command = Command::new(workspace_binary_path("nodeplug"));
    command.args(["--root-dir", ROOT]);
    command
}
