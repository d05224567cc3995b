//! A running kubelet's settings, from its command line and its configuration files.
#![expect(
    clippy::disallowed_methods,
    reason = "it runs on a thread for the disk"
)]

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::host_root::HostRoot;

/// The root of a kubelet that has no `--root-dir`.
pub(crate) const DEFAULT_ROOT: &str = "/var/lib/kubelet";

/// A running kubelet, or a program that has one built in.
#[derive(Debug)]
pub(crate) struct Kubelet {
    pub(crate) uid: u32,
    args: Vec<String>,
}

impl Kubelet {
    /// Reads a directory in `proc`. `None` means that the process is no kubelet, or has ended.
    pub(crate) fn of_process(process: &Path, host: &HostRoot) -> Option<Self> {
        let uid = process.metadata().ok()?.uid();
        let command_line = fs::read(process.join("cmdline")).ok()?;
        let args: Vec<String> = String::from_utf8_lossy(&command_line)
            .split('\0')
            .map(String::from)
            .collect();

        let program = Path::new(args.first()?).file_name()?.to_str()?;
        match program {
            "kubelet" => Some(Self { uid, args }),
            // MicroK8s runs all components in one process, with each one's flags in a file.
            "kubelite" => {
                let file = flag(&args, "kubelet-args-file")?;
                let text = fs::read_to_string(host.resolve(file)).ok()?;
                let args = text
                    .split_whitespace()
                    .map(|word| word.replace('"', ""))
                    .collect();
                Some(Self { uid, args })
            }
            _ => None,
        }
    }

    /// Its root. `None` means that it has a `--root-dir` whose value cannot be read.
    pub(crate) fn root(&self) -> Option<&Path> {
        if let Some(root) = flag(&self.args, "root-dir") {
            return Some(Path::new(root));
        }
        if self.args.iter().any(|arg| arg.starts_with("--root-dir")) {
            return None;
        }
        Some(Path::new(DEFAULT_ROOT))
    }

    /// The name of its Node.
    pub(crate) fn node_name(&self) -> String {
        let system = rustix::system::uname();
        let hostname = system.nodename().to_string_lossy();
        let name = flag(&self.args, "hostname-override").unwrap_or(&hostname);
        // The kubelet does the same to either name.
        name.trim().to_lowercase()
    }

    pub(crate) fn kubeconfig(&self) -> Option<&Path> {
        flag(&self.args, "kubeconfig").map(Path::new)
    }

    /// The directory of Flexvolume drivers, if it sets one.
    pub(crate) fn volume_plugin_dir(&self, host: &HostRoot) -> Option<PathBuf> {
        if let Some(dir) = flag(&self.args, "volume-plugin-dir") {
            return Some(dir.into());
        }
        let files = self.config_files(host);
        files
            .iter()
            .rev()
            .find_map(|file| volume_plugin_dir_in(file))
    }

    /// Its configuration file, and then its drop-in files. A later file overrides an earlier one.
    fn config_files(&self, host: &HostRoot) -> Vec<PathBuf> {
        let mut files = Vec::new();
        if let Some(file) = flag(&self.args, "config") {
            files.push(host.resolve(file));
        }

        if let Some(dir) = flag(&self.args, "config-dir")
            && let Ok(entries) = fs::read_dir(host.resolve(dir))
        {
            let mut drop_ins: Vec<_> = entries
                .flatten()
                .map(|entry| entry.path())
                .filter(|file| file.extension() == Some("conf".as_ref()))
                .collect();
            drop_ins.sort();
            files.extend(drop_ins);
        }
        files
    }
}

fn volume_plugin_dir_in(config_file: &Path) -> Option<PathBuf> {
    let text = fs::read_to_string(config_file).ok()?;
    let config: Value = serde_saphyr::from_str(&text).ok()?;
    config["volumePluginDir"].as_str().map(PathBuf::from)
}

/// The value of the last `--name VALUE` or `--name=VALUE`.
fn flag<'a>(args: &'a [String], name: &str) -> Option<&'a str> {
    for (index, arg) in args.iter().enumerate().rev() {
        let Some(arg) = arg.strip_prefix("--") else {
            continue;
        };
        let (key, value) = match arg.split_once('=') {
            Some((key, value)) => (key, Some(value)),
            None => (arg, args.get(index + 1).map(String::as_str)),
        };
        // The kubelet takes underscores in a flag's name for hyphens.
        if key.replace('_', "-") != name {
            continue;
        }

        // MicroK8s leaves variables in its files, and we do not know their values.
        return value.filter(|value| !value.is_empty() && !value.contains('$'));
    }
    None
}

#[cfg(test)]
mod tests {
    use super::super::host_root::fake::FakeHost;
    use super::*;

    fn running(host: &FakeHost, command: &str) -> Option<Kubelet> {
        host.process(command);
        Kubelet::of_process(&host.path("/proc/7"), &host.root())
    }

    fn root_of(command: &str) -> Option<PathBuf> {
        let kubelet = running(&FakeHost::new(), command).unwrap();
        kubelet.root().map(PathBuf::from)
    }

    #[test]
    fn another_program_is_no_kubelet() {
        assert!(running(&FakeHost::new(), "/bin/less kubelet").is_none());
    }

    #[test]
    fn a_flag_has_several_spellings() {
        for flag in ["--root-dir /a_b", "--root-dir=/a_b", "--root_dir=/a_b"] {
            let root = root_of(&format!("/usr/bin/kubelet {flag} --v=2"));
            assert_eq!(root, Some("/a_b".into()), "{flag}");
        }
    }

    #[test]
    fn the_last_of_a_repeated_flag_wins() {
        let root = root_of("kubelet --root-dir=/a --root-dir=/b");
        assert_eq!(root, Some("/b".into()));
    }

    #[test]
    fn with_no_flag_the_root_is_the_default() {
        assert_eq!(root_of("kubelet --v=2"), Some(DEFAULT_ROOT.into()));
    }

    #[test]
    fn a_root_with_a_variable_in_it_is_unknown() {
        assert_eq!(root_of("kubelet --root-dir=${SNAP_COMMON}/kubelet"), None);
    }

    #[test]
    fn kubelite_has_the_kubelets_flags_in_a_file() {
        let host = FakeHost::new();
        host.file("/args", "--v=2\n--root-dir=\"/snap\"\n");
        let kubelet = running(&host, "kubelite --kubelet-args-file=/args").unwrap();
        assert_eq!(kubelet.root(), Some(Path::new("/snap")));
    }

    #[test]
    fn the_nodes_name_is_in_lower_case() {
        let kubelet = running(&FakeHost::new(), "kubelet --hostname-override=Node-A").unwrap();
        assert_eq!(kubelet.node_name(), "node-a");
    }

    #[test]
    fn a_flag_overrides_the_last_drop_in_which_overrides_the_configuration() {
        let host = FakeHost::new();
        host.file("/config", "volumePluginDir: /from-config");
        host.file("/drop-ins/1.conf", "volumePluginDir: /from-first");
        host.file("/drop-ins/2.conf", "volumePluginDir: /from-second");
        host.file("/drop-ins/3.conf", "maxPods: 5");
        host.file("/drop-ins/4.bak", "volumePluginDir: /from-backup");

        for (flags, expected) in [
            ("", "/from-config"),
            ("--config-dir /drop-ins", "/from-second"),
            ("--config-dir /drop-ins --volume-plugin-dir /flag", "/flag"),
        ] {
            let kubelet = running(&host, &format!("kubelet --config /config {flags}")).unwrap();
            assert_eq!(
                kubelet.volume_plugin_dir(&host.root()),
                Some(expected.into())
            );
        }
    }
}
