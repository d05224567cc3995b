//! A host in a temporary directory, and helpers that wait for its registry to reach a state.

use std::path::{Path, PathBuf};
use std::time::Duration;

use nodeplug::{Host, HostBuilder, PluginStatus, Registry, State, csi, device, dra};
use nodeplug_testkit::{FakePlugin, Script, eventually_async};
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::recorder::{self, Recorder};

/// Longer than any test, so that no test passes only because of the periodic scan.
const SCAN_PERIOD: Duration = Duration::from_secs(3600);
/// The limit for one wait. It is generous, because the tests may share a slow machine.
const DEADLINE: Duration = Duration::from_secs(60);

/// Returns the script of a healthy plugin of the type that the node's [`Recorder`] handles.
pub(crate) fn plugin_script(name: &str) -> Script {
    Script::new(recorder::PLUGIN_TYPE, name, "v1")
}

/// Waits for a future, and fails the test if it takes too long.
pub(crate) async fn with_timeout<T>(what: &str, future: impl Future<Output = T>) -> T {
    match tokio::time::timeout(DEADLINE, future).await {
        Ok(output) => output,
        Err(_) => panic!("gave up after {DEADLINE:?}, waiting until {what}"),
    }
}

/// Waits until a plugin has been notified of success, and returns the success flag of every
/// notification.
///
/// Notifications are sent one at a time, so no earlier notification can still be in flight.
pub(crate) async fn wait_for_success_notification(fake: &FakePlugin) -> Vec<bool> {
    eventually_async("success is reported", || {
        fake.registration_results().contains(&true)
    })
    .await;
    fake.registration_results()
}

/// A host with every handler, in a temporary directory. Paths are relative to that directory, and
/// the host watches its `registry` subdirectory.
pub(crate) struct Node {
    host: Option<RunningHost>,
    /// The registry of the most recently started host. It remains readable after that host stops.
    registry: Option<Registry>,
    pub(crate) recorder: Recorder,
    pub(crate) csi: csi::Drivers,
    pub(crate) devices: device::Manager,
    pub(crate) dra: dra::Drivers,
    root: TempDir,
}

struct RunningHost {
    task: AbortOnDropHandle<()>,
    shutdown: CancellationToken,
}

impl Node {
    /// Creates a node whose host has not started, so that a test can create files first.
    pub(crate) fn stopped() -> Self {
        let root = TempDir::new().unwrap();
        let node = Self {
            host: None,
            registry: None,
            recorder: Recorder::default(),
            csi: csi::Drivers::new(),
            devices: device::Manager::open(root.path().join("allocations")),
            dra: dra::Drivers::new(),
            root,
        };
        node.mkdir("registry");
        node
    }

    pub(crate) async fn running() -> Self {
        Self::stopped().start(|builder| builder).await
    }

    /// Starts the host, and waits until it has synced.
    pub(crate) async fn start(
        mut self,
        configure: impl FnOnce(HostBuilder) -> HostBuilder,
    ) -> Self {
        let builder = Host::builder(self.path("registry"))
            .scan_period(SCAN_PERIOD)
            .handler(recorder::PLUGIN_TYPE, self.recorder.clone())
            .handler(csi::PLUGIN_TYPE, self.csi.clone())
            .handler(device::PLUGIN_TYPE, self.devices.clone())
            .handler(dra::PLUGIN_TYPE, self.dra.clone());
        let host = configure(builder).build().unwrap();
        self.registry = Some(host.registry());

        let shutdown = CancellationToken::new();
        let task = tokio::spawn(host.run(shutdown.clone().cancelled_owned()));
        self.host = Some(RunningHost {
            task: AbortOnDropHandle::new(task),
            shutdown,
        });

        eventually_async("the host has synced", || self.registry().is_synced()).await;
        self
    }

    /// Completes the host's shutdown future, and waits until `run` has returned.
    pub(crate) async fn stop(&mut self) {
        let host = self.host.take().unwrap();
        host.shutdown.cancel();
        with_timeout("the host has stopped", host.task)
            .await
            .unwrap();
    }

    /// Drops the future that `Host::run` returned.
    pub(crate) async fn abort(&mut self) {
        let host = self.host.take().unwrap();
        host.task.abort();
        assert!(host.task.await.unwrap_err().is_cancelled());
    }

    pub(crate) fn registry(&self) -> &Registry {
        self.registry.as_ref().unwrap()
    }

    pub(crate) fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.path().join(relative)
    }

    pub(crate) fn mkdir(&self, relative: impl AsRef<Path>) -> PathBuf {
        let path = self.path(relative);
        std::fs::create_dir_all(&path).unwrap();
        path
    }

    pub(crate) fn rename(&self, from: &str, to: &str) {
        std::fs::rename(self.path(from), self.path(to)).unwrap();
    }

    /// Waits until the host lists exactly the plugins in `names`, and all of them are registered.
    pub(crate) async fn wait_for_plugins(&self, names: &[&str]) {
        let mut expected: Vec<_> = names.iter().copied().map(Some).collect();
        expected.sort_unstable();
        eventually_async(&format!("exactly {names:?} are registered"), || {
            let snapshot = self.registry().snapshot();
            let mut listed = Vec::new();
            for plugin in snapshot.plugins() {
                if plugin.state() != State::Registered {
                    return false;
                }
                listed.push(plugin.name());
            }
            listed.sort_unstable();
            listed == expected
        })
        .await;
    }

    /// Waits until the plugin whose socket is at `relative` is in `state`, and returns its status.
    pub(crate) async fn wait_for_state(&self, relative: &str, state: State) -> PluginStatus {
        let path = self.path(relative);
        let mut found = None;
        eventually_async(&format!("{relative} is {state}"), || {
            for plugin in self.registry().snapshot().plugins() {
                if plugin.path() == path && plugin.state() == state {
                    found = Some(plugin.clone());
                    return true;
                }
            }
            false
        })
        .await;
        found.unwrap()
    }

    pub(crate) async fn wait_for_warning(&self, text: &str) {
        eventually_async(&format!("a warning has {text:?}"), || {
            let snapshot = self.registry().snapshot();
            let warnings = snapshot.warnings();
            warnings.iter().any(|warning| warning.contains(text))
        })
        .await;
    }
}
