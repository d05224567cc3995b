//! Helpers that run the `nodeplug` program in a separate root directory and check its output.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use nodeplug_testkit::isolation::repository_root;
use nodeplug_testkit::lab::{self, NODE};
use nodeplug_testkit::{FakePlugin, Process, Script, eventually};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

pub(crate) const NODEPLUG: &str = env!("CARGO_BIN_EXE_nodeplug");

/// The exit code and the output of a finished command.
#[derive(Debug)]
pub(crate) struct CommandOutput {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl CommandOutput {
    /// Runs a command to completion.
    pub(crate) fn run(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code().unwrap(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    /// Asserts that the command succeeded.
    #[track_caller]
    pub(crate) fn succeeds(self) -> Self {
        assert_eq!(self.code, 0, "{self:?}");
        self
    }

    /// Asserts that the command exited with `code`, and that its standard error contains `message`.
    #[track_caller]
    pub(crate) fn fails(self, code: i32, message: &str) -> Self {
        assert!(
            self.code == code && self.stderr.contains(message),
            "wanted {code} and {message:?}: {self:?}"
        );
        self
    }

    /// Asserts that the command succeeded, and that its standard error contains `message`.
    #[track_caller]
    pub(crate) fn warns(self, message: &str) -> Self {
        self.fails(0, message)
    }

    /// Asserts that the command's standard output contains `text`.
    #[track_caller]
    pub(crate) fn prints(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "wanted {text:?}: {self:?}");
        self
    }

    /// Parses the standard output as JSON.
    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

/// A root directory, with helpers that run commands in it. Argument strings are split at spaces.
pub(crate) struct Root {
    dir: PathBuf,
    _temp_dir: Option<TempDir>,
}

impl Root {
    /// Creates an empty root, which is deleted when this value is dropped.
    pub(crate) fn new() -> Self {
        let temp_dir = TempDir::new().unwrap();
        Self {
            dir: temp_dir.path().to_owned(),
            _temp_dir: Some(temp_dir),
        }
    }

    /// Uses an existing root that something else owns, such as the lab's kubelet.
    pub(crate) fn at(dir: &str) -> Self {
        Self {
            dir: dir.into(),
            _temp_dir: None,
        }
    }

    pub(crate) fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.dir.join(relative)
    }

    /// Writes a file in the root, and returns its path for use as an argument.
    pub(crate) fn write(&self, relative: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path(relative);
        fs::write(&path, content).unwrap();
        path.display().to_string()
    }

    /// Writes a kubeconfig with one cluster and one user, and returns its path.
    pub(crate) fn write_kubeconfig(&self, cluster: Value, user: Value) -> String {
        let config = json!({
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": cluster}],
            "users": [{"name": "a", "user": user}],
        });
        self.write("kubeconfig", config.to_string())
    }

    pub(crate) fn command(&self, args: &str) -> Command {
        let mut command = Command::new(NODEPLUG);
        command
            .args(args.split(' '))
            .env("NODEPLUG_ROOT_DIR", &self.dir);
        command
    }

    /// Runs `nodeplug` to completion.
    pub(crate) fn run(&self, args: &str) -> CommandOutput {
        CommandOutput::run(&mut self.command(args))
    }

    /// Starts `nodeplug` in the background.
    pub(crate) fn spawn(&self, args: &str) -> Process {
        Process::spawn(&mut self.command(args))
    }

    /// Starts `nodeplug run` and waits for its first scan.
    pub(crate) fn start_host(&self, flags: &str) -> Process {
        let host = self.spawn(format!("run {flags}").trim_end());
        self.wait_until_synced();
        host
    }

    /// Starts a host that writes to the API server with the lab node's own credentials.
    pub(crate) fn start_host_as_node(&self, flags: &str) -> Process {
        let kubeconfig = lab::node_kubeconfig();
        self.start_host(&format!(
            "--node-name {NODE} --kubeconfig {kubeconfig} {flags}"
        ))
    }

    /// Starts a host that writes to the API server as a pod would, with the service account of
    /// `deploy/rbac.yaml`.
    pub(crate) fn start_host_as_service_account(&self, flags: &str) -> Process {
        mount_service_account();
        let host = Process::spawn(
            self.command(format!("run --in-cluster --node-name {NODE} {flags}").trim_end())
                .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
                .env("KUBERNETES_SERVICE_PORT", "6443"),
        );
        self.wait_until_synced();
        host
    }

    fn wait_until_synced(&self) {
        eventually("the host has synced", || {
            let status = self.run("status -o json");
            status.code == 0 && status.json()["synced"] == true
        });
    }

    /// Serves a scripted plugin in the registry.
    pub(crate) fn serve(&self, file: &str, script: Script) -> FakePlugin {
        // The tests are synchronous, so the plugins need their own runtime threads.
        static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
        let _guard = RUNTIME.enter();
        script.serve(self.path("plugins_registry").join(file))
    }

    /// Returns the plugins that `status` lists.
    pub(crate) fn plugins(&self) -> Vec<Value> {
        let status = self.run("status -o json").succeeds().json();
        status["plugins"].as_array().unwrap().clone()
    }

    /// Waits until `status` lists the plugin in the given state, and returns its entry.
    #[track_caller]
    pub(crate) fn wait_for_state(&self, name: &str, state: &str) -> Value {
        let mut found = None;
        eventually(&format!("{name} is {state}"), || {
            found = self
                .plugins()
                .into_iter()
                .find(|plugin| plugin["name"] == name && plugin["state"] == state);
            found.is_some()
        });
        found.unwrap()
    }

    /// Returns the warnings that `status` lists.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let mut status = self.run("status -o json").succeeds().json();
        serde_json::from_value(status["warnings"].take()).unwrap()
    }

