//! The released commands, with their flags, defaults and environment variables.

use std::path::Path;
use std::process::Command;

use crate::fixture::{CommandOutput, NODEPLUG};

/// The flags that every command accepts.
const GLOBAL_FLAGS: &str = "--root-dir=d --device-plugin-dir=d --volume-plugin-dir=d \
    --log-format=text --log-format=json \
    --log-level=error --log-level=warn --log-level=info --log-level=debug --log-level=trace";
const OUTPUT_FLAGS: &str = "-otable -ojson -oyaml --output=json";
const CLUSTER_FLAGS: &str = "--kubeconfig=f --context=c";
const CONTROLLER_FLAGS: &str = "--controller-version=1.25 --off=aws-ebs,gce-pd --on=kubernetes.io/cinder \
    --complete=azure-disk,azure-file,portworx-volume,vsphere-volume";

/// Each command with its positional arguments, and its flags. A flag that takes a value has a
/// sample value.
const COMMANDS: &[(&str, &[&str])] = &[
    (
        "run",
        &[
            "--with-samples --metrics-address=127.0.0.1:1 --legacy-plugins-dir --max-depth=1 --max-watches=1",
            "--kubeconfig=f --in-cluster --node-name=n --resync-period=1s --orphan-grace=1m30s --force",
            "--migrated-plugins=aws-ebs,gce-pd --migrated-plugins=",
        ],
    ),
    ("status", &["-w --watch", OUTPUT_FLAGS]),
    ("wait name", &["--type=CSIPlugin --timeout=500ms"]),
    (
        "mock csi",
        &["--socket=s --name=n --node-id=i --max-volumes=1 --topology=k=v"],
    ),
    (
        "mock device",
        &["--socket=s --name=n --count=1 --unhealthy=1 --kubelet-socket"],
    ),
    ("mock dra", &["--socket=s --name=n"]),
    ("device list", &[OUTPUT_FLAGS]),
    (
        "device allocate resource",
        &["--count=1 --owner=o --wait=1s", OUTPUT_FLAGS],
    ),
    ("device release", &["--owner=o", OUTPUT_FLAGS]),
    (
        "dra prepare driver",
        &["--claim=name --claim=namespace/name:uid", OUTPUT_FLAGS],
    ),
    (
        "dra unprepare driver",
        &["--claim=name --claim=namespace/name:uid", OUTPUT_FLAGS],
    ),
    ("flex install vendor/driver file", &[]),
    (
        "flex call vendor/driver mount dir",
        &[
            "--option=k=v --secret=k=v --volume=v --fs-type=ext4 --read-only --timeout=1s",
            OUTPUT_FLAGS,
        ],
    ),
    (
        "migration status",
        &[OUTPUT_FLAGS, CLUSTER_FLAGS, CONTROLLER_FLAGS],
    ),
    (
        "migration route",
        &[
            "--node=n --pv=p",
            OUTPUT_FLAGS,
            CLUSTER_FLAGS,
            CONTROLLER_FLAGS,
        ],
    ),
    (
        "migration translate one two",
        &["--to=csi --to=in-tree", OUTPUT_FLAGS],
    ),
    (
        "doctor",
        &[
            "--cluster --host-root=d --node-name=n --run-flex-init",
            OUTPUT_FLAGS,
            CLUSTER_FLAGS,
        ],
    ),
    ("check", &["--timeout=1s", OUTPUT_FLAGS]),
    ("completions bash", &[]),
    ("completions elvish", &[]),
    ("completions fish", &[]),
    ("completions powershell", &[]),
    ("completions zsh", &[]),
];

