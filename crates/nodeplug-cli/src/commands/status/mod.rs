//! `nodeplug status`: lists the running host's plugins, once or after each change.

mod render;

use std::io::IsTerminal;
use std::process::ExitCode;

use crate::control::Client;
use crate::root::Root;
use crate::terminal::output::{self, Format, Output};
use render::render;

/// Moves a terminal's cursor to the top, and erases the screen.
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Print the status again after each change. With -o json, each status is one line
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
            Format::Yaml => format!("---\n{}", output::to_yaml(&status)?),
            Format::Table if std::io::stdout().is_terminal() => {
                format!("{CLEAR_SCREEN}{}", render(&status, root))
            }
            Format::Table => render(&status, root) + "\n",
        };
        output::print(&text)?;
    }
}
