use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::SystemTime;

use crate::control::{Client, PluginRow, Status};
use crate::root::Root;
use crate::terminal::output::{self, BAD, Format, GOOD, Output, QUIET, WARN, paint, paragraph};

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
    let render = |status: &Status| render(status, &root);
    if !args.watch {
        args.output.print(&client.get("/status").await?, render)?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut watch = client.watch().await?;
    loop {
        let status = watch.next().await?;
        output::print(&match args.output.format {
            Format::Json => serde_json::to_string(&status)? + "\n",
            Format::Yaml => format!("---\n{}", output::yaml(&status)?),
            Format::Table if std::io::stdout().is_terminal() => {
                format!("\x1b[H\x1b[2J{}", render(&status))
            }
            Format::Table => render(&status) + "\n",
        })?;
    }
}

fn render(status: &Status, root: &Root) -> String {
    let registry = format!("{}/", root.registry().display());
    let drivers = format!("{}/", root.volume_plugins.display());
    let file = |PluginRow { path, .. }: &PluginRow| {
        path.strip_prefix(&registry)
            .or(path.strip_prefix(&drivers))
            .unwrap_or(path)
            .to_owned()
    };
    let known = |text: &Option<String>| text.clone().unwrap_or_else(|| "-".into());
    let mut text = if status.plugins.is_empty() {
        paragraph(
            "",
            &format!("No plugins yet in {registry}. Try `nodeplug mock csi`."),
        )
    } else {
        let rows = status.plugins.iter().map(|p| {
            [
                known(&p.kind),
                known(&p.name),
                state(p),
                age(&p.since),
                file(p),
            ]
        });
        output::table(["TYPE", "NAME", "STATE", "AGE", "FILE"], rows)
    };
    for plugin in &status.plugins {
        if let Some(error) = &plugin.error {
            text += &format!(
                "\n{} is {}:\n{}",
                file(plugin),
                state(plugin),
                paragraph("  ", error)
            );
        }
    }
    for warning in &status.warnings {
        text += &format!("\n{}", paragraph(&paint(WARN, "warning: "), warning));
    }
    text
}

fn state(plugin: &PluginRow) -> String {
    match plugin.state.as_str() {
        "registered" if !plugin.active => paint(GOOD, "standby"),
        state @ "registered" => paint(GOOD, state),
        state @ "pending" => paint(WARN, state),
        state @ "ignored" => paint(QUIET, state),
        state => paint(BAD, state),
    }
}

fn age(since: &str) -> String {
    let since = humantime::parse_rfc3339(since).unwrap_or_else(|_| SystemTime::now());
    match since.elapsed().unwrap_or_default().as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
