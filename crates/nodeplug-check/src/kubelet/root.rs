//! The scripted kubelet's directories, and the sockets in them.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use nodeplug_util::disk::{Walk, WalkEvent};
use nodeplug_wire::is_listening;
use nodeplug_wire::proto::device::KUBELET_SOCKET;

use crate::error::FailedStep;

/// The path at which a plugin's image expects the kubelet's root directory.
pub(crate) const DEFAULT_KUBELET_ROOT: &str = "/var/lib/kubelet";

#[derive(Debug, Clone)]
pub(crate) struct Root {
    dir: PathBuf,
    registry: PathBuf,
    /// The directory in which plugins create their endpoint sockets.
    plugins: PathBuf,
    pub(crate) device_plugins: PathBuf,
    /// The socket of a CSI driver that has no registrar.
    pub(crate) csi_endpoint: Option<PathBuf>,
    /// Whether the plugin runs in a container that also has this root mounted at
    /// [`DEFAULT_KUBELET_ROOT`].
    pub(crate) is_in_container: bool,
}

impl Root {
    pub(crate) fn new(dir: PathBuf) -> Self {
        Self {
            registry: dir.join("plugins_registry"),
            plugins: dir.join("plugins"),
            device_plugins: dir.join("device-plugins"),
            csi_endpoint: None,
            is_in_container: false,
            dir,
        }
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    /// Translates a path that the plugin reported from a path in its container to a path on the
    /// host.
    pub(crate) fn to_host_path(&self, path: String) -> String {
        match Path::new(&path).strip_prefix(DEFAULT_KUBELET_ROOT) {
            Ok(rest) if self.is_in_container => self.dir.join(rest).to_string_lossy().into_owned(),
            _ => path,
        }
    }

    pub(super) fn kubelet_socket(&self) -> PathBuf {
        self.device_plugins.join(KUBELET_SOCKET)
    }

    /// Returns an error if a kubelet or a plugin is already serving in this root. The check would
    /// otherwise delete that process's socket, or mistake the process for the plugin under test.
    pub(super) fn ensure_unused(&self) -> Result<(), FailedStep> {
        if is_listening(&self.kubelet_socket()) {
            let dir = self.device_plugins.clone();
            return Err(FailedStep::KubeletAlreadyRunning { dir });
        }
        let mut sockets = self.registration_sockets();
        sockets.extend(sockets_below(&self.device_plugins));
        sockets.extend(self.csi_endpoint.clone());
        match sockets.into_iter().find(|socket| is_listening(socket)) {
            Some(socket) => Err(FailedStep::PluginAlreadyRunning { socket }),
            None => Ok(()),
        }
    }

    pub(super) fn create_dirs(&self) -> Result<(), FailedStep> {
        for dir in self.dirs() {
            nodeplug_util::disk::create_dir_all(dir).map_err(|source| {
                FailedStep::CreateDirectory {
                    path: dir.to_owned(),
                    source,
                }
            })?;
        }
        Ok(())
    }

    pub(super) fn registration_sockets(&self) -> Vec<PathBuf> {
        sockets_below(&self.registry)
    }

    /// Returns a live socket that is under the root directory, but not where a kubelet would
    /// discover it.
    pub(crate) fn find_misplaced_socket(&self) -> Option<PathBuf> {
        let is_misplaced = |socket: &PathBuf| {
            !socket.starts_with(&self.registry)
                && *socket != self.kubelet_socket()
                && is_listening(socket)
        };
        sockets_below(&self.dir).into_iter().find(is_misplaced)
    }

    /// Removes every socket in the device plugin directory, live or not.
    pub(super) fn remove_device_plugin_sockets(&self) {
        for socket in sockets_below(&self.device_plugins) {
            remove(&socket);
        }
    }

    /// Removes the sockets on which no process listens.
    pub(crate) fn remove_stale_sockets(&self) {
        let mut sockets = Vec::from_iter(self.dirs().into_iter().flat_map(sockets_below));
        sockets.extend(
            self.csi_endpoint
                .clone()
                .filter(|path| resolves_to_socket(path)),
        );
        for socket in sockets {
            if !is_listening(&socket) {
                remove(&socket);
            }
        }
    }

    fn dirs(&self) -> [&Path; 3] {
        [&self.registry, &self.plugins, &self.device_plugins]
    }
}

fn remove(socket: &Path) {
    // The plugin may have removed the socket since it was listed.
    let _ = fs::remove_file(socket);
}

/// Returns the sockets, and symlinks to sockets, under `dir`.
fn sockets_below(dir: &Path) -> Vec<PathBuf> {
    let walk = Walk {
        // A real kubelet stages volumes here, and any socket inside a volume is user data.
        skipped: vec![dir.join("kubernetes.io")],
        ..Walk::default()
    };

    let mut sockets = Vec::new();
    walk.run(&[dir.to_owned()], |event| {
        if let WalkEvent::Entry(path, file_type) = event
            && !file_type.is_dir()
            && resolves_to_socket(&path)
        {
            sockets.push(path);
        }
    });
    sockets
}

fn resolves_to_socket(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|file| file.file_type().is_socket())
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use tempfile::TempDir;

    use super::*;

    fn new_root(dir: &TempDir) -> Root {
        let root = Root::new(dir.path().into());
        root.create_dirs().unwrap();
        root
    }

    #[test]
    fn a_root_with_a_live_kubelet_is_refused() {
        let dir = TempDir::new().unwrap();
        let root = new_root(&dir);
        let _kubelet = UnixListener::bind(root.kubelet_socket()).unwrap();
        assert!(matches!(
            root.ensure_unused(),
            Err(FailedStep::KubeletAlreadyRunning { .. })
        ));
    }

    #[test]
    fn a_root_is_refused_while_a_plugin_listens_in_it() {
        let dir = TempDir::new().unwrap();
        let root = new_root(&dir);
        let plugin = UnixListener::bind(root.registry.join("a.sock")).unwrap();
        assert!(matches!(
            root.ensure_unused(),
            Err(FailedStep::PluginAlreadyRunning { .. })
        ));

        drop(plugin);
        root.ensure_unused().unwrap();
    }

    #[test]
    fn only_stale_sockets_outside_volumes_are_removed() {
        let dir = TempDir::new().unwrap();
        let root = new_root(&dir);
        let path = |name| root.plugins.join(name);
        fs::create_dir(path("kubernetes.io")).unwrap();
        fs::write(path("file"), "").unwrap();
        let _live = UnixListener::bind(path("live")).unwrap();
        drop(UnixListener::bind(path("stale")).unwrap());
        drop(UnixListener::bind(path("kubernetes.io/stale")).unwrap());

        root.remove_stale_sockets();

        assert!(!path("stale").exists());
        for kept in ["file", "live", "kubernetes.io/stale"] {
            assert!(path(kept).exists(), "{kept}");
        }
    }
}
