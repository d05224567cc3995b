//! Defines the flags that a sidecar accepts, and builds its help text.

use crate::go_flags::Kind;

pub(crate) struct Flag {
    pub(crate) name: &'static str,
    pub(crate) kind: Kind,
    pub(crate) help: &'static str,
}

/// The flags of one upstream sidecar, across all of its v2 releases. The flags that both sidecars
/// share are not included.
pub(crate) struct FlagTable {
    /// The first line of the help text.
    pub(crate) summary: &'static str,
    pub(crate) upstream_name: &'static str,
    /// The flags that have an effect, in the order of the help text.
    pub(crate) supported: &'static [Flag],
    /// The flags that are accepted only so that manifests written for upstream keep working.
    pub(crate) ignored: &'static [(&'static str, Kind)],
}

/// The flags that have an effect in both sidecars.
const COMMON_FLAGS: &[Flag] = &[
    Flag {
        name: "csi-address",
        kind: Kind::Text,
        help: "The driver's socket in this container (default /run/csi/socket)",
    },
    Flag {
        name: "logging-format",
        kind: Kind::Text,
        help: "The log format: text or json",
    },
    Flag {
        name: "v",
        kind: Kind::Level,
        help: "The log verbosity; 4 or higher enables debug messages",
    },
];

/// Upstream rejects these flags unless they are off. They require a feature gate, and upstream has
/// no flag that enables that gate.
pub(super) const FEATURE_GATED_FLAGS: [&str; 4] = [
    "log-text-split-stream",
    "log-json-split-stream",
    "log-text-info-buffer-size",
    "log-json-info-buffer-size",
];

impl FlagTable {
    /// Returns the value type of the flag `name`, or `None` if no upstream release has that flag.
    pub(super) fn flag_kind(&self, name: &str) -> Option<Kind> {
        match self.supported_flags().find(|flag| flag.name == name) {
            Some(flag) => Some(flag.kind),
            None => self.ignored_flag_kind(name),
        }
    }

    pub(super) fn is_ignored(&self, name: &str) -> bool {
        self.ignored_flag_kind(name).is_some()
    }

    pub(crate) fn usage(&self) -> String {
        let mut text = format!("{}\n\n", self.summary);
        for Flag { name, help, .. } in self.supported_flags() {
            text += &format!("  -{name}\n        {help}\n");
        }
        let upstream = self.upstream_name;
        text + &format!("\nThe other flags of {upstream} are accepted and have no effect.")
    }

    fn supported_flags(&self) -> impl Iterator<Item = &Flag> {
        self.supported.iter().chain(COMMON_FLAGS)
    }

    fn ignored_flag_kind(&self, name: &str) -> Option<Kind> {
        match self.ignored.iter().find(|(ignored, _)| *ignored == name) {
            Some((_, kind)) => Some(*kind),
            None => common_ignored_flag_kind(name),
        }
    }
}

/// Returns the value type of a flag that both sidecars accept and ignore.
fn common_ignored_flag_kind(name: &str) -> Option<Kind> {
    let kind = match name {
        "automaxprocs" => Kind::BoolOrEmpty,
        "logtostderr"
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
        "vmodule" => Kind::ModuleLevels,
        "log-text-info-buffer-size" | "log-json-info-buffer-size" => Kind::Quantity,
        _ => return None,
    };
    Some(kind)
}
