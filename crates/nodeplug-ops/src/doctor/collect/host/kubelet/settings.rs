//! A running kubelet's settings, from its command line and its configuration files.
#![expect(clippy::disallowed_methods, reason = "this runs on a blocking thread")]

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::Deserialize;

use crate::doctor::collect::host::host_root::HostRoot;
use crate::doctor::facts::host::DEFAULT_ROOT;
use nodeplug_util::procfs::Process;

#[derive(Debug, Default)]
pub(crate) struct Settings {
    args: Vec<String>,
    pub(crate) kubeconfig: Option<PathBuf>,
    /// The directory of Flexvolume drivers, if it is configured.
    pub(crate) volume_plugin_dir: Option<PathBuf>,
    /// The feature gates that are set explicitly.
    pub(crate) feature_gates: BTreeMap<String, bool>,
    /// The configuration files and directories that could not be read, each with its error.
    pub(crate) unread: Vec<(PathBuf, String)>,
}

/// The fields of a `KubeletConfiguration` that `doctor` needs.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ConfigFile {
    volume_plugin_dir: Option<PathBuf>,
    feature_gates: Option<BTreeMap<String, bool>>,
}

pub(super) fn is_named_kubelet(args: &[String]) -> bool {
    matches!(program_name(args), Some("kubelet" | "kubelite"))
}

fn program_name(args: &[String]) -> Option<&str> {
    Path::new(args.first()?).file_name()?.to_str()
}

impl Settings {
    /// Reads the settings of a process that is known to contain a kubelet. Returns `None` if the
    /// process's arguments are not kubelet flags.
    pub(super) fn read(process: &Process, view: &HostRoot) -> Option<Self> {
        let args = kubelet_args(process, view)?;
        let path_flag = |name| Some(process.absolute_path(Path::new(flag_value(&args, name)?)));
        let mut settings = Self {
            kubeconfig: path_flag("kubeconfig"),
            ..Self::default()
        };

        // A later file overrides an earlier one, and a flag overrides them all.
        if let Some(file) = path_flag("config") {
            settings.read_file(&file, view);
        }
        if let Some(dir) = path_flag("config-dir") {
            settings.read_drop_ins(&dir, view);
        }
        if let Some(dir) = path_flag("volume-plugin-dir") {
            settings.volume_plugin_dir = Some(dir);
        }
        for list in flag_values(&args, "feature-gates") {
            settings
                .feature_gates
                .extend(list.split(',').filter_map(parse_feature_gate));
        }

        settings.args = args;
        Some(settings)
    }

    /// Returns the root directory, or `None` if the value of `--root-dir` cannot be determined.
    pub(super) fn root(&self) -> Option<&Path> {
        if flag_values(&self.args, "root-dir").is_empty() {
            return Some(Path::new(DEFAULT_ROOT));
        }
        flag_value(&self.args, "root-dir").map(Path::new)
    }

    pub(super) fn hostname_override(&self) -> Option<&str> {
        flag_value(&self.args, "hostname-override")
    }

    /// Reads the drop-in files as the kubelet does: recursively, sorted by name, and without
    /// following symlinks to directories.
    fn read_drop_ins(&mut self, dir: &Path, view: &HostRoot) {
        let mut entries = match fs::read_dir(view.resolve(dir)) {
            Ok(entries) => Vec::from_iter(entries.flatten()),
            Err(error) => {
                self.unread.push((dir.to_owned(), error.to_string()));
                return;
            }
        };
        entries.sort_by_key(fs::DirEntry::file_name);

        for entry in entries {
            let path = dir.join(entry.file_name());
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.read_drop_ins(&path, view);
            } else if path.extension() == Some("conf".as_ref()) {
                self.read_file(&path, view);
            }
        }
    }

    fn read_file(&mut self, file: &Path, view: &HostRoot) {
        let config = match parse_file(&view.resolve(file)) {
            Ok(config) => config,
            Err(error) => {
                self.unread.push((file.to_owned(), error.to_string()));
                return;
            }
        };
        if let Some(dir) = config.volume_plugin_dir {
            // A relative path is relative to the directory of the file that sets it.
            self.volume_plugin_dir = Some(file.parent().unwrap_or(file).join(dir));
        }
        self.feature_gates
            .extend(config.feature_gates.unwrap_or_default());
    }
}

fn parse_file(file: &Path) -> io::Result<ConfigFile> {
    let text = fs::read_to_string(file)?;
    // The parser's own message would quote the file, which may hold credentials.
    let config: Option<ConfigFile> = serde_saphyr::from_str(&text)
        .map_err(|_| io::Error::other("the file is not a KubeletConfiguration in YAML or JSON"))?;
    Ok(config.unwrap_or_default())
}

fn kubelet_args(process: &Process, view: &HostRoot) -> Option<Vec<String>> {
    let args = process.args();

    // MicroK8s runs all Kubernetes components in one process, `kubelite`, which reads each
    // component's flags from a separate file.
    if let Some(file) = flag_value(&args, "kubelet-args-file") {
        let text = fs::read_to_string(view.resolve(file)).ok()?;
        let environment = process.environment();
        let lines = text
            .lines()
            .filter(|line| !line.trim_start().starts_with('#'));
        let words = lines.flat_map(str::split_whitespace);
        return Some(
            words
                .map(|word| expand_variables(&word.replace('"', ""), &environment))
                .collect(),
        );
    }

    // For a program with another name, `--kubeconfig` shows that its arguments are kubelet flags.
    // k3s has no `--kubeconfig`, and its own flags, such as `--config`, mean something else.
    if program_name(&args) == Some("kubelet") || flag_value(&args, "kubeconfig").is_some() {
        return Some(args);
    }
    None
}

