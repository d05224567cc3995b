//! Formats the host's status as human-readable text.

use std::time::SystemTime;

use crate::control::status::{CsiNodeInfo, PluginRow, Status};
use crate::root::Root;
use crate::terminal::output::{self, DIMMED, ERROR, SUCCESS, WARN, paint, paragraph_with_width};

/// The width to use when the output is not a terminal.
const DEFAULT_WIDTH: usize = 80;

/// Renders a table of the plugins, followed by the CSI drivers' node info, the errors and the
/// warnings.
pub(super) fn render(status: &Status, root: &Root) -> String {
    let width = output::terminal_width().unwrap_or(DEFAULT_WIDTH);
    let mut text = if status.plugins.is_empty() {
        let registry = root.registry_dir();
        let hint = format!(
            "No plugins yet in {}/. Try `nodeplug mock csi`.",
            registry.display()
        );
        paragraph_with_width(width, "", &hint)
    } else {
        plugin_table(&status.plugins, root, width)
    };

    for plugin in &status.plugins {
        if let Some(info) = &plugin.node_info {
            text += &render_node_info(plugin, info, width);
        }
    }
    text += &render_errors(status, root, width);
    for warning in &status.warnings {
        text += "\n";
        text += &paragraph_with_width(width, &paint(WARN, "warning: "), warning);
    }
    text
}

/// Renders the table. The FILE column is omitted if it does not fit; the JSON output and the error
/// messages still show the files.
fn plugin_table(plugins: &[PluginRow], root: &Root, width: usize) -> String {
    let rows_with_files = plugins.iter().map(|plugin| {
        let [kind, name, state, age] = plugin_cells(plugin, "-");
        [kind, name, state, age, short_path(plugin, root).into()]
    });
    let header = ["TYPE", "NAME", "STATE", "AGE", "FILE"];
    let wide_table = output::table_with_width(usize::MAX, header, rows_with_files);
    if wide_table
        .lines()
        .all(|line| textwrap::core::display_width(line) <= width)
    {
        return wide_table;
    }

    let rows = plugins
        .iter()
        .map(|plugin| plugin_cells(plugin, short_path(plugin, root)));
    output::table_with_width(width, ["TYPE", "NAME", "STATE", "AGE"], rows)
}

fn plugin_cells(plugin: &PluginRow, default_name: &str) -> [String; 4] {
    [
        plugin.kind.as_deref().unwrap_or("-").into(),
        plugin.name.as_deref().unwrap_or(default_name).into(),
        styled_state(plugin),
        format_age(&plugin.since),
    ]
}

fn render_node_info(plugin: &PluginRow, info: &CsiNodeInfo, width: usize) -> String {
    let segments = info.topology.iter();
    let segments: Vec<_> = segments
        .map(|(key, value)| format!("{key}={value}"))
        .collect();
    let topology = if segments.is_empty() {
        "none".into()
    } else {
        segments.join(", ")
    };
    let limit = match info.max_volumes {
        Some(1) => "1 volume".into(),
        Some(count) => format!("{count} volumes"),
        None => "none".into(),
    };

    let mut text = format!("\n{}:\n", plugin.name.as_deref().unwrap_or_default());
    text += &paragraph_with_width(width, "  node ID:  ", &info.node_id);
    text += &paragraph_with_width(width, "  topology: ", &topology);
    text += &paragraph_with_width(width, "  limit:    ", &limit);
    text
}

/// Renders each distinct error once, below the plugins that have it. During an API server outage,
/// every CSI driver has the same error.
fn render_errors(status: &Status, root: &Root, width: usize) -> String {
    let mut failed: Vec<_> = status
        .plugins
        .iter()
        .filter(|plugin| plugin.error.is_some())
        .collect();
    failed.sort_by_key(|plugin| &plugin.error);

    let mut text = String::new();
    for with_same_error in failed.chunk_by(|a, b| a.error == b.error) {
        text += "\n";
        let mut error = "";
        for plugin in with_same_error {
            let heading = format!("{} is {}:", short_path(plugin, root), styled_state(plugin));
            text += &paragraph_with_width(width, "", &heading);
            error = plugin.error.as_deref().unwrap_or_default();
        }
        if status.warnings.iter().any(|warning| warning == error) {
            error = "see the warning below";
        }
        text += &paragraph_with_width(width, "  ", error);
    }
    text
}

/// Returns the path of a plugin's socket or executable, relative to the registry or the Flexvolume
/// directory if it is inside one of them.
fn short_path<'a>(plugin: &'a PluginRow, root: &Root) -> &'a str {
    for dir in [&root.registry_dir(), &root.volume_plugin_dir] {
        if let Some(rest) = plugin.path.strip_prefix(&format!("{}/", dir.display())) {
            return rest;
        }
    }
    &plugin.path
}

fn styled_state(plugin: &PluginRow) -> String {
    let state = plugin.state.as_str();
    match state {
        "registered" if !plugin.active => paint(SUCCESS, "standby"),
        "registered" => paint(SUCCESS, state),
        "pending" => paint(WARN, state),
        "ignored" => paint(DIMMED, state),
        _ => paint(ERROR, state),
    }
}

/// Formats the time that has elapsed since an RFC 3339 timestamp. It uses the largest unit that
/// gives a value of at least 2, so 90 seconds is `90s` and 120 seconds is `2m`.
fn format_age(since: &str) -> String {
    const MINUTE: u64 = 60;
    const HOUR: u64 = 60 * MINUTE;
    const DAY: u64 = 24 * HOUR;

    let since = humantime::parse_rfc3339(since).unwrap_or_else(|_| SystemTime::now());
    let seconds = since.elapsed().unwrap_or_default().as_secs();
    if seconds < 2 * MINUTE {
        format!("{seconds}s")
    } else if seconds < 2 * HOUR {
        format!("{}m", seconds / MINUTE)
    } else if seconds < 2 * DAY {
        format!("{}h", seconds / HOUR)
    } else {
        format!("{}d", seconds / DAY)
    }
}
