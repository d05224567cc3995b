//! `nodeplug migration`: the commands about CSI migration.

mod controller;
mod route;
mod status;
mod translate;

use std::process::ExitCode;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Show how far each plugin is migrated, and which pods are at risk
    Status(status::Args),
    /// Say whether a volume goes in-tree or through CSI on a node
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
