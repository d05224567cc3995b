//! Finds the volume plugins and the local volumes of Docker and Podman.
//!
//! This reads the engines' files and does not call them. A call would start a dockerd that is
//! socket-activated, and would hang while the engine waits for a plugin.
#![expect(clippy::disallowed_methods, reason = "this runs on a blocking thread")]

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use nodeplug_util::FileId;
use nodeplug_util::disk::StateFile;
use nodeplug_wire::is_listening;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::host_root::HostRoot;
use crate::doctor::facts::UnreadFact;
use crate::doctor::facts::engines::{Engine, EngineFacts, HostedVolumes, VolumePlugin};

const MAX_FILE_BYTES: u64 = 1 << 20;
const DOCKER_SOCKET_DIR: &str = "/run/docker/plugins";
const DOCKER_SPEC_DIRS: [&str; 2] = ["/etc/docker/plugins", "/usr/lib/docker/plugins"];
/// The paths that show that Docker is installed.
const DOCKER_PATHS: [&str; 4] = [
    "/etc/docker",
    "/var/lib/docker",
    "/run/docker.sock",
    "/usr/bin/dockerd",
];
/// The paths that show that Podman is installed. The last exists once Podman has run as root.
const PODMAN_PATHS: [&str; 3] = [
    "/usr/bin/podman",
    "/usr/local/bin/podman",
    "/var/lib/containers/storage",
];
const PODMAN_DEFAULT_TIMEOUT_SECONDS: u64 = 5;

#[derive(Default, Deserialize)]
struct DockerConfig {
    #[serde(rename = "data-root")]
    data_root: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodmanConfig {
    engine: PodmanEngine,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodmanEngine {
    volume_plugins: BTreeMap<String, PathBuf>,
    volume_plugin_timeout: Option<u64>,
    volume_path: Option<PathBuf>,
}

/// Returns the facts on the engines, and the files that could not be read.
pub(super) fn collect(
    host: &HostRoot,
    hosted: &HostedVolumes,
) -> (Vec<EngineFacts>, Vec<UnreadFact>) {
    let unread = Vec::new();
    let mut reader = Reader {
        host,
        hosted,
        unread,
    };
    // nodeplug's package configures both engines, whether or not they are installed.
    let has_any = |paths: &[&str]| paths.iter().any(|path| host.resolve(path).exists());
    let mut engines = Vec::new();
    if has_any(&DOCKER_PATHS) {
        engines.push(reader.docker());
    }
    if has_any(&PODMAN_PATHS) || env::var_os("CONTAINERS_CONF").is_some() {
        engines.push(reader.podman());
    }
    (engines, reader.unread)
}

struct Reader<'a> {
    host: &'a HostRoot,
    hosted: &'a HostedVolumes,
    unread: Vec<UnreadFact>,
}

impl Reader<'_> {
    fn docker(&mut self) -> EngineFacts {
        let name_of = |file: &Path| {
            file.file_stem()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned()
        };
        let mut sockets = BTreeMap::new();
        for dir in DOCKER_SPEC_DIRS {
            for file in self.list(Path::new(dir), "spec") {
                let address = self.read(&file).unwrap_or_default();
                if let Some(socket) = address.trim().strip_prefix("unix://") {
                    sockets.entry(name_of(&file)).or_insert(socket.into());
                }
            }
        }
        // Docker prefers a socket to a spec file of the same name.
        for socket in self.list(Path::new(DOCKER_SOCKET_DIR), "sock") {
            sockets.insert(name_of(&socket), socket);
        }

        let config: DockerConfig = self.parse(Path::new("/etc/docker/daemon.json"), |text| {
            serde_json::from_str(text)
        });
        let data_root = config.data_root.unwrap_or_else(|| "/var/lib/docker".into());
        self.facts(Engine::Docker, sockets, None, &data_root.join("volumes"))
    }

    fn podman(&mut self) -> EngineFacts {
        let mut merged = PodmanEngine::default();
        for file in self.podman_config_files() {
            let PodmanConfig { engine } = self.parse(&file, |text| toml::from_str(text));
            merged.volume_plugins.extend(engine.volume_plugins);
            merged.volume_plugin_timeout = engine
                .volume_plugin_timeout
                .or(merged.volume_plugin_timeout);
            merged.volume_path = engine.volume_path.or(merged.volume_path);
        }
        let timeout = merged
            .volume_plugin_timeout
            .unwrap_or(PODMAN_DEFAULT_TIMEOUT_SECONDS);
        let volumes = merged
            .volume_path
            .unwrap_or_else(|| "/var/lib/containers/storage/volumes".into());
        self.facts(
            Engine::Podman,
            merged.volume_plugins,
            Some(timeout),
            &volumes,
        )
    }

    /// Returns the files in the order in which Podman reads them. A later file overrides an earlier
    /// one.
    fn podman_config_files(&mut self) -> Vec<PathBuf> {
        let mut configs = vec![PathBuf::from("/etc/containers/containers.conf")];
        if self.host.is_our_root() {
            if let Some(file) = env::var_os("CONTAINERS_CONF") {
                return vec![file.into()];
            }
            let config_home = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
            let config_home = config_home.or_else(|| Some(env::home_dir()?.join(".config")));
            configs.extend(config_home.map(|dir| dir.join("containers/containers.conf")));
        }
        let mut files = vec![PathBuf::from("/usr/share/containers/containers.conf")];
        for config in configs {
            let drop_ins = self.list(&config.with_extension("conf.d"), "conf");
            files.push(config);
            files.extend(drop_ins);
        }
        files
    }

