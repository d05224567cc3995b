//! The plugins on the node's disk, and the random events that change them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use nodeplug_testkit::{FakePlugin, Script};

// Both numbers are small, so that sockets are often replaced and names have several instances.
const PATH_COUNT: usize = 60;
const NAME_COUNT: u8 = 12;

/// The calls of a handshake. A plugin may hang in any of them.
const HANDSHAKE_METHODS: [&str; 4] = [
    "GetInfo",
    "NodeGetInfo",
    "ListAndWatch",
    "NotifyRegistrationStatus",
];

enum Socket {
    Served(FakePlugin),
    /// The plugin was killed, and its socket file remains.
    Dead,
}

pub(crate) struct Plugins {
    registry_dir: String,
    rng: fastrand::Rng,
    /// The sockets by path.
    sockets: BTreeMap<String, Socket>,
}

impl Plugins {
    pub(crate) fn new(registry_dir: String, seed: u64) -> Self {
        fs::create_dir_all(&registry_dir).unwrap();
        Self {
            registry_dir,
            rng: fastrand::Rng::with_seed(seed),
            sockets: BTreeMap::new(),
        }
    }

    pub(crate) fn apply_random_event(&mut self) {
        let path = format!("{}/{}", self.registry_dir, self.rng.usize(..PATH_COUNT));
        let script = self.random_script();
        match self.rng.u8(..10) {
            0..5 => self.serve(path, script),
            5 => {
                let method = self.rng.choice(HANDSHAKE_METHODS).unwrap();
                self.serve(path, script.hanging(method));
            }
            6 => self.kill(&path),
            _ => self.remove(&path),
        }
    }

    fn random_script(&mut self) -> Script {
        let name = format!("d{}", self.rng.u8(..NAME_COUNT));
        match self.rng.u8(..3) {
            // The limit varies, so that a new instance may change its driver's CSINode entry.
            0 => Script::csi(&name).max_volumes(self.rng.i64(1..=2)),
            1 => Script::dra(&name),
            _ => Script::device(&format!("example.com/{name}")).devices(2),
        }
    }

    /// Serves a plugin at `path`, replacing any socket that is there.
    fn serve(&mut self, path: String, script: Script) {
        let fake = script.serve(&path);
        self.sockets.insert(path, Socket::Served(fake));
    }

    fn kill(&mut self, path: &str) {
        if let Some(socket) = self.sockets.get_mut(path) {
            *socket = Socket::Dead;
        }
    }

    /// Removes the socket file and then stops the plugin, as in a clean shutdown.
    fn remove(&mut self, path: &str) {
        if self.sockets.contains_key(path) {
            fs::remove_file(path).unwrap();
            self.sockets.remove(path);
        }
    }

    /// Ends the hangs and removes the dead sockets, so that every remaining plugin can register.
    pub(crate) fn clear_faults(&mut self) {
        for path in self.paths() {
            match &self.sockets[&path] {
                Socket::Served(fake) => fake.edit(|script| script.hanging.clear()),
                Socket::Dead => self.remove(&path),
            }
        }
    }

    /// Kills every plugin, and removes its socket.
    pub(crate) fn remove_all(&mut self) {
        for path in self.paths() {
            self.kill(&path);
            self.remove(&path);
        }
    }

    /// Returns the name of each running plugin, by socket path.
    pub(crate) fn names_by_path(&self) -> BTreeMap<String, String> {
        let mut names = BTreeMap::new();
        for (path, socket) in &self.sockets {
            if let Socket::Served(fake) = socket {
                names.insert(path.clone(), fake.script().info.name);
            }
        }
        names
    }

    fn paths(&self) -> Vec<String> {
        self.sockets.keys().cloned().collect()
    }

    /// Returns the names of the running CSI drivers, sorted and deduplicated.
    pub(crate) fn csi_drivers(&self) -> Vec<String> {
        let mut names = BTreeSet::new();
        for socket in self.sockets.values() {
            let Socket::Served(fake) = socket else {
                continue;
            };
            let info = fake.script().info;
            if info.r#type == "CSIPlugin" {
                names.insert(info.name);
            }
        }
        names.into_iter().collect()
    }
}
