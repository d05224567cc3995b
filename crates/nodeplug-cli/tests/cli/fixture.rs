use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use nodeplug_testkit::isolation::repository;
use nodeplug_testkit::lab::{self, NODE};
use nodeplug_testkit::{Fake, Process, Script, eventually};
use serde_json::Value;
use tempfile::TempDir;
use tokio::runtime::Runtime;

pub(crate) const NODEPLUG: &str = env!("CARGO_BIN_EXE_nodeplug");

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Ran {
    pub(crate) fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code().unwrap(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    #[track_caller]
    pub(crate) fn ok(self) -> Self {
        assert_eq!(self.code, 0, "{self:?}");
        self
    }

    #[track_caller]
    pub(crate) fn fails(self, code: i32, message: &str) -> Self {
        assert!(
            self.code == code && self.stderr.contains(message),
            "wanted {code} and {message:?}: {self:?}"
        );
        self
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

/// A root directory, and commands that use it. Arguments are split at spaces.
pub(crate) struct Root {
    dir: PathBuf,
    _temporary: Option<TempDir>,
}

impl Root {
    pub(crate) fn new() -> Self {
        let temporary = TempDir::new().unwrap();
        Self {
            dir: temporary.path().to_owned(),
            _temporary: Some(temporary),
        }
    }

    pub(crate) fn at(dir: &str) -> Self {
        Self {
            dir: dir.into(),
            _temporary: None,
        }
    }

    pub(crate) fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.dir.join(relative)
    }

    pub(crate) fn command(&self, args: &str) -> Command {
        let mut command = Command::new(NODEPLUG);
        command
            .args(args.split(' '))
            .env("NODEPLUG_ROOT_DIR", &self.dir);
        command
    }

    pub(crate) fn run(&self, args: &str) -> Ran {
        Ran::of(&mut self.command(args))
    }

    pub(crate) fn spawn(&self, args: &str) -> Process {
        Process::spawn(&mut self.command(args))
    }

    /// Starts `nodeplug run` and waits for its first scan.
    pub(crate) fn host(&self, flags: &str) -> Process {
        self.synced(self.spawn(format!("run {flags}").trim_end()))
    }

    fn synced(&self, host: Process) -> Process {
        eventually("the host has synced", || {
            self.run("status -o json")
                .stdout
                .contains("\"synced\": true")
        });
        host
    }

    pub(crate) fn plugins(&self) -> Vec<Value> {
        self.run("status -o json").ok().json()["plugins"]
            .as_array()
            .unwrap()
            .clone()
    }

    #[track_caller]
    pub(crate) fn expect(&self, name: &str, state: &str) -> Value {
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

    #[track_caller]
    pub(crate) fn expect_no_plugins(&self) {
        eventually("no plugin is listed", || self.plugins().is_empty());
    }
}

/// The address from a program's line about its HTTP server.
pub(crate) fn metrics_address(host: &Process) -> String {
    host.wait_for_log("address=");
    host.log()
        .split_once("address=")
        .unwrap()
        .1
        .lines()
        .next()
        .unwrap()
        .to_owned()
}

impl Root {
    /// Starts a host that publishes under the lab node's own identity.
    pub(crate) fn node_host(&self, flags: &str) -> Process {
        self.host(&format!(
            "--node-name {NODE} --kubeconfig {} {flags}",
            std::env::var("NODE_KUBECONFIG").unwrap()
        ))
    }

    /// Starts a host that publishes as a pod would, under the service account that the docs give.
    pub(crate) fn service_account_host(&self, flags: &str) -> Process {
        lab::kubectl(&format!(
            "apply -f {}",
            repository().join("deploy/rbac.yaml").display()
        ));
        // The lab has a /run of its own.
        let secrets = Path::new("/run/secrets/kubernetes.io/serviceaccount");
        std::fs::create_dir_all(secrets).unwrap();
        let token = lab::kubectl("create token nodeplug -n kube-system");
        for (file, content) in [
            ("token", token.trim()),
            ("ca.crt", &lab::file("certs/apiserver.crt")),
            ("namespace", "kube-system"),
        ] {
            std::fs::write(secrets.join(file), content).unwrap();
        }
        let mut command = self.command(&format!("run --in-cluster --node-name {NODE} {flags}"));
        self.synced(Process::spawn(
            command
                .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
                .env("KUBERNETES_SERVICE_PORT", "6443"),
        ))
    }

    /// Serves a scripted plugin in the registry.
    pub(crate) fn serve(&self, file: &str, script: Script) -> Fake {
        static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
        let _inside = RUNTIME.enter();
        script.serve(self.path("plugins_registry").join(file))
    }
}