/// Expands `${NAME}` and `$NAME`. Variables that are not set are left as they are.
fn expand_variables(word: &str, environment: &HashMap<String, String>) -> String {
    let mut parts = word.split('$');
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (name, rest) = match part.strip_prefix('{') {
            Some(braced) => braced.split_once('}').unwrap_or_default(),
            None => {
                let end = part.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
                part.split_at(end.unwrap_or(part.len()))
            }
        };
        match environment.get(name) {
            Some(value) => expanded.extend([value, rest]),
            None => expanded.extend(["$", part]),
        }
    }
    expanded
}

/// Parses `Name=true`, accepting the same spellings of true as Go.
fn parse_feature_gate(setting: &str) -> Option<(String, bool)> {
    let (name, value) = setting.split_once('=')?;
    let is_enabled = matches!(value.trim(), "1" | "t" | "T" | "true" | "True" | "TRUE");
    Some((name.trim().to_owned(), is_enabled))
}

/// Returns the value of the last `--name VALUE` or `--name=VALUE`. Returns `None` if the value is
/// empty or contains an unexpanded variable.
fn flag_value<'a>(args: &'a [String], name: &str) -> Option<&'a str> {
    let value = flag_values(args, name).pop()?;
    if value.is_empty() || value.contains('$') {
        return None;
    }
    Some(value)
}

fn flag_values<'a>(args: &'a [String], name: &str) -> Vec<&'a str> {
    let mut values = Vec::new();
    for (index, arg) in args.iter().enumerate() {
        let Some(arg) = arg.strip_prefix("--") else {
            continue;
        };
        let next = args.get(index + 1).map_or("", String::as_str);
        let (key, value) = arg.split_once('=').unwrap_or((arg, next));
        // The kubelet treats underscores in a flag's name as hyphens.
        if key.replace('_', "-") == name {
            values.push(value);
        }
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::collect::host::host_root::fake::FakeHost;

    fn read_settings(host: &FakeHost, command: &str) -> Settings {
        host.add_process(command);
        Settings::read(&Process::from_dir(host.path("/proc/7")), &host.root()).unwrap()
    }

    fn root_from_command(command: &str) -> Option<PathBuf> {
        read_settings(&FakeHost::new(), command)
            .root()
            .map(PathBuf::from)
    }

    #[test]
    fn every_spelling_of_a_flag_is_accepted() {
        for flag in ["--root-dir /a_b", "--root-dir=/a_b", "--root_dir=/a_b"] {
            let root = root_from_command(&format!("/usr/bin/kubelet {flag} --v=2"));
            assert_eq!(root, Some("/a_b".into()), "{flag}");
        }
    }

    #[test]
    fn the_last_of_a_repeated_flag_wins() {
        let root = root_from_command("kubelet --root-dir=/a --root-dir=/b");
        assert_eq!(root, Some("/b".into()));
    }

    #[test]
    fn with_no_flag_the_root_is_the_default() {
        assert_eq!(
            root_from_command("kubelet --v=2"),
            Some(DEFAULT_ROOT.into())
        );
    }

    #[test]
    fn a_root_with_a_variable_that_is_not_set_is_unknown() {
        assert_eq!(
            root_from_command("kubelet --root-dir=${SNAP_COMMON}/kubelet"),
            None
        );
    }

    #[test]
    fn kubelite_flags_are_read_from_a_file_and_expanded_from_its_environment() {
        let host = FakeHost::new();
        host.write_file("/args", "--root-dir=\"${A}/$B_2/c\"\n# --root-dir=/old\n");
        host.write_file("/proc/7/environ", "A=/snap\0B_2=b\0");

        let settings = read_settings(&host, "kubelite --kubelet-args-file=/args");

        assert_eq!(settings.root(), Some(Path::new("/snap/b/c")));
    }

    #[test]
    fn a_flag_overrides_the_last_drop_in_which_overrides_the_configuration() {
        let host = FakeHost::new();
        host.write_file("/etc/config", "volumePluginDir: beside");
        host.write_file("/drop-ins/1.conf", "volumePluginDir: /from-first");
        host.write_file("/drop-ins/2/deep/a.conf", "volumePluginDir: /from-deep");
        host.write_file("/drop-ins/3.conf", "maxPods: 5");
        host.write_file("/drop-ins/4.bak", "volumePluginDir: /from-backup");

        for (flags, expected) in [
            ("", "/etc/beside"),
            ("--config-dir /drop-ins", "/from-deep"),
            ("--config-dir /drop-ins --volume-plugin-dir /flag", "/flag"),
        ] {
            let settings = read_settings(&host, &format!("kubelet --config /etc/config {flags}"));
            assert_eq!(settings.volume_plugin_dir, Some(expected.into()));
        }
    }

    #[test]
    fn feature_gates_from_files_and_flags_are_merged() {
        let host = FakeHost::new();
        host.write_file("/config", "featureGates: {A: true, B: true, C: true}");
        host.write_file("/elsewhere", r#"{"featureGates": {"B": false}}"#);
        host.create_symlink("/d/1.conf", "/elsewhere");

        let flags = "--config=/config --config-dir=/d --feature-gates=C=false --feature-gates=D=1";
        let gates = read_settings(&host, &format!("kubelet {flags}")).feature_gates;

        assert_eq!(
            Vec::from_iter(gates.into_values()),
            [true, false, false, true]
        );
    }

    #[test]
    fn an_unreadable_config_file_is_recorded() {
        let settings = read_settings(&FakeHost::new(), "kubelet --config=/gone");
        assert_eq!(settings.unread[0].0, Path::new("/gone"));
    }
}
