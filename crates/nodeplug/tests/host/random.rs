//! Runs random sequences of operations (histories) on real sockets and directories, and checks
//! which plugins the host has registered at the end.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nodeplug::State;
use nodeplug_testkit::{FakePlugin, eventually_async};
use nodeplug_util::FileId;
use tonic::Status;

use crate::fixture::{Node, plugin_script};

const HISTORY_COUNT: u64 = 20;
const STEPS_PER_HISTORY: usize = 150;
const DIRS: [&str; 5] = [
    "registry",
    "registry/a",
    "registry/a/b",
    "registry/c",
    "outside",
];

#[tokio::test(flavor = "multi_thread")]
async fn any_history_ends_with_the_live_sockets_registered() {
    for seed in 0..HISTORY_COUNT {
        let mut history = History::new(seed).await;
        for _ in 0..STEPS_PER_HISTORY {
            history.step().await;
        }

        history.repair_plugins();
        history.wait_until_live_sockets_registered().await;

        history.remove_sockets();
        history.assert_every_instance_deregisters().await;
    }
}

struct History {
    seed: u64,
    rng: fastrand::Rng,
    node: Node,
    /// The plugins that have not crashed, even if their sockets were moved or removed.
    running: Vec<RunningPlugin>,
}

struct RunningPlugin {
    socket_id: FileId,
    fake: FakePlugin,
}

impl History {
    async fn new(seed: u64) -> Self {
        Self {
            seed,
            rng: fastrand::Rng::with_seed(seed),
            node: Node::running().await,
            running: Vec::new(),
        }
    }

    /// Performs one random operation. Many operations fail, such as moving a directory into itself,
    /// and the host has to cope with the resulting state.
    async fn step(&mut self) {
        let dir = self.random_dir();
        let other_dir = self.random_dir();
        let path = self.random_path_in(&dir);
        let other_path = self.random_path_in(&other_dir);
        match self.rng.u8(..12) {
            0..5 => {
                fs::create_dir_all(dir).unwrap();
                self.start_plugin(&path);
            }
            5 => {
                let _ = fs::remove_file(path);
            }
            6 => {
                let _ = fs::rename(path, other_path);
            }
            7 => {
                let _ = fs::rename(dir, other_dir);
            }
            8 if dir != self.node.path("registry") => {
                let _ = fs::remove_dir_all(dir);
            }
            9 if !self.running.is_empty() => self.crash_plugin(),
            _ => tokio::time::sleep(Duration::from_millis(self.rng.u64(..4))).await,
        }
    }

    fn random_dir(&mut self) -> PathBuf {
        self.node.path(self.rng.choice(DIRS).unwrap())
    }

    /// There are few file names, so that sockets often replace each other.
    fn random_path_in(&mut self, dir: &Path) -> PathBuf {
        dir.join(self.rng.u8(..3).to_string())
    }

    fn start_plugin(&mut self, path: &Path) {
        let healthy = plugin_script(self.rng.choice(["x", "y", "z"]).unwrap());
        let script = match self.rng.u8(..6) {
            0 => healthy.hanging("GetInfo"),
            1 => healthy.failing("GetInfo", Status::unavailable("not yet")),
            _ => healthy,
        };
        let fake = script.serve(path);
        let socket = FileId::at(path).unwrap();
        self.running.push(RunningPlugin {
            socket_id: socket,
            fake,
        });
    }

    fn crash_plugin(&mut self) {
        let index = self.rng.usize(..self.running.len());
        self.running.swap_remove(index);
    }

    fn repair_plugins(&self) {
        for plugin in &self.running {
            plugin.fake.edit(|script| {
                script.hanging.clear();
                script.failing.clear();
            });
        }
    }

    fn sockets_on_disk(&self) -> Vec<PathBuf> {
        files_below(&self.node.path("registry"))
    }

    fn remove_sockets(&self) {
        for path in self.sockets_on_disk() {
            fs::remove_file(path).unwrap();
        }
    }

    /// Waits until the host lists every socket, and has registered exactly the sockets that belong
    /// to running plugins.
    async fn wait_until_live_sockets_registered(&self) {
        let on_disk = self.sockets_on_disk();
        let mut live = BTreeSet::new();
        for path in &on_disk {
            let file = FileId::at(path).unwrap();
            if self.running.iter().any(|plugin| plugin.socket_id == file) {
                live.insert(path.as_path());
            }
        }

        let what = format!("seed {} ends with {live:?} registered", self.seed);
        eventually_async(&what, || {
            let snapshot = self.node.registry().snapshot();
            let mut registered = BTreeSet::new();
            for plugin in snapshot.plugins() {
                if plugin.state() == State::Registered {
                    registered.insert(plugin.path());
                }
            }
            snapshot.plugins().len() == on_disk.len() && registered == live
        })
        .await;
    }

    async fn assert_every_instance_deregisters(&self) {
        self.node.wait_for_plugins(&[]).await;

        let mut calls = self.node.recorder.calls();
        calls.registered.sort_unstable();
        calls.deregistered.sort_unstable();
        assert!(!calls.registered.is_empty(), "seed {}", self.seed);
        assert_eq!(calls.registered, calls.deregistered, "seed {}", self.seed);
    }
}

fn files_below(dir: &Path) -> Vec<PathBuf> {
    // The history may have moved the registry away.
    let Ok(entries) = fs::read_dir(dir) else {
        return Vec::new();
    };
    let mut files = Vec::new();
    for entry in entries {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(files_below(&path));
        } else {
            files.push(path);
        }
    }
    files
}
