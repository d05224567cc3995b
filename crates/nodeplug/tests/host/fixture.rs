use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nodeplug::{
    Handler, HandlerError, Host, HostBuilder, Plugin, PluginStatus, Reason, Registry, State, csi,
    device, dra,
};
use nodeplug_testkit::{Script, eventually_async};
use tempfile::TempDir;
use tokio_util::task::AbortOnDropHandle;

pub(crate) fn plugin(name: &str) -> Script {
    Script::new("Test", name, "v1")
}

/// Records its calls as `(call, generation)`, and panics for a plugin named `panic`.
#[derive(Clone, Default)]
pub(crate) struct Recorder(Arc<Mutex<Vec<(&'static str, u64)>>>);

impl Recorder {
    pub(crate) fn count(&self, call: &str) -> usize {
        self.generations(call).len()
    }

    pub(crate) fn generations(&self, call: &str) -> Vec<u64> {
        self.0
            .lock()
            .unwrap()
            .iter()
            .filter(|(name, _)| *name == call)
            .map(|(_, id)| *id)
            .collect()
    }
}

impl Handler for Recorder {
    type Instance = u64;

    async fn register(&self, plugin: &Plugin) -> Result<u64, HandlerError> {
        assert_ne!(plugin.name(), "panic", "as the test asked");
        self.0
            .lock()
            .unwrap()
            .push(("register", plugin.generation()));
        Ok(plugin.generation())
    }

    async fn deregister(&self, id: u64, _: Reason) {
        self.0.lock().unwrap().push(("deregister", id));
    }
}

pub(crate) struct Node {
    host: Option<AbortOnDropHandle<()>>,
    registry: Option<Registry>,
    pub(crate) recorder: Recorder,
    pub(crate) csi: csi::Drivers,
    pub(crate) devices: device::Manager,
    pub(crate) dra: dra::Drivers,
    root: TempDir,
}

impl Node {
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

    pub(crate) async fn start(
        mut self,
        configure: impl FnOnce(HostBuilder) -> HostBuilder,
    ) -> Self {
        let builder = Host::builder(self.path("registry"))
            // No test may pass thanks to the slow scan.
            .scan_period(Duration::from_secs(3600))
            .handler("Test", self.recorder.clone())
            .handler(csi::PLUGIN_TYPE, self.csi.clone())
            .handler(device::PLUGIN_TYPE, self.devices.clone())
            .handler(dra::PLUGIN_TYPE, self.dra.clone());
        let host = configure(builder).build().unwrap();
        self.registry = Some(host.registry());
        self.host = Some(AbortOnDropHandle::new(tokio::spawn(
            host.run(std::future::pending()),
        )));
        eventually_async("the host has synced", || self.registry().is_synced()).await;
        self
    }

    pub(crate) async fn stop(&mut self) {
        let host = self.host.take().unwrap();
        host.abort();
        host.await.unwrap_err();
    }

    pub(crate) fn registry(&self) -> &Registry {
        self.registry.as_ref().unwrap()
    }

    pub(crate) fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.path().join(relative)
    }

    pub(crate) fn mkdir(&self, relative: impl AsRef<Path>) -> PathBuf {
        std::fs::create_dir_all(self.path(&relative)).unwrap();
        self.path(relative)
    }

    pub(crate) fn rename(&self, from: &str, to: &str) {
        std::fs::rename(self.path(from), self.path(to)).unwrap();
    }

    /// Waits until the host lists exactly these names, all registered.
    pub(crate) async fn expect(&self, names: &[&str]) {
        let expected: BTreeSet<_> = names
            .iter()
            .map(|name| (Some(*name), State::Registered.as_str()))
            .collect();
        eventually_async(&format!("exactly {names:?} are registered"), || {
            let snapshot = self.registry().snapshot();
            let listed = snapshot
                .plugins()
                .iter()
                .map(|plugin| (plugin.name(), plugin.state().as_str()));
            listed.len() == names.len() && listed.collect::<BTreeSet<_>>() == expected
        })
        .await;
    }

    pub(crate) async fn expect_state(&self, relative: &str, state: State) -> PluginStatus {
        let mut found = None;
        eventually_async(&format!("{relative} is {state}"), || {
            let snapshot = self.registry().snapshot();
            found = snapshot
                .plugins()
                .iter()
                .find(|p| p.path() == self.path(relative) && p.state() == state)
                .cloned();
            found.is_some()
        })
        .await;
        found.unwrap()
    }

    pub(crate) async fn expect_warning(&self, text: &str) {
        let warned = || {
            self.registry()
                .snapshot()
                .warnings()
                .iter()
                .any(|warning| warning.contains(text))
        };
        eventually_async(&format!("a warning has {text:?}"), warned).await;
    }
}
