//! `nodeplug migration`: the subcommands for CSI migration.

mod controller;
mod route;
mod status;
mod translate;

use std::process::ExitCode;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Show the migration state of each plugin, and which pods are at risk
    Status(status::Args),
    /// Show whether a volume uses its in-tree plugin or CSI on a node
    Route(route::Args),
    /// Translate manifests between in-tree and CSI
    Translate(translate::Args),
}

pub(crate) async fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Status(args) => status::run(args).await,
        Command::Route(args) => route::run(args).await,
        Command::Translate(args) => translate::run(&args),
    }
}