    fn facts(
        &self,
        engine: Engine,
        sockets: BTreeMap<String, PathBuf>,
        timeout_seconds: Option<u64>,
        local_volume_dir: &Path,
    ) -> EngineFacts {
        let file_id = |path: &Path| FileId::at(&self.host.resolve(path)).ok();
        let to_plugin = |(name, socket): (String, PathBuf)| {
            let mut host_sockets = self.hosted.engine_sockets.iter().flatten();
            let host_socket =
                file_id(&socket).and_then(|id| host_sockets.find(|ours| file_id(ours) == Some(id)));
            VolumePlugin {
                // Another plugin's socket is not ours to connect to.
                is_listening: name.contains("nodeplug")
                    && is_listening(&self.host.resolve(&socket)),
                host_socket: host_socket.cloned(),
                name,
                socket,
            }
        };
        let names = self.hosted.volumes.iter().map(|volume| &volume.name);
        let is_local = |name: &&String| {
            let files = fs::read_dir(self.host.resolve(local_volume_dir.join(name).join("_data")));
            // `podman volume reload` creates an empty directory for a plugin's volume too.
            files.is_ok_and(|mut files| engine == Engine::Docker || files.next().is_some())
        };
        EngineFacts {
            engine,
            plugins: sockets.into_iter().map(to_plugin).collect(),
            timeout_seconds,
            local_volumes: names.filter(is_local).cloned().collect(),
        }
    }

    /// Returns the sorted paths of the files in `dir` that have this extension.
    fn list(&mut self, dir: &Path, extension: &str) -> Vec<PathBuf> {
        let entries = self.unless_missing(dir, fs::read_dir(self.host.resolve(dir)));
        let files = entries
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| dir.join(entry.file_name()));
        let mut files =
            Vec::from_iter(files.filter(|file| file.extension().is_some_and(|it| it == extension)));
        files.sort();
        files
    }

    fn read(&mut self, file: &Path) -> Option<String> {
        let bytes = StateFile::new(self.host.resolve(file)).read(MAX_FILE_BYTES);
        Some(String::from_utf8_lossy(&self.unless_missing(file, bytes)?).into_owned())
    }

    /// Returns the default for a file that is missing, empty or invalid.
    fn parse<T: DeserializeOwned + Default, E>(
        &mut self,
        file: &Path,
        parse: fn(&str) -> Result<T, E>,
    ) -> T {
        let Some(text) = self.read(file).filter(|text| !text.trim().is_empty()) else {
            return T::default();
        };
        // The parser's message would quote the file, which may contain a proxy's password.
        parse(&text).unwrap_or_else(|_| {
            let reason = "it has a syntax error, which the engine reports when it starts";
            self.unread
                .push(UnreadFact::optional(file.to_string_lossy(), reason));
            T::default()
        })
    }

    fn unless_missing<T>(&mut self, path: &Path, result: io::Result<T>) -> Option<T> {
        if let Err(error) = &result
            && error.kind() != io::ErrorKind::NotFound
        {
            self.unread
                .push(UnreadFact::optional(path.to_string_lossy(), error));
        }
        result.ok()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;
    use crate::doctor::collect::host::host_root::fake::FakeHost;
    use crate::doctor::facts::engines::HostedVolume;

    fn hosted(socket: &str) -> HostedVolumes {
        let volume = |name: &str| HostedVolume {
            name: name.into(),
            ..HostedVolume::default()
        };
        HostedVolumes {
            volumes: vec![volume("a"), volume("b")],
            warnings: Vec::new(),
            engine_sockets: Some(vec![socket.into()]),
        }
    }

    #[test]
    fn docker_finds_a_socket_through_a_symlinked_directory_and_its_own_data_root() {
        let host = FakeHost::new();
        let _socket = UnixListener::bind(host.path("/run/docker/plugins/nodeplug.sock")).unwrap();
        host.create_symlink("/var/run", "/run");
        host.write_file("/etc/docker/daemon.json", r#"{"data-root": "/data"}"#);
        host.create_dir("/data/volumes/b/_data");

        let ours = "/var/run/docker/plugins/nodeplug.sock";
        let (engines, unread) = collect(&host.root(), &hosted(ours));

        assert!(unread.is_empty());
        assert_eq!(engines[0].plugins[0].host_socket, Some(ours.into()));
        assert_eq!(Vec::from_iter(&engines[0].local_volumes), ["b"]);
    }

    #[test]
    fn the_packages_files_alone_do_not_show_that_an_engine_is_installed() {
        let host = FakeHost::new();
        let socket = "/run/docker/plugins/nodeplug.sock";
        let _socket = UnixListener::bind(host.path(socket)).unwrap();
        let config = format!("[engine.volume_plugins]\nnodeplug = '{socket}'\n");
        host.write_file(
            "/etc/containers/containers.conf.d/50-nodeplug.conf",
            &config,
        );

        assert!(collect(&host.root(), &hosted(socket)).0.is_empty());
    }

    #[test]
    fn a_podman_drop_in_overrides_the_main_file_and_an_invalid_one_is_reported() {
        let host = FakeHost::new();
        let _socket = UnixListener::bind(host.path("/new.sock")).unwrap();
        host.write_file("/usr/bin/podman", "");
        let config = |socket: &str| format!("[engine.volume_plugins]\nnodeplug = '{socket}'\n");
        host.write_file("/etc/containers/containers.conf", &config("/old.sock"));
        host.write_file(
            "/etc/containers/containers.conf.d/1.conf",
            &config("/new.sock"),
        );
        host.write_file("/etc/containers/containers.conf.d/2.conf", "[engine");

        let (engines, unread) = collect(&host.root(), &hosted("/new.sock"));

        assert_eq!(engines[0].plugins[0].host_socket, Some("/new.sock".into()));
        assert_eq!(engines[0].timeout_seconds, Some(5));
        assert_eq!(unread[0].what, "/etc/containers/containers.conf.d/2.conf");
    }
}