/// A command, a flag, and what `-h` says on that flag's line.
const DEFAULTS: &[(&str, &str, &str)] = &[
    ("run", "--root-dir", "[env: NODEPLUG_ROOT_DIR="),
    ("run", "--log-format", "[env: NODEPLUG_LOG_FORMAT="),
    ("run", "--log-format", "[default: text]"),
    ("run", "--log-level", "[env: NODEPLUG_LOG_LEVEL="),
    ("run", "--log-level", "[default: info]"),
    ("run", "--max-depth", "[default: 8]"),
    ("run", "--max-watches", "[default: 256]"),
    ("run", "--resync-period", "[default: 60s]"),
    ("run", "--orphan-grace", "[default: 2m]"),
    ("status", "--output", "[default: table]"),
    ("wait", "--timeout", "[default: 30s]"),
    ("mock csi", "--name", "[default: csi.example.com]"),
    ("mock csi", "--node-id", "[default: mock-node]"),
    ("mock csi", "--max-volumes", "[default: 0]"),
    ("mock device", "--name", "[default: example.com/widget]"),
    ("mock device", "--count", "[default: 4]"),
    ("mock device", "--unhealthy", "[default: 0]"),
    ("mock dra", "--name", "[default: dra.example.com]"),
    ("device allocate", "--count", "[default: 1]"),
    ("device allocate", "--wait", "[default: 0s]"),
    ("migration translate", "--output", "[default: yaml]"),
    ("check", "--timeout", "[default: 10s]"),
];

/// The flags of every v2 release of node-driver-registrar.
const REGISTRAR_FLAGS: &str = "-csi-address=unix:///s -kubelet-registration-path=/s -plugin-registration-path=/d \
    -http-endpoint=:1 -health-port=1 -timeout=1s -mode=registration -logging-format=text -logging-format=json \
    -v=5 -version -automaxprocs -enable-pprof -logtostderr -alsologtostderr -add_dir_header -skip_headers \
    -skip_log_headers -one_output -log-text-split-stream=false -log-json-split-stream=false -log_dir=d \
    -log_file=f -log_backtrace_at=f:1 -stderrthreshold=INFO -connection-timeout=1s -log-flush-frequency=1s \
    -log_file_max_size=1 -vmodule=f=1 -log-text-info-buffer-size=0 -log-json-info-buffer-size=0";

/// Runs the program with `-h` after `arguments`. Arguments are parsed in order, so the program
/// prints its help only if it accepts all of `arguments`.
fn run_with_help_flag(arguments: &str) -> CommandOutput {
    CommandOutput::run(
        Command::new(NODEPLUG)
            .args(arguments.split_whitespace())
            .arg("-h"),
    )
}

#[test]
fn every_released_command_accepts_its_released_flags() {
    for (command, flags) in COMMANDS {
        let flags = format!("{} {GLOBAL_FLAGS}", flags.join(" "));
        for flag in flags.split_whitespace() {
            let output = run_with_help_flag(&format!("{command} {flag}"));
            assert_eq!(output.code, 0, "{command} {flag}: {output:?}");
        }
    }
}

/// If `-h` hid invalid arguments, the test above would pass regardless of which flags the program
/// accepts.
#[test]
fn invalid_arguments_fail_even_if_the_help_flag_follows_them() {
    for arguments in [
        "stats",
        "status --follow",
        "status -oxml",
        "status --watch=1",
        "wait name --type",
    ] {
        run_with_help_flag(arguments).fails(2, "");
    }
}

/// Returns the `-h` text for a flag that takes a value, joined into one line.
fn help_entry(command: &str, flag: &str) -> String {
    let help = run_with_help_flag(command).succeeds().stdout;
    let (_, options) = help.split_once("Options:").unwrap();
    let (_, rest) = options.split_once(&format!("{flag} <")).unwrap();

    // An entry continues until a line starts with another flag.
    let lines = rest
        .lines()
        .take_while(|line| !line.trim_start().starts_with('-'));
    let words: Vec<_> = lines.flat_map(str::split_whitespace).collect();
    words.join(" ")
}

#[test]
fn released_defaults_and_environment_variables_are_unchanged() {
    for (command, flag, expected) in DEFAULTS {
        let entry = help_entry(command, flag);
        assert!(entry.contains(expected), "{command} {flag}: {entry}");
    }
}

#[test]
fn the_registrar_accepts_its_released_flags() {
    let registrar = Path::new(NODEPLUG).with_file_name("nodeplug-registrar");
    // In this mode, the registrar parses its flags and exits at once.
    let probe = [
        "-kubelet-registration-path=/s",
        "-mode=kubelet-registration-probe",
    ];
    for flag in REGISTRAR_FLAGS.split_whitespace() {
        let output = CommandOutput::run(Command::new(&registrar).arg(flag).args(probe));
        assert_eq!(output.code, 0, "{flag}: {output:?}");
    }
}
