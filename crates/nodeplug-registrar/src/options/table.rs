//! The flags of every v2 release of node-driver-registrar, and the help text.

use crate::go_flags::Kind;

struct Flag {
    name: &'static str,
    kind: Kind,
    help: &'static str,
}

/// The flags that do something here, in the order of the help text.
const WITH_EFFECT: &[Flag] = &[
    Flag {
        name: "csi-address",
        kind: Kind::Text,
        help: "The driver's socket in this container (default /run/csi/socket)",
    },
    Flag {
        name: "kubelet-registration-path",
        kind: Kind::Text,
        help: "The driver's socket as the host sees it (required)",
    },
    Flag {
        name: "plugin-registration-path",
        kind: Kind::Text,
        help: "Where the kubelet's plugins_registry is mounted (default /registration)",
    },
    Flag {
        name: "http-endpoint",
        kind: Kind::Text,
        help: "Serve /healthz, /healthz/driver and /readyz here, such as :9809",
    },
    Flag {
        name: "health-port",
        kind: Kind::Integer,
        help: "The older form of -http-endpoint",
    },
    Flag {
        name: "timeout",
        kind: Kind::Duration,
        help: "The deadline of a health check's call (default 1s)",
    },
    Flag {
        name: "mode",
        kind: Kind::Text,
        help: "kubelet-registration-probe exits 0 at once; any other value runs normally",
    },
    Flag {
        name: "logging-format",
        kind: Kind::Text,
        help: "text or json",
    },
    Flag {
        name: "v",
        kind: Kind::Level,
        help: "From 4 on, log more",
    },
    Flag {
        name: "version",
        kind: Kind::Bool,
        help: "Print the version",
    },
];

/// Upstream refuses these unless they are off, since they need a feature gate that it has no flag
/// for.
pub(super) const GATED: [&str; 4] = [
    "log-text-split-stream",
    "log-json-split-stream",
    "log-text-info-buffer-size",
    "log-json-info-buffer-size",
];

/// What the flag `name` takes, or `None` if no release of upstream has it.
pub(super) fn kind_of(name: &str) -> Option<Kind> {
    match WITH_EFFECT.iter().find(|flag| flag.name == name) {
        Some(flag) => Some(flag.kind),
        None => kind_of_ignored(name),
    }
}

/// Whether `name` is accepted only so that manifests written for upstream keep working.
pub(super) fn is_ignored(name: &str) -> bool {
    kind_of_ignored(name).is_some()
}

fn kind_of_ignored(name: &str) -> Option<Kind> {
    let kind = match name {
        "automaxprocs" => Kind::BoolOrEmpty,
        "enable-pprof"
        | "logtostderr"
        | "alsologtostderr"
        | "add_dir_header"
        | "skip_headers"
        | "skip_log_headers"
        | "one_output"
        | "log-text-split-stream"
        | "log-json-split-stream" => Kind::Bool,
        "log_dir" | "log_file" | "log_backtrace_at" | "stderrthreshold" => Kind::Text,
        "connection-timeout" | "log-flush-frequency" => Kind::Duration,
        "log_file_max_size" => Kind::Integer,
        "vmodule" => Kind::Levels,
        "log-text-info-buffer-size" | "log-json-info-buffer-size" => Kind::Quantity,
        _ => return None,
    };
    Some(kind)
}

pub(crate) fn usage() -> String {
    let mut text = String::from("Registers a CSI driver with the kubelet.\n\n");
    for Flag { name, help, .. } in WITH_EFFECT {
        text.push_str(&format!("  -{name}\n        {help}\n"));
    }
    text.push_str("\nThe other flags of node-driver-registrar are accepted and have no effect.");
    text
}
