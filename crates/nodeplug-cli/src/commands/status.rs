//! `nodeplug status`: lists the running host's plugins, once or after each change.

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::SystemTime;

use crate::control::Client;
use crate::control::status::{PluginRow, Status};
use crate::root::Root;
use crate::terminal::output::{
    self, BAD, Format, GOOD, Output, QUIET, WARN, paint, paragraph, warning_paragraphs,
};

/// Moves a terminal's cursor to the top, and erases the screen.
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Print again after each change. JSON then has one status on each line
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    output: Output,
}

pub(crate) async fn run(args: Args, root: Root) -> anyhow::Result<ExitCode> {
    let client = Client::connect(&root).await?;
    if args.watch {
        return watch(client, args.output.format, &root).await;
    }
    let status = client.status().await?;
    args.output.print(&status, |status| render(status, &root))?;
    Ok(ExitCode::SUCCESS)
}

/// Prints each status, until the host stops or standard output is closed.
async fn watch(client: Client, format: Format, root: &Root) -> anyhow::Result<ExitCode> {
    let mut statuses = client.watch_status().await?;
    loop {
        let status = statuses.next().await?;
        let text = match format {
            Format::Json => serde_json::to_string(&status)? + "\n",
            Format::Yaml => format!("---\n{}", output::yaml(&status)?),
            Format::Table if std::io::stdout().is_terminal() => {
                format!("{CLEAR_SCREEN}{}", render(&status, root))
            }
            Format::Table => render(&status, root) + "\n",
        };
        output::print(&text)?;
    }
}

/// A table of the plugins, and below it their errors and the host's warnings.
fn render(status: &Status, root: &Root) -> String {
    let mut text = if status.plugins.is_empty() {
        let registry = root.registry();
        let hint = format!(
            "No plugins yet in {}/. Try `nodeplug mock csi`.",
            registry.display()
        );
        paragraph("", &hint)
    } else {
        let rows = status.plugins.iter().map(|plugin| cells(plugin, root));
        output::table(["TYPE", "NAME", "STATE", "AGE", "FILE"], rows)
    };

    for plugin in &status.plugins {
        if let Some(error) = &plugin.error {
            text += &format!("\n{} is {}:\n", short_path(plugin, root), state(plugin));
            text += &paragraph("  ", error);
        }
    }
    text + &warning_paragraphs(&status.warnings)
}

fn cells(plugin: &PluginRow, root: &Root) -> [String; 5] {
    [
        plugin.kind.as_deref().unwrap_or("-").into(),
        plugin.name.as_deref().unwrap_or("-").into(),
        state(plugin),
        age(&plugin.since),
        short_path(plugin, root).into(),
    ]
}

/// The path of a plugin's socket or executable, without the directory in which those usually are.
fn short_path<'a>(plugin: &'a PluginRow, root: &Root) -> &'a str {
    for dir in [&root.registry(), &root.volume_plugins] {
        if let Some(rest) = plugin.path.strip_prefix(&format!("{}/", dir.display())) {
            return rest;
        }
    }
    &plugin.path
}

fn state(plugin: &PluginRow) -> String {
    let state = plugin.state.as_str();
    match state {
        "registered" if !plugin.active => paint(GOOD, "standby"),
        "registered" => paint(GOOD, state),
        "pending" => paint(WARN, state),
        "ignored" => paint(QUIET, state),
        _ => paint(BAD, state),
    }
}

/// The time that has passed, in the largest unit of which there are at least two.
fn age(since: &str) -> String {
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
