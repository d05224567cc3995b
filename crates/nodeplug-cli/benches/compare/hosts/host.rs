//! Starts and stops the host under test, which is either the kubelet or nodeplug.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nodeplug_testkit::{FakePlugin, Process, Script, lab};

use super::arrivals::wait_until_notified;
use crate::program::spawn_in_root;

/// A fixed path is safe, because the lab (the isolated test cluster) has a private `/var/lib`.
pub(super) const NODEPLUG_ROOT: &str = "/var/lib/nodeplug";
/// The name of the plugin whose registration shows that a host has started.
const WARM_UP_PLUGIN: &str = "warm-up";
/// The time for a host to finish its background work before it is measured.
pub(super) const SETTLE_TIME: Duration = Duration::from_secs(1);

pub(super) enum Host {
    Kubelet,
    /// Contains the process while nodeplug is running.
    Nodeplug(Option<Process>),
}

/// Whether nodeplug publishes to the cluster. The kubelet always does.
#[derive(Clone, Copy)]
pub(super) enum Mode {
    Standalone,
    InCluster,
}

impl Host {
    pub(super) fn registry_dir(&self) -> PathBuf {
        let root = match self {
            Self::Kubelet => lab::KUBELET_ROOT,
            Self::Nodeplug(_) => NODEPLUG_ROOT,
        };
        Path::new(root).join("plugins_registry")
    }

    pub(super) fn pid(&self) -> u32 {
        match self {
            Self::Kubelet => lab::read_file("kubelet.pid").trim().parse().unwrap(),
            Self::Nodeplug(process) => process.as_ref().unwrap().id(),
        }
    }

    /// Stops the host, and empties its registry.
    pub(super) fn stop(&mut self) {
        match self {
            Self::Kubelet => lab::run_command("stop-kubelet"),
            Self::Nodeplug(process) => *process = None,
        }
        // A host that has never run has no registry.
        let _ = fs::remove_dir_all(self.registry_dir());
        fs::create_dir_all(self.registry_dir()).unwrap();
    }

    pub(super) fn start(&mut self, mode: Mode) {
        match self {
            Self::Kubelet => lab::run_command("start-kubelet"),
            Self::Nodeplug(process) => *process = Some(start_nodeplug(mode)),
        }
    }

    /// Restarts the host, and waits until it has registered a warm-up plugin.
    ///
    /// The warm-up plugin's socket file remains, with nothing listening on it.
    pub(super) async fn restart(&mut self, mode: Mode) {
        self.stop();
        self.start(mode);
        wait_until_notified(&self.serve(Script::dra(WARM_UP_PLUGIN))).await;
        tokio::time::sleep(SETTLE_TIME).await;
    }

    /// Like [`Self::restart`], but leaves no dead socket that the host would spend work on.
    pub(super) async fn restart_empty(&mut self) {
        self.restart(Mode::Standalone).await;
        fs::remove_file(self.registry_dir().join(WARM_UP_PLUGIN)).unwrap();
    }

    /// Serves a plugin in the registry, on a socket that is named after the plugin.
    pub(super) fn serve(&self, script: Script) -> FakePlugin {
        let path = self.registry_dir().join(&script.info.name);
        script.serve(path)
    }

    /// Serves `count` DRA drivers.
    pub(super) fn serve_many(&self, count: usize) -> Vec<FakePlugin> {
        (0..count)
            .map(|index| self.serve(Script::dra(&format!("d{index}"))))
            .collect()
    }
}

fn start_nodeplug(mode: Mode) -> Process {
    let args = match mode {
        Mode::Standalone => "run".into(),
        // `--force` is needed because the stopped kubelet's Lease has not expired yet.
        Mode::InCluster => format!(
            "run --force --node-name {} --kubeconfig {}",
            lab::NODE,
            lab::node_kubeconfig()
        ),
    };
    spawn_in_root(NODEPLUG_ROOT, &args)
}