    /// Waits until a warning contains `text`, and returns that warning.
    #[track_caller]
    pub(crate) fn wait_for_warning(&self, text: &str) -> String {
        let mut found = None;
        eventually(&format!("a warning has {text:?}"), || {
            found = self
                .warnings()
                .into_iter()
                .find(|warning| warning.contains(text));
            found.is_some()
        });
        found.unwrap()
    }

    /// Waits until `status` lists no plugins.
    #[track_caller]
    pub(crate) fn wait_for_no_plugins(&self) {
        eventually("no plugin is listed", || self.plugins().is_empty());
    }
}

/// Stops a plugin without removing its socket, and waits until the socket refuses connections.
///
/// Dropping the plugin is not enough, because its server ends later and on another thread.
pub(crate) fn crash(plugin: FakePlugin) {
    let socket = plugin.path();
    drop(plugin);
    wait_until_stale(&socket);
}

/// Waits until a socket whose listener was dropped refuses connections. That can take a moment: if
/// another test is spawning a process, the child holds a copy of the listener until its `exec`.
pub(crate) fn wait_until_stale(socket: &Path) {
    eventually("nothing listens", || !nodeplug_wire::is_listening(socket));
}

/// Waits until a process logs the address of its HTTP server, and returns that address.
pub(crate) fn metrics_address(host: &Process) -> String {
    host.wait_for_log("address=");
    let log = host.log();
    let (_, rest) = log.split_once("address=").unwrap();
    rest.lines().next().unwrap().to_owned()
}

/// Creates the service account of `deploy/rbac.yaml`, and writes its files where a pod would find
/// them.
fn mount_service_account() {
    let rbac = repository_root().join("deploy/rbac.yaml");
    lab::kubectl(&format!("apply -f {}", rbac.display()));
    let token = lab::kubectl("create token nodeplug -n kube-system");

    // The lab has a private /run.
    let dir = Path::new("/run/secrets/kubernetes.io/serviceaccount");
    fs::create_dir_all(dir).unwrap();
    fs::write(dir.join("token"), token.trim()).unwrap();
    fs::write(dir.join("ca.crt"), lab::read_file("certs/apiserver.crt")).unwrap();
    fs::write(dir.join("namespace"), "kube-system").unwrap();
}
